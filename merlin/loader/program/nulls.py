"""Follows nulls through a program, to refuse those that would pass for data.

A tensor has no `valid`. So a null must by then be NaN, or hold a value that someone chose. In a
label not even that will do, unless the choice was made for that column.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import HOST, to_host
from merlin.loader.columns.leaves import all_offsets, leaf, spread
from merlin.loader.program.values import Instruction, Nulls, Program, Step, Value
from merlin.loader.schema import ColumnSchema, Tags
from merlin.loader.schema.schema import is_rider


class Held(Enum):
    """What a null holds."""

    NAMED = auto()  # A value that was chosen for this column.
    CHOSEN = auto()  # One for all columns, or a code of its own.
    NAN = auto()
    ZERO = auto()  # 0, False or "", which look like data.


Holdings = Mapping[Value, Held]
"""What a column's nulls hold, by where they arise: in an input, or in the step that adds them."""


class NullsError(Exception):
    """The runner decides whether it reaches the user."""


@dataclass(frozen=True, eq=False)
class NullCheck(Instruction):
    """Looks for nulls where they arise. Later they could not be told from padding.

    A second operand is what the first was looked up by, whose own nulls do not count.
    """

    message: str

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        column, *keys = columns
        is_padded = not keys and step.reads[0].schema.is_ragged and column.offsets is None
        if leaf(column).valid is None or is_padded:  # A window pads only lists without nulls.
            return []
        nulls = ~HOST.valid_values(column := to_host(column))
        if (is_real := step.real_rows(rows)) is not None:
            for offsets in all_offsets(column):
                is_real = is_real.repeat(np.diff(offsets))
            nulls &= spread(is_real, nulls.shape)
        for key in keys:
            if len(all_offsets(key)) == len(all_offsets(column)):
                nulls &= spread(HOST.valid_values(to_host(key)), nulls.shape)
        if nulls.any():
            raise NullsError(self.message)
        return []


def with_null_checks(program: Program, loses_valid: Callable[[ColumnSchema], bool]) -> Program:
    """`program`, refusing the nulls that would pass for data in the outputs that `loses_valid`."""
    checks: dict[Value, Step] = {}
    for name, nulls in nulls_of(program).items():
        column = program.output_schema[name]
        refused = {Held.ZERO} if Tags.TARGET not in column.tags else set(Held) - {Held.NAMED}
        for source, held in nulls.items():
            if held in refused and source not in checks and loses_valid(column):
                checks[source] = _check(program, source, column)
    return replace(program, null_checks=tuple(checks.values()))


def nulls_of(program: Program) -> dict[str, Holdings]:
    """Those that each output may have."""
    found: dict[Value, Holdings] = {
        value: {value: _held_at_first(value.schema)} for value in program.inputs.values()
    }
    for step in program.steps:
        found |= {value: _made(step, value, found) for value in step.makes}
    return {name: found[value] for name, value in program.outputs.items()}


def _held_at_first(column: ColumnSchema) -> Held:
    facts = column.facts
    if facts.fill is not None:
        return Held.CHOSEN if facts.is_fill_general else Held.NAMED
    return Held.NAN if _is_float(column) else Held.ZERO


def _made(step: Step, made: Value, found: Mapping[Value, Holdings]) -> Holdings:
    rule, reads, column = step.instruction.traits.nulls, step.reads, made.schema
    if rule is Nulls.FILLED:
        return {}
    if rule is Nulls.OWN:
        # A fill that was read as a value is still no label. A second operand tells the padding.
        fills = {at: held for at, held in found[reads[0]].items() if held is Held.CHOSEN}
        hidden = {at: h for value in reads[1:] for at, h in found[value].items() if h is Held.ZERO}
        return fills | hidden | {made: _held_at_first(column)}
    if rule in (Nulls.UNKNOWN, Nulls.DRAWN):
        if earlier := next((value for value in step.operands if value.name == made.name), None):
            return found[earlier]
        if rule is Nulls.UNKNOWN:
            # A user's code can see a NaN for what it is, but may well compute on a 0.
            features = (found[value] for value in reads if not is_rider(value.schema))
            return {at: held for one in features for at, held in one.items() if held is Held.ZERO}
        if Tags.TARGET not in column.tags:
            return {}
        reads = reads[:1]
    is_chosen = rule is Nulls.CHOSEN or column.facts.fill is not None
    nulls = {
        at: _after(held, value.schema, column, is_chosen)
        for value in reads
        for at, held in found[value].items()
    }
    if rule is Nulls.DRAWN:  # An example's target is an item like any other: a code will do.
        return {at: held if held is Held.ZERO else Held.NAMED for at, held in nulls.items()}
    return nulls | {made: _held_at_first(column)} if rule is Nulls.ADDED else nulls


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


def _check(program: Program, source: Value, output: ColumnSchema) -> Step:
    name = source.name
    reaches = "" if output.name == name else f" in {output.name!r}"
    if source in program.makers:
        step = program.steps[program.makers[source]]
        assert step.label is not None
        if step.instruction.traits.nulls is Nulls.OWN:
            danger = "be learned as labels" if Tags.TARGET in output.tags else "pass for data"
            message = (
                f"{step.label.name} gives nulls in {name!r}, which would {danger}{reaches}. Choose "
                "their value by ending its expression with .fill_null(...)."
            )
            return Step(NullCheck(message), (source, *step.reads[1:]), ())
        message = (
            f"{step.label.name} has no {name!r} for some of the ids in {step.reads[0].name!r}, and "
            f"these nulls would pass for data{reaches}. Choose their value with unknown_value=, or "
            "with FillMissing."
        )
        return Step(NullCheck(message), (source, step.reads[0]), ())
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
            f"{'Give' if source.schema.is_list else dropping} them a value with "
            f"Dataset(fill_null={{{name!r}: ...}})."
        )
    advice = " A workflow keeps the fill_null that it was fitted with."
    return Step(NullCheck(message + advice), (source,), ())
