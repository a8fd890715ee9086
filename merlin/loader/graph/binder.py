"""Binds a graph to an input schema: checks it, and turns its nodes into a list of steps."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import to_host
from merlin.loader.columns.leaves import leaf
from merlin.loader.errors import UsageWarning
from merlin.loader.graph.builtin import is_builtin
from merlin.loader.graph.learning import check_fitted
from merlin.loader.graph.node import (
    Apply,
    BoundSelector,
    ColumnSelector,
    Drop,
    Node,
    Select,
    Union,
    as_selector,
    selected_names,
)
from merlin.loader.graph.operator import Operator, as_operator, name_of
from merlin.loader.graph.per_batch import ColumnsAsExtras, lifted, reaches, shared_after
from merlin.loader.graph.steps import Evaluation, MergeStep, OperatorStep, Step
from merlin.loader.graph.view import View, choices_of, deciding_views, label_sources, link_histories
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import rider_names

Sampler = Callable[[list[str]], Sequence[Batch]]
"""Gives sample batches of the named input columns: the same rows at every call."""

_AUTOMATIC_TAGS = {Tags.LIST, Tags.SEQUENCE}


class Trial:
    """Reads a column, and runs a step, at most once and only when asked."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.evaluations: list[Evaluation] = []

    def run(self, steps: Sequence[Step], outputs: Sequence[str] = ()) -> list[Evaluation]:
        """Bring the samples through `steps`, which extend those of any earlier call."""
        self._read([*outputs, *(name for step in steps for name, at in step.reads if at == 0)])
        for evaluation in self.evaluations:
            for step in steps[len(evaluation.results) - 1 :]:
                evaluation.results.append(step.run(evaluation))
        return self.evaluations

    def _read(self, names: list[str]) -> None:
        if not self.evaluations:
            self.evaluations = [Evaluation.of(batch) for batch in self._sampler(names)]
        elif missing := [name for name in names if name not in self.evaluations[0].results[0]]:
            for evaluation, batch in zip(self.evaluations, self._sampler(missing), strict=True):
                evaluation.results[0].update(batch)


@dataclass
class Bindings:
    """What a workflow knows of a graph's nodes, beyond what the nodes say."""

    operators: dict[Apply, Operator] = field(default_factory=dict)  # Those that have been fitted.
    schemas: dict[Apply, Schema] = field(default_factory=dict)  # Binding adds what a trial finds.
    is_complete: bool = False  # The graph has been bound with these before, and needs no trial.

    def operator_for(self, node: Apply, step: OperatorStep) -> Operator:
        """What runs in `step`, which has the node's own operator."""
        operator = self.operators.get(node, step.operator)
        check_fitted(operator)
        return operator


class Binder:
    """`samples` gives real rows, which users' operators need; `blanks` gives none, for free."""

    def __init__(
        self,
        schema: Schema,
        samples: Sampler,
        blanks: Sampler,
        bindings: Bindings | None = None,
        graph: Node | None = None,
    ) -> None:
        self.steps: list[Step] = []
        self._bindings = bindings or Bindings()
        self._input = View({}, schema, dict.fromkeys(schema.column_names, 0))
        self._labels = {} if graph is None else label_sources(graph, schema)
        self._samplers = samples, blanks
        self._sampled, self._blank = Trial(samples), Trial(blanks)
        self._views: dict[int, View] = {}
        self._schemas = [schema]  # Of the input, and then of each step's result.
        # Each column that has one row for a whole batch, and the step of those that are extras.
        self._shared: set[tuple[str, int]] = set()
        self._published: dict[str, int] = {}

    @property
    def all_builtin(self) -> bool:
        steps = (step for step in self.steps if isinstance(step, OperatorStep))
        return all(is_builtin(step.operator) for step in steps)

    @property
    def trial(self) -> Trial:
        return self._blank if self.all_builtin and not self._sampled.evaluations else self._sampled

    def bind(self, node: Node) -> View:
        chain = [node]  # A loop, since a chain may be longer than Python lets calls nest.
        while isinstance(last := chain[-1], Apply | Select | Drop) and id(last) not in self._views:
            chain.append(last.parent)
        for link in reversed(chain):
            if id(link) not in self._views:  # A shared node runs once.
                self._views[id(link)] = self._bind(link)
        return self._views[id(node)]

    def output(self, graph: Node) -> View:
        return self._published_from(self.bind(graph))

    def _bind(self, node: Node) -> View:
        match node:
            case ColumnSelector():
                return self._select(node)
            case Select(parent, selector):
                view = self.bind(parent)
                return view.only(selector.choices(view.schema))
            case Drop(parent, dropped):
                view = self.bind(parent)
                names = self._names_in(dropped, view)
                return view.only(
                    {name: how for name, how in view.chosen.items() if name not in names}
                )
            case Union(branches):
                return self._merge([self.bind(branch) for branch in branches])
        assert isinstance(node, Apply)
        return self._apply(node, self.bind(node.parent))

    def _select(self, selector: ColumnSelector) -> View:
        schema = self._input.schema
        chosen = selector.choices(schema)
        if selector.tags and not selected_names(chosen, schema):
            _report_unmatched(selector, schema)
        labels = () if selector.literal else self._labels.get(id(selector), ())
        return self._input.only(
            {n: how for n, how in chosen.items() if how == "name" or n not in labels}
        )

    def _names_in(self, node: Node, view: View) -> set[str]:
        if isinstance(node, ColumnSelector):
            return set(node.choices(view.schema))
        # Only the names are wanted, so its steps must not join ours.
        return set(Binder(self._input.schema, *self._samplers, self._bindings).bind(node).chosen)

    def _apply(self, node: Apply, view: View) -> View:
        shared = self._shared_in(view)
        if not shared or reaches(as_operator(node.operator), shared):
            return self._run(node, view, shared)
        output = self._run(node, self._published_from(view), set())
        if clashes := shared.intersection(output.sources):
            raise ValueError(f"{min(clashes)!r} names both a column and an extra. Rename one.")
        return output.beside(view, shared)

    def _shared_in(self, view: View) -> set[str]:
        return {name for name, step in self._shared if view.sources.get(name) == step}

    def _published_from(self, view: View) -> View:
        """`view` without its columns for the whole batch, which become extras."""
        if not (shared := self._shared_in(view)):
            return view
        new = {
            n: at for n, at in view.sources.items() if n in shared and self._published.get(n) != at
        }
        if new:
            selector = BoundSelector(list(new), view.schema.select_by_name(list(new)))
            self._add(OperatorStep(ColumnsAsExtras(), selector, new, (), Schema()), Schema())
            self._published |= new
        return view.only({name: how for name, how in view.chosen.items() if name not in shared})

    def _run(self, node: Apply, view: View, shared: set[str]) -> View:
        operator, names = as_operator(node.operator), selected_names(view.chosen, view.schema)
        try:
            needs = as_selector(operator.dependencies or [])
            available = self._input.schema + view.schema if needs.names or needs.tags else Schema()
            borrowed = [name for name in needs.resolve(available) if name not in view.schema]
            known = view.schema + available.select_by_name(borrowed)
            selector = BoundSelector(names, known, chosen=view.chosen)
            inputs = view.sources | dict.fromkeys(borrowed, 0)
            step = OperatorStep(operator, selector, inputs, tuple(view.riders))
            step = replace(step, operator=lifted(self._bindings.operator_for(node, step), selector))
            schema = step.operator.compute_output_schema(Schema(known), selector)
            if not isinstance(schema, Schema | None):
                raise TypeError(f"compute_output_schema() must return a Schema, not {schema!r}.")
        except Exception as error:
            error.add_note(f"In operator {name_of(operator)}, on columns {names}.")
            raise
        builtin, results = is_builtin(step.operator), []
        if self._bindings.is_complete and node in self._bindings.schemas:
            schema = _recalled_schema(self._bindings.schemas[node], known, schema)
            self._bindings.schemas[node] = schema
        elif schema is None or (not builtin and any(column.dtype is None for column in schema)):
            evaluations = self._sampled.run([*self.steps, step])
            results = [evaluation.results[-1] for evaluation in evaluations]
            schema = _infer_schema(results, evaluations[0].batch(inputs), known, schema)
            self._bindings.schemas[node] = schema
        output = view.after(schema.excluding_by_name(borrowed), len(self.steps) + 1, builtin)
        step = replace(step, schema=output.schema)
        for result in results:
            result.update(step.checked(result))
        self._add(step, output.schema)
        self._shared |= {(name, len(self.steps)) for name in shared_after(step, shared)}
        return output

    def _add(self, step: Step, schema: Schema) -> None:
        self.steps.append(step)
        self._schemas.append(schema)

    def _merge(self, views: list[View]) -> View:
        chosen = choices_of(views)
        selected = (n for view in views for n in selected_names(view.chosen, view.schema))
        renamed = frozenset(name for view in views for name in view.renamed) - set(selected)
        versions: dict[str, dict[int, ColumnSchema]] = {}
        for view in views:
            for column in view.schema.excluding_by_name(renamed):
                versions.setdefault(column.name, {})[view.sources[column.name]] = column
        for name in {name for view in views for name in view.riders} - renamed:
            deciding = deciding_views(name, views)
            versions[name] = {view.sources[name]: view.schema[name] for view in deciding}
        schema = Schema(found[max(found)] for found in versions.values())
        sources = {name: max(found) for name, found in versions.items()}
        if clashes := {name: list(found) for name, found in versions.items() if len(found) > 1}:
            targets = [name for name in rider_names(schema) if name in clashes]
            forks = {name: self._fork(name, clashes[name]) for name in targets}
            before = {name: step for name, step in forks.items() if step is not None}
            for name, step in before.items():  # The branch that changed a target describes it.
                old = self._schemas[step].get(name)
                changed = (column for column in versions[name].values() if column != old)
                schema[name] = next(changed, schema[name])
            self._add(MergeStep(clashes, before), schema)
            sources |= dict.fromkeys(clashes, len(self.steps))
            shared = (name for name, steps in clashes.items() if (name, steps[0]) in self._shared)
            self._shared |= {(name, len(self.steps)) for name in shared}
            if len(clashes) > len(targets) and not self._bindings.is_complete:
                self.trial.run(self.steps)  # Raises unless each is one column, passed through.
        link_histories(schema, sources, self.steps)
        return View({}, schema, sources, renamed).only(
            {n: chosen[n] for n in chosen if n in schema}
        )

    def _fork(self, name: str, steps: list[int]) -> int | None:
        """The last step that the column `name` passed before it went to each of `steps`."""
        return max(set.intersection(*(self._lineage(name, step) for step in steps)), default=None)

    def _lineage(self, name: str, last: int) -> set[int]:
        lineage = {last}
        for number in range(last, 0, -1):
            if number in lineage:
                lineage.update(at for read, at in self.steps[number - 1].reads if read == name)
        return lineage


def _report_unmatched(selector: ColumnSelector, schema: Schema) -> None:
    """In a tagged data set it may be meant: one graph can serve several."""
    features = schema.excluding_by_tag(Tags.TARGET)
    problem = f"No column has the tags {selector.tags}"
    if not selector.literal and not any(each.tags - _AUTOMATIC_TAGS for each in features):
        raise ValueError(
            f"{problem}: the data set's features have no tags. Select the columns by name, or "
            "tag them with Dataset(schema=...)."
        )
    warnings.warn(f"{problem}, so this part of the graph selects none.", UsageWarning, stacklevel=2)


def _recalled_schema(tried: Schema, known: Schema, declared: Schema | None) -> Schema:
    """The types and shapes that a trial found, with properties of now: vocabularies may grow."""
    source = declared or known
    return Schema(
        source[each.name].with_dtype(each.dtype).with_shape(each.shape)
        if each.name in source
        else each
        for each in tried
    )


def _infer_schema(
    results: list[dict[str, Column]], given: Batch, known: Schema, declared: Schema | None
) -> Schema:
    """An operator's schema from its results on the samples, the first of which was `given`.

    `known` describes its input. What it `declared` stands, and only the gaps are filled.
    """
    schema = Schema(declared or ())
    for name, column in results[0].items():
        if declared is not None and (name not in declared or declared[name].dtype is not None):
            continue
        if declared is None and column is given.get(name):
            schema[name] = known[name]
            continue
        shapes = [result[name].shape for result in results if name in result]
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False)]
        source = declared or known
        base = source[name] if name in source else _new_column(name, column, given, known)
        schema[name] = base.with_dtype(column.dtype).with_shape(shape)
    return schema


def _new_column(name: str, column: Column, given: Batch, known: Schema) -> ColumnSchema:
    """A list with an item for each of an input's is in the same order, and padded alike."""
    for other in known:
        layout = other.facts.layout
        if any(layout.values()) and _has_same_items(column, given[other.name]):
            is_padded = layout["is_padded"] and leaf(column).valid is not None
            return ColumnSchema(name).with_facts(**layout | {"is_padded": is_padded})
    return ColumnSchema(name)


def _has_same_items(one: Column, other: Column) -> bool:
    if len(one.shape) < 2 or one.shape[1:2] != other.shape[1:2]:
        return False
    return one.offsets is None or np.array_equal(to_host(one).offsets, to_host(other).offsets)
