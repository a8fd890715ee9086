"""What can be computed with times, and in which unit. They are integers, and none is rounded."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.times import is_iso_time
from merlin.loader.expressions.literals import nanoseconds, on_clocks_of
from merlin.loader.expressions.operands import Operand, Writer
from merlin.loader.expressions.types import FLOAT64, INT64, NANOSECONDS, Time, Type

_MOMENT, _SPAN, _CLOCK = Time.MOMENT, Time.SPAN, Time.CLOCK
_RESULTS: dict[str, dict[tuple[Time, Time], Time | None]] = {
    "+": {(_MOMENT, _SPAN): _MOMENT, (_SPAN, _MOMENT): _MOMENT, (_SPAN, _SPAN): _SPAN},
    "-": {(_MOMENT, _SPAN): _MOMENT, **{(each, each): _SPAN for each in Time}},
    "/": {(_SPAN, _SPAN): None},
    "//": {(_SPAN, _SPAN): None},
    "%": {(_SPAN, _SPAN): _SPAN},
}
"""What two times give. None is a plain number."""


def alike(write: Writer, operands: Sequence[Operand]) -> list[Operand]:
    """Times that are to be compared or chosen among, in one unit."""
    operands = _read_as_times(operands)
    typed = [each.type for each in operands if not each.type.is_null]
    if not (time := typed[0].time) or len({(each.time, not each.zone) for each in typed}) > 1:
        raise _refusal(write, typed)
    kind = Type.of_times(time, _unit(operands), typed[0].zone)
    return [write.in_unit(each, kind) for each in operands]


def count(write: Writer, x: Operand, constant: Any) -> Fraction:
    """A constant that the times `x` are compared with, in their unit."""
    _, other = _read_as_times([x, Operand.written(constant)])
    kind, own = other.type, x.type
    if kind.time is not own.time or bool(kind.zone) != bool(own.zone):
        raise _refusal(write, [own, kind])
    return Fraction(nanoseconds(other.constant), NANOSECONDS[str(own.unit)])


def calculated(
    write: Writer, symbol: str, x: Operand, y: Operand
) -> tuple[Operand, Operand, Type | None]:
    """Operands as the numbers to calculate with, and the result's type if that is a time."""
    x, y = _read_as_times([x, y])
    if not (x.type.time and y.type.time):
        return _scaled(write, symbol, x, y)
    results, pair = _RESULTS.get(symbol, {}), (x.type.time, y.type.time)
    if pair not in results or (
        pair == (_MOMENT, _MOMENT) and bool(x.type.zone) != bool(y.type.zone)
    ):
        raise _refusal(write, [x.type, y.type])
    time, unit = results[pair], _unit([x, y])
    unit = "us" if unit == "D" and time is not _MOMENT else unit  # No duration counts days.
    kind = Type.of_times(time or _SPAN, unit, x.type.zone or y.type.zone)
    x, y = (replace(write.in_unit(each, kind), type=INT64) for each in (x, y))
    return x, y, kind if time else None


def _scaled(
    write: Writer, symbol: str, x: Operand, y: Operand
) -> tuple[Operand, Operand, Type | None]:
    """A duration and a whole number; or a time and a null, which stands for what would do."""
    time, other = (x, y) if x.type.time else (y, x)
    if other.type.is_null:
        kind = FLOAT64 if symbol == "/" else None if symbol == "//" else time.type
    elif (
        time.type.time is _SPAN
        and other.type.kind in "biu"
        and (symbol == "*" or (symbol == "//" and time is x))
    ):
        kind = time.type
    else:
        raise _refusal(write, [x.type, y.type])
    kind = kind and (Type.of_times(kind.time, str(kind.unit), kind.zone) if kind.time else kind)
    return write.to(x, INT64), write.to(y, INT64), kind


def _read_as_times(operands: Sequence[Operand]) -> list[Operand]:
    """As in filters, a constant may be ISO text, and without a zone it has that of the column."""
    zone = next((each.type.zone for each in operands if each.value and each.type.zone), None)

    def read(operand: Operand) -> Operand:
        if operand.value is not None or not operand.choices:
            return operand
        if is_iso_time(value := operand.constant):
            value = (datetime.date if len(value) == 10 else datetime.datetime).fromisoformat(value)
        is_moment = zone and isinstance(value, datetime.date)
        return Operand.written(on_clocks_of(value, pa.timestamp("s", zone)) if is_moment else value)

    return list(map(read, operands))


def _unit(operands: Sequence[Operand]) -> str:
    """The finest of the columns' units, or a finer one if a constant needs that."""
    firm = [each.type.unit for each in operands if each.type.unit and not each.choices]
    units = firm or [each.type.unit for each in operands if each.type.unit]
    most = min(NANOSECONDS[unit] for unit in units)
    constants = [nanoseconds(each.constant) for each in operands if each.choices]
    return next(
        unit
        for unit, size in NANOSECONDS.items()
        if size <= most and not any(constant % size for constant in constants)
    )


def _refusal(write: Writer, kinds: Sequence[Type]) -> TypeError:
    remedy = (
        "Give the constant as a datetime or a timedelta. For a plain number, divide the difference "
        "of two times by a timedelta."
    )
    if all(each.time is _MOMENT for each in kinds):
        remedy = "Times meet only if both have a zone or neither has, and cannot be added."
    return TypeError(
        f"{write.text} cannot be computed for {' and '.join(map(str, kinds))}. {remedy}"
    )
