"""Binds a graph to an input schema: checks it, and turns its nodes into a program."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from merlin.loader.columns.marks import declare_padding
from merlin.loader.errors import UsageWarning
from merlin.loader.graph.builtin import BuiltinOperator, is_builtin, traits_of
from merlin.loader.graph.call import Call, lower_call
from merlin.loader.graph.learning import check_fitted
from merlin.loader.graph.merging import merged
from merlin.loader.graph.node import (
    Apply,
    BoundSelector,
    ColumnSelector,
    Drop,
    Node,
    Select,
    Union,
    as_node,
    as_selector,
    is_literal,
    selected_names,
)
from merlin.loader.graph.operator import Operator, as_operator, name_of
from merlin.loader.graph.per_batch import publish
from merlin.loader.graph.trial import Results, Sampler, Trial, recalled
from merlin.loader.graph.view import View, label_sources
from merlin.loader.program import Emit, Label, Program, Step, Value
from merlin.loader.program.emit import needs_rows
from merlin.loader.program.values import schema_of
from merlin.loader.schema import Schema, Tags

_AUTOMATIC_TAGS = {Tags.LIST, Tags.SEQUENCE}


@dataclass(frozen=True)
class Applied:
    """A node's operator, with the columns that it is `given` and those that the node then has."""

    operator: Operator
    selector: BoundSelector
    given: Mapping[str, Value]
    label: Label  # That of its steps.
    made: Mapping[str, Value] = field(default_factory=dict)


class Bound(NamedTuple):
    program: Program  # For training. It has even the steps whose results are dropped.
    nodes: Mapping[Apply, Applied]


@dataclass
class Bindings:
    """What a workflow knows of a graph's nodes, beyond what the nodes say."""

    operators: dict[Apply, Operator] = field(default_factory=dict)  # Those that have been fitted.
    schemas: dict[Apply, Schema] = field(default_factory=dict)  # Binding adds what a trial finds.
    is_complete: bool = False  # The graph has been bound with these before, and needs no trial.

    def operator_for(self, node: Apply, applied: Applied) -> Operator:
        """What runs in place of the node's own operator."""
        operator = self.operators.get(node, applied.operator)
        check_fitted(operator)
        return operator


def bind(
    transforms: Any,
    schema: Schema,
    samples: Sampler,
    blanks: Sampler,
    bindings: Bindings | None = None,
) -> Bound:
    binder = Binder(graph := as_graph(transforms), schema, samples, blanks, bindings)
    bound = binder.bound(binder.output(graph))
    # A trial finds mistakes now. It is skipped where it would read rows for no other reason.
    is_needed = binder.all_builtin or binder.trial.evaluations or bound.program.defers
    if binder.steps and is_needed and not (bindings and bindings.is_complete):
        binder.trial.run(binder.steps)
    declare_padding(bound.program.output_schema)
    return bound


def as_graph(transforms: Any) -> Node:
    """A graph as it is; a list, or one operator, as a chain over all columns."""
    if isinstance(transforms, Node):
        return transforms
    listed = transforms if isinstance(transforms, list | tuple) else [transforms]
    if listed and all(isinstance(entry, str) for entry in listed):
        return as_node(listed)
    node: Node = ColumnSelector("*")
    for operator in () if transforms is None else listed:
        is_ours = isinstance(operator, BuiltinOperator)
        node = applied = Apply.of(node, operator.for_list() if is_ours else operator)
        if traits_of(applied.operator).needs_columns:
            raise ValueError(
                f"In a list, {name_of(applied.operator)} would change every column, ids "
                "too. Name the ones that you mean with columns=[...]."
            )
    return node


class Binder:
    """`samples` gives real rows, which users' operators need; `blanks` gives none, for free."""

    def __init__(
        self,
        graph: Node,
        schema: Schema,
        samples: Sampler,
        blanks: Sampler,
        bindings: Bindings | None = None,
    ) -> None:
        self.steps: list[Step] = []
        self.all_builtin = True
        self._graph, self._samplers = graph, (samples, blanks)
        self._bindings = bindings or Bindings()
        self.inputs = {column.name: Value(column) for column in schema}
        self._input, self._labels = View.of(self.inputs), label_sources(graph, schema)
        self._sampled, self._blank = Trial(samples, self.inputs), Trial(blanks, self.inputs)
        self._is_literal = is_literal(graph)
        self._views: dict[int, View] = {}
        self._nodes: dict[Apply, Applied] = {}
        self._extras: dict[str, Value] = {}
        self._published: dict[str, Value] = {}  # What each extra was made of last.

    @property
    def trial(self) -> Trial:
        """On blanks, until a user's operator needs real rows."""
        return self._blank if self.all_builtin and not self._sampled.evaluations else self._sampled

    def bind(self, node: Node) -> View:
        chain = [node]  # A loop, since a chain may be longer than Python lets calls nest.
        while isinstance(last := chain[-1], Apply | Select | Drop) and id(last) not in self._views:
            chain.append(last.parent)
        for link in reversed(chain):
            if id(link) not in self._views:  # A shared node runs once.
                self._views[id(link)] = self._bind(link)
        return self._views[id(node)]

    def output(self, graph: Node) -> dict[str, Value]:
        return self._published_from(self.bind(graph)).columns

    def bound(self, outputs: Mapping[str, Value]) -> Bound:
        """Its inputs are all that an operator is given, since they decide a loader's order."""
        used = {*outputs.values(), *(v for one in self._nodes.values() for v in one.given.values())}
        inputs = {name: value for name, value in self.inputs.items() if value in used}
        return Bound(Program(inputs, tuple(self.steps), outputs, self._extras), self._nodes)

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
        other = Binder(self._graph, self._input.schema, *self._samplers, self._bindings)
        return set(other.bind(node).chosen)

    def _merge(self, views: Sequence[View]) -> View:
        view = merged(views, emit := Emit(), self._is_literal)
        self._add(emit)
        are_riders = set(view.riders).issuperset(step.makes[0].name for step in emit.steps)
        if not (are_riders or self._bindings.is_complete):
            self.trial.run(self.steps)  # Raises unless each is one column, passed through.
        return view

    def _apply(self, node: Apply, view: View) -> View:
        """An operator that looks across rows may count on the batch's, so it gets only those."""
        operator, shared = as_operator(node.operator), view.per_batch
        if not shared or traits_of(operator).rowwise:
            return self._run(node, view)
        if needed := shared.intersection(as_selector(operator.dependencies or []).names):
            raise needs_rows(name_of(operator), min(needed))
        rest = self._published_from(view)
        output = self._run(node, rest, [self._extras[name] for name in sorted(shared)])
        if clashes := shared.intersection(output.versions):
            raise ValueError(f"{min(clashes)!r} names both a column and an extra. Rename one.")
        return output.beside(view, shared)

    def _published_from(self, view: View) -> View:
        """`view` without its columns for the whole batch, which become extras."""
        if not (shared := view.per_batch):
            return view
        emit = Emit()
        for name, value in view.columns.items():
            if name in shared and self._published.get(name) != value:
                publish(emit, value)
                self._published[name] = value
        self._add(emit)
        return view.only({name: how for name, how in view.chosen.items() if name not in shared})

    def _run(self, node: Apply, view: View, extras: Sequence[Value] = ()) -> View:
        own, names = as_operator(node.operator), selected_names(view.chosen, view.schema)
        with (asked := Label(name_of(own), names, own)).in_errors():
            borrowed = self._borrowed(own, view)
            selector = BoundSelector(names, view.schema + schema_of(borrowed), view.chosen)
            applied = Applied(own, selector, view.columns | borrowed, asked)
            operator = self._bindings.operator_for(node, applied)
        label = Label(name_of(operator), names, operator)
        applied, emit = replace(applied, operator=operator, label=label), Emit(label)
        if is_builtin(operator):
            with asked.in_errors():
                made = operator.lower(selector, applied.given, emit)
            stated = schema_of(made).excluding_by_name(borrowed)
            schema = view.with_riders(stated, is_complete=True)
        else:
            call, self.all_builtin = Call(operator, selector), False
            stated, results = self._schema_of(node, call, applied)
            stated = stated.excluding_by_name(borrowed)
            schema = view.with_riders(stated, is_complete=False)
            made = lower_call(call, applied.given, schema, emit, extras)
            self._sampled.adopt(emit.steps if results else (), results)
        output = view.after(stated, schema, made, is_call=not is_builtin(operator))
        self._nodes[node] = replace(applied, made=output.columns)
        self._add(emit)
        return output

    def _borrowed(self, operator: Operator, view: View) -> dict[str, Value]:
        """The dependencies that come from the input, since the node's parent lacks them."""
        needs = as_selector(operator.dependencies or [])
        if not (needs.names or needs.tags):
            return {}
        names = needs.resolve(self._input.schema + view.schema)
        return {name: self.inputs[name] for name in names if name not in view.schema}

    def _schema_of(self, node: Apply, call: Call, applied: Applied) -> tuple[Schema, Results]:
        """That of a user's operator's results, and those on the samples if it took a trial."""
        schemas, known, results = self._bindings.schemas, call.selector.schema, Results()
        with applied.label.in_errors():
            declared = call.operator.compute_output_schema(Schema(known), call.selector)
            if not isinstance(declared, Schema | None):
                raise TypeError(f"compute_output_schema() must return a Schema, not {declared!r}.")
        if self._bindings.is_complete and node in schemas:
            schemas[node] = recalled(schemas[node], known, declared)
        elif declared is None or any(column.dtype is None for column in declared):
            self._sampled.run(self.steps, applied.given.values())
            with applied.label.in_errors():
                schemas[node], results = self._sampled.schema_of(call, applied.given, declared)
        else:
            return declared, results
        return schemas[node], results

    def _add(self, emit: Emit) -> None:
        self.steps += emit.steps
        self._extras |= emit.extras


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
