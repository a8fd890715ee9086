"""Follows each column through a bound graph, so that only what is wanted need be computed."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Literal, NamedTuple

from merlin.loader.graph.builtin import BuiltinOperator, is_builtin
from merlin.loader.graph.node import BoundSelector, ColumnSelector, as_selector
from merlin.loader.graph.operator import Operator
from merlin.loader.graph.program import Program
from merlin.loader.graph.steps import MergeStep, OperatorStep, Sources, Step
from merlin.loader.schema import Schema, Tags
from merlin.loader.schema.schema import rider_names, target_names

Purpose = Literal["training", "serving", "fitting"]
Value = tuple[str, int]
"""A column's name, and the number of a step that has it."""


class Origin(NamedTuple):
    """Where a column comes from. Its name stays the same from `step` on."""

    step: int | None  # That which made it. None if it cannot be computed.
    inputs: frozenset[str] = frozenset()  # Those that it needs.
    is_example: bool = False  # It needs an operator that has been skipped.
    is_traced: bool = True  # No operator on the way may have used any column that it was given.


class _Recipe(NamedTuple):
    step: Step
    sources: Mapping[str, list[Value]]  # For each column or extra that can be made.
    optional: list[Value]  # Passed along whatever is wanted, since they are there.
    is_traced: bool = False  # The operator can make some of its columns without the others.


class Lineage:
    """What `program` can compute for a `purpose`, from all its inputs but the `absent` ones."""

    def __init__(
        self, program: Program, purpose: Purpose = "training", absent: Set[str] = frozenset()
    ) -> None:
        self._program, self._purpose = program, purpose
        self.riders = set(rider_names(program.input_schema))
        self._absent = absent
        self._origins: dict[Value, Origin] = {}
        for name in program.input_schema.column_names:
            self._origins[name, 0] = Origin(None if name in absent else 0, frozenset([name]))
        self._recipes: dict[int, _Recipe] = {}
        self.extras: Sources = {}
        for number, step in enumerate(program.steps, 1):
            if isinstance(step, MergeStep):
                self._follow_merge(number, step)
            else:
                self._follow(number, step)

    def origin(self, name: str, step: int) -> Origin:
        return self._origins[name, step]

    def narrowed(self, outputs: Sources, schema: Schema, extras: Iterable[str] = ()) -> Program:
        """A program for only `outputs`, which `schema` describes, and `extras`."""
        waiting = [*outputs.items(), *((name, self.extras[name]) for name in extras)]
        wanted: dict[int, set[str]] = {}
        while waiting:
            name, at = waiting.pop()
            maker = self._origins[name, at].step
            assert maker is not None
            if (recipe := self._recipes.get(maker)) and name not in wanted.get(maker, ()):
                waiting += [*recipe.sources[name], *(() if maker in wanted else recipe.optional)]
                if isinstance(recipe.step, MergeStep) and name in recipe.step.before:
                    waiting.append((name, recipe.step.before[name]))
            wanted.setdefault(maker, set()).add(name)
        numbers = {old: new for new, old in enumerate(sorted({0, *wanted}))}

        def moved(name: str, at: int) -> int:
            return numbers[self._origins[name, at].step or 0]

        steps: list[Step] = []
        for number in list(numbers)[1:]:
            step, sources, optional, is_traced = self._recipes[number]
            sources = {name: each for name, each in sources.items() if name in wanted[number]}
            if isinstance(step, MergeStep):
                candidates = {name: [moved(*v) for v in each] for name, each in sources.items()}
                before = {n: moved(n, at) for n, at in step.before.items() if n in candidates}
                steps.append(MergeStep(candidates, before))
                continue
            needed = dict(value for each in sources.values() for value in each)
            inputs = {name: moved(name, at) for name, at in (needed | dict(optional)).items()}
            steps.append(_narrowed(step, inputs, list(needed), is_traced))
        read = [each for each in self._program.input_schema if each.name in wanted.get(0, ())]
        results = {name: moved(name, at) for name, at in outputs.items()}
        return Program(Schema(read), schema.select_by_name(list(outputs)), tuple(steps), results)

    def _follow(self, number: int, step: OperatorStep) -> None:
        assert step.schema is not None
        names, operator = set(step.schema.column_names), step.operator
        if operator.training_only and self._purpose != "training":
            stand_in = operator.for_serving() if self._purpose == "serving" else None
            if stand_in is None:
                self._pass_on(number, step, names)
                return
            step = replace(step, operator=stand_in)
        traced = lineage_of(step.operator, step.selector)
        if traced is None:
            self._follow_unknown(number, step)
            return
        sources: dict[str, list[Value]] = {}
        for name, made_from in traced.items():
            values = [(source, step.inputs[source]) for source in made_from]
            origin = self._made(number, values)
            self._origins[name, number] = origin
            if origin.step:
                sources[name] = values
            if name not in names:
                self.extras[name] = number
        self._pass_on(number, step, names - traced.keys())
        optional = self._present((name, step.inputs[name]) for name in dependencies_of(step))
        self._recipes[number] = _Recipe(step, sources, optional, is_traced=True)

    def _pass_on(self, number: int, step: OperatorStep, names: Iterable[str]) -> None:
        """Any of `names` that `step` was not given is one that it makes only in training."""
        for name in names:
            given = self._origins[name, step.inputs[name]] if name in step.inputs else None
            self._origins[name, number] = given or Origin(None, is_example=True)

    def _follow_unknown(self, number: int, step: OperatorStep) -> None:
        """Any output may need any input, but it can do without targets and training examples."""
        assert step.schema is not None
        given = {name: self._origins[name, at] for name, at in step.reads}
        lost = {name: origin for name, origin in given.items() if origin.step is None}
        selected = set(step.selector.names)
        riders = set(step.riders) - selected
        needed = given.keys() - riders
        if selected - lost.keys():
            needed -= {name for name, origin in lost.items() if self.may_lack(origin)}
        origin = self._made(number, [(name, step.inputs[name]) for name in needed])
        origin = origin._replace(is_traced=False)
        lost_target = next(
            (lost[name] for name in target_names(step.selector.schema) if name in lost), None
        )
        made = []
        for column in step.schema:
            name, is_target = column.name, Tags.TARGET in column.tags
            if gone := lost.get(name) or (lost_target if is_target and name not in given else None):
                self._origins[name, number] = gone
            elif name in riders:
                self._origins[name, number] = given[name]._replace(
                    step=origin.step or given[name].step
                )
                made.append(name)
            else:
                self._origins[name, number] = origin
                made.append(name)
        if origin.step:
            self.extras[extra := f"\0{number}"] = number  # It may add some, of unknown names.
            self._origins[extra, number] = origin
            step = replace(step, schema=step.schema.select_by_name(made))
            sources: dict[str, list[Value]] = {name: [] for name in [*made, extra]}
            self._recipes[number] = _Recipe(step, sources, self._present(step.reads))

    def _follow_merge(self, number: int, step: MergeStep) -> None:
        sources = {}
        for name, steps in step.candidates.items():
            values = [(name, at) for at in steps]
            origins = {self._origins[value] for value in values}
            if len(origins) == 1:
                self._origins[name, number] = origins.pop()
                continue
            self._origins[name, number] = self._made(number, values)
            sources[name] = values
        self._recipes[number] = _Recipe(step, sources, [])

    def may_lack(self, origin: Origin) -> bool:
        """Whether a column that cannot be computed is one that only training has."""
        lacks_feature = (origin.inputs & self._absent) - self.riders
        return not lacks_feature and (origin.is_example or origin.inputs <= self.riders)

    def _present(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if self._origins[value].step is not None]

    def _made(self, number: int, sources: list[Value]) -> Origin:
        origins = [self._origins[value] for value in sources]
        return Origin(
            None if any(origin.step is None for origin in origins) else number,
            frozenset[str]().union(*(origin.inputs for origin in origins)),
            any(origin.is_example for origin in origins),
            all(origin.is_traced for origin in origins),
        )


def dependencies_of(step: OperatorStep) -> list[str]:
    """Those that `step` is given. A narrowed one lacks any that are absent from the data."""
    needs, schema = as_selector(step.operator.dependencies or []), step.selector.schema
    given = [name for name in needs.names if name in schema or name == "*"]
    return ColumnSelector(given, needs.tags).resolve(schema)


def lineage_of(operator: Operator, selector: BoundSelector) -> Mapping[str, Iterable[str]] | None:
    """A subclass of one of our operators may do more than its base says, so it must say again."""
    if isinstance(operator, BuiltinOperator) and (
        is_builtin(operator) or "lineage" in vars(type(operator))
    ):
        return operator.lineage(selector)
    return None


def _narrowed(step: OperatorStep, inputs: Sources, needed: list[str], is_traced: bool) -> Step:
    names = [name for name in step.selector.names if name in inputs]
    if is_traced:
        borrowed = set(dependencies_of(step)) - set(names)
        names = [name for name in needed if name not in borrowed]
    schema = step.selector.schema.select_by_name(list(inputs))
    chosen = {name: how for name, how in step.selector.chosen.items() if name in inputs}
    riders = tuple(name for name in step.riders if name in inputs)
    selector = BoundSelector(names, schema, is_traced, chosen)
    if is_traced and step.schema and not is_builtin(step.operator):  # Its results are checked.
        step = replace(step, schema=step.schema - (step.selector.schema - schema))
    return replace(step, selector=selector, inputs=inputs, riders=riders)
