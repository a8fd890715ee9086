"""Follows nulls through a bound graph, to refuse those that would pass for data.

A tensor has no `valid`. So a null must by then be NaN, or hold a value that someone chose. In a
label not even that will do, unless the choice was made for that column.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Self

from merlin.loader.columns import Batch, Column
from merlin.loader.graph.builtin import traits_of
from merlin.loader.graph.narrowing import Value, lineage_of
from merlin.loader.graph.program import Program
from merlin.loader.graph.steps import MergeStep, NullCheck, OperatorStep
from merlin.loader.schema import ColumnSchema, Tags


class Held(Enum):
    """What a null holds."""

    NAMED = auto()  # A value that was chosen for this column.
    CHOSEN = auto()  # One for all columns, or a code of its own.
    NAN = auto()
    ZERO = auto()  # 0, False or "", which look like data.


Nulls = Mapping[Value, Held]
"""What a column's nulls hold, by where they arise: in an input, or in the step that makes them."""


def with_null_checks(program: Program, loses_valid: Callable[[ColumnSchema], bool]) -> Program:
    """`program`, refusing the nulls that would pass for data in the outputs that `loses_valid`."""
    checks: dict[Value, NullCheck] = {}
    for name, nulls in nulls_of(program).items():
        column = program.output_schema[name]
        refused = {Held.ZERO} if Tags.TARGET not in column.tags else set(Held) - {Held.NAMED}
        for source, held in nulls.items():
            if held in refused and source not in checks and loses_valid(column):
                checks[source] = _check(program, source, column)
    return replace(program, null_checks=tuple(checks.values()))


def with_request_checks(program: Program) -> Program:
    """For `with_problems`. No label is learned from a request."""
    return with_null_checks(program, lambda column: Tags.TARGET not in column.tags)


def with_problems(result: Batch, problems: list[str]) -> Batch:
    """A batch marks its nulls, so they are refused only if it is asked for plain arrays."""
    if not problems:
        return result
    marked = _BatchWithNulls(result)
    marked.problem = problems[0]
    return marked


class _BatchWithNulls(Batch):
    problem: str

    def with_columns(self, columns: dict[str, Column]) -> Self:
        other = super().with_columns(columns)
        other.problem = self.problem
        return other

    def to_dict(self) -> dict[str, Any]:
        raise ValueError(self.problem)


def nulls_of(program: Program) -> dict[str, Nulls]:
    """Those that each output may have."""
    found: dict[Value, Nulls] = {
        (each.name, 0): {(each.name, 0): _held_by_input(each)} for each in program.input_schema
    }
    for number, step in enumerate(program.steps, 1):
        if isinstance(step, MergeStep):
            for name, steps in step.candidates.items():
                changed = [at for at in steps if at != step.before.get(name)] or steps
                found[name, number] = found.get((name, changed[-1]), {})
        else:
            given = {name: found.get((name, at), {}) for name, at in step.reads}
            made = given | dict(_made(step, number, given))
            found |= {(name, number): nulls for name, nulls in made.items()}
    return {name: found.get((name, at), {}) for name, at in program.outputs.items()}


def _held_by_input(column: ColumnSchema) -> Held:
    facts = column.facts
    if facts.fill is not None:
        return Held.CHOSEN if facts.is_fill_general else Held.NAMED
    return Held.NAN if _is_float(column) else Held.ZERO


def _made(
    step: OperatorStep, number: int, given: Mapping[str, Nulls]
) -> Iterator[tuple[str, Nulls]]:
    assert step.schema is not None
    traits, inputs = traits_of(step.operator), step.selector.schema
    if (lineage := lineage_of(step.operator, step.selector)) is None:
        # A user's code can see a NaN for what it is, but may well compute on a 0.
        features = (given[name] for name in given if name not in step.riders)
        zeros = {at: held for each in features for at, held in each.items() if held is Held.ZERO}
        yield from ((name, zeros) for name in step.schema.column_names if name not in given)
        return
    for name, sources in lineage.items():
        column, nulls = step.schema.get(name), dict[Value, Held]()
        if column is None or traits.fills_nulls:
            yield name, nulls
            continue
        is_chosen = traits.handles_nulls or column.facts.fill is not None
        for source in sources:
            for at, held in given[source].items():
                held = _after(held, inputs[source], column, is_chosen)
                # An example's target is an item like any other, for which a code will do.
                is_item = step.operator.training_only and held is not Held.ZERO
                nulls[at] = Held.NAMED if is_item and name not in given else held
        if step.operator.training_only and name not in given and Tags.TARGET not in column.tags:
            nulls = {}  # It was drawn.
        if traits.makes_nulls:
            nulls[name, number] = _held_by_input(column)
        yield name, nulls


def _after(held: Held, source: ColumnSchema, result: ColumnSchema, is_chosen: bool) -> Held:
    if held in (Held.NAMED, Held.CHOSEN):
        return held
    if is_chosen:
        return Held.CHOSEN
    if not _is_float(result):
        return Held.ZERO
    return held if _is_float(source) or source.facts.is_padded else Held.NAN


def _is_float(column: ColumnSchema) -> bool:
    return column.dtype is not None and column.dtype.kind == "f"


def _check(program: Program, source: Value, output: ColumnSchema) -> NullCheck:
    name, number = source
    reaches = "" if output.name == name else f" in {output.name!r}"
    if number:
        step = program.steps[number - 1]
        assert isinstance(step, OperatorStep)
        (key,) = (lineage_of(step.operator, step.selector) or {})[name]
        message = (
            f"{step.name} has no {name!r} for some of the ids in {key!r}, and these nulls would "
            f"pass for data{reaches}. Choose their value with unknown_value=, or with FillMissing."
        )
        return NullCheck(source, message, key=(key, step.inputs[key]))
    column = program.input_schema[name]
    if Tags.TARGET not in output.tags:
        message = (
            f"Column {name!r} has nulls, which would pass for data{reaches}. Choose their value "
            f"with Dataset(fill_null={{{name!r}: ...}}), or with FillMissing."
        )
    else:
        made = "" if output.name == name else f", from which {output.name!r} is made,"
        dropping = f"Drop those rows with dataset.filter([({name!r}, 'is not', None)]), or give"
        message = (
            f"The target {name!r}{made} has nulls, which would be learned as labels. "
            f"{'Give' if column.is_list else dropping} them a value with "
            f"Dataset(fill_null={{{name!r}: ...}})."
        )
    advice = " A workflow keeps the fill_null that it was fitted with."
    return NullCheck(source, message + advice, is_ragged=column.is_ragged)
