"""Binds a graph to an input schema: checks it, and turns its nodes into a list of steps."""

from dataclasses import dataclass, replace

from merlin.loader.graph.node import Apply, ColumnSelector, Drop, Node, Select, Union, as_selector
from merlin.loader.graph.operator import as_operator, is_builtin
from merlin.loader.graph.steps import MergeStep, OperatorStep, Sources, Step
from merlin.loader.graph.trial import Sampler, Trial, infer_schema
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import each_name, target_names


@dataclass(frozen=True)
class View:
    """A node's columns: those that it names, and the targets, which ride along everywhere."""

    named: list[str]
    schema: Schema
    sources: Sources

    def only(self, named: list[str]) -> "View":
        schema = self.schema.select_by_name(named + target_names(self.schema))
        return View(named, schema, {name: self.sources[name] for name in schema.column_names})


class Binder:
    """`samples` gives real rows, which users' operators need; `blanks` gives none, for free."""

    def __init__(self, schema: Schema, samples: Sampler, blanks: Sampler) -> None:
        self.steps: list[Step] = []
        self._input = View(schema.column_names, schema, dict.fromkeys(schema.column_names, 0))
        self._samplers = samples, blanks
        self._sampled, self._blank = Trial(samples), Trial(blanks)
        self._views: dict[int, View] = {}

    @property
    def all_builtin(self) -> bool:
        steps = (step for step in self.steps if isinstance(step, OperatorStep))
        return all(is_builtin(step.operator) for step in steps)

    @property
    def trial(self) -> Trial:
        return self._blank if self.all_builtin and not self._sampled.evaluations else self._sampled

    def bind(self, node: Node) -> View:
        if id(node) not in self._views:  # A shared node runs once.
            self._views[id(node)] = self._bind(node)
        return self._views[id(node)]

    def _bind(self, node: Node) -> View:
        match node:
            case ColumnSelector():
                return self._input.only(node._resolve(self._input.schema))
            case Select(parent, selector):
                view = self.bind(parent)
                return view.only(selector._resolve(view.schema))
            case Drop(parent, dropped):
                view = self.bind(parent)
                names = self._names_in(dropped, view)
                return view.only([name for name in view.named if name not in names])
            case Union(branches):
                return self._merge([self.bind(branch) for branch in branches])
        assert isinstance(node, Apply)
        return self._apply(node, self.bind(node.parent))

    def _names_in(self, node: Node, view: View) -> list[str]:
        if isinstance(node, ColumnSelector):
            return node._resolve(view.schema)
        # Only the names are wanted, so its steps must not join ours.
        return Binder(self._input.schema, *self._samplers).bind(node).named

    def _apply(self, node: Apply, view: View) -> View:
        operator = as_operator(node.operator)
        targets = target_names(view.schema)
        step = OperatorStep(operator, ColumnSelector(view.named), view.sources, tuple(targets))
        try:
            available = self._input.schema + view.schema
            wanted = as_selector(operator.dependencies or [])._resolve(available)
            borrowed = [name for name in wanted if name not in view.schema]
            known = view.schema + available.select_by_name(borrowed)
            schema = operator.compute_output_schema(Schema(known), step.selector)
            if not isinstance(schema, Schema | None):
                raise TypeError(f"compute_output_schema() must return a Schema, not {schema!r}.")
        except Exception as error:
            error.add_note(f"In operator {step.name}, on columns {view.named}.")
            raise
        step = replace(step, inputs=view.sources | dict.fromkeys(borrowed, 0))
        if schema is None or any(column.dtype is None for column in schema):
            schema = self._try(step, known, schema)
        self.steps.append(replace(step, schema=schema))
        return self._output(view, schema.excluding_by_name(borrowed))

    def _try(self, step: OperatorStep, known: Schema, declared: Schema | None) -> Schema:
        evaluations = self._sampled.run([*self.steps, step])
        results = [evaluation.results[-1] for evaluation in evaluations]
        schema = infer_schema(results, evaluations[0].batch(step.inputs), known, declared)
        for result in results:
            replace(step, schema=schema).check(result)
        return schema

    def _output(self, view: View, schema: Schema) -> View:
        """What the latest step gives. It keeps the targets, unless it has renamed one."""
        targets = target_names(view.schema)
        named = [name for name in schema.column_names if name in view.named or name not in targets]
        renamed = any(name not in view.schema for name in target_names(schema))
        for name in targets:
            if name in schema:
                schema[name] = schema[name].with_tags(Tags.TARGET)
            elif not (renamed and name in view.named):
                schema[name] = view.schema[name]
        return View(named, schema, dict.fromkeys(schema.column_names, len(self.steps)))

    def _merge(self, views: list[View]) -> View:
        versions: dict[str, dict[int, ColumnSchema]] = {}
        for view in views:
            for column in view.schema:
                versions.setdefault(column.name, {})[view.sources[column.name]] = column
        # The latest version of a target that differs from the input is the one that was changed.
        unchanged = set(self._input.schema)
        latest = {
            name: max(found, key=lambda step: (found[step] not in unchanged, step))
            for name, found in versions.items()
        }
        schema = Schema(versions[name][step] for name, step in latest.items())
        if clashes := {name: list(found) for name, found in versions.items() if len(found) > 1}:
            targets = [name for name in target_names(schema) if name in clashes]
            forks = {name: self._fork(name, clashes[name]) for name in targets}
            before = {name: step for name, step in forks.items() if step is not None}
            self.steps.append(MergeStep(clashes, before))
            latest |= dict.fromkeys(clashes, len(self.steps))
            if len(clashes) > len(targets):
                self.trial.run(self.steps)  # Raises unless each is one column, passed through.
        return View([], schema, latest).only(each_name(n for view in views for n in view.named))

    def _fork(self, name: str, steps: list[int]) -> int | None:
        """The last step that the column `name` passed before it went to each of `steps`."""
        return max(set.intersection(*(self._lineage(name, step) for step in steps)), default=None)

    def _lineage(self, name: str, last: int) -> set[int]:
        lineage = {last}
        for number in range(last, 0, -1):
            if number in lineage:
                lineage.update(at for read, at in self.steps[number - 1].reads if read == name)
        return lineage
