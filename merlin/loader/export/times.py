"""`TimeParts`. Arrow, which a loader asks, fills the tables of dates and of a zone's offsets."""

from functools import cache

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.times import on_clocks
from merlin.loader.export import array_api as xp
from merlin.loader.export.columns import Column, both
from merlin.loader.export.lookup import count_reached
from merlin.loader.export.shaping import take_from
from merlin.loader.export.tensor import FLOAT64, INT64, Tensor, astype, where
from merlin.loader.export.translation import Translation, translate
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.time_parts import DAY, FIRST_DAY, LAST_DAY, PARTS, PER_DAY, TimeParts
from merlin.loader.program import Step

_CYCLE = 146_097
"""The days of 400 years, after which the calendar repeats."""
_ZONE_YEARS = 1800, 2200, 2600
"""No zone changed before the first. From the second on, each follows the calendar's cycle."""
_OF_DAY = {"hour": (3600, 24), "minute": (60, 60), "second": (1, 60)}


@translate.register
def _time_parts(operator: TimeParts, step: Step, graph: Translation, x: Column) -> list[Column]:
    described, times = step.reads[0].schema, x.operand
    unit = operator.unit_of(described)
    x = x.holding(times, both(x.valid, ~xp.isnan(times)) if times.dtype.kind == "f" else x.valid)
    days = astype(times, FLOAT64) / PER_DAY[unit]
    is_outside = ~((days >= FIRST_DAY) & (days < LAST_DAY + 1))
    message = f"Column {{}} has a time that in the unit {unit!r} is outside the years 1 to 9999."
    graph.refuse(is_outside, x, described.name, message)
    times = astype(times, FLOAT64) if times.dtype.kind == "f" else times
    times = where(is_outside, 0, times if times.dtype.itemsize == 8 else astype(times, INT64))
    whole = xp.floor(times * DAY) if unit == "D" else times // (PER_DAY[unit] // DAY)
    seconds = astype(whole, INT64)
    if zone := operator.zone_of(described):
        seconds = seconds + _offset(seconds, zone)
    codes = operator.codes.items()
    return [x.holding(_part(name, seconds), x.valid, each.null) for name, each in codes]


def _part(name: str, seconds: Tensor) -> Tensor:
    if name in _OF_DAY:
        return seconds % DAY // _OF_DAY[name][0] % _OF_DAY[name][1]
    days = seconds // DAY
    if name == "weekday":
        return (days + 3) % 7  # 1970 began on a Thursday.
    dates = pa.array(np.arange(_CYCLE) * DAY, pa.timestamp("s"))
    table = PARTS[name][0](dates).to_numpy().astype(np.min_scalar_type(PARTS[name][1]))
    part = take_from(table, days % _CYCLE).viewed_as(INT64)
    return part + days // _CYCLE * 400 if name == "year" else part


def _offset(seconds: Tensor, zone: str) -> Tensor:
    changes, offsets = _changes(zone)
    start, end = map(_new_year, _ZONE_YEARS[1:])
    seconds = where(seconds < end, seconds, start + (seconds - start) % (end - start))
    return take_from(offsets, count_reached(changes, seconds))


@cache
def _changes(zone: str) -> tuple[HostArray, HostArray]:
    """The moments at which the clocks were changed, and their offsets before and after each."""

    def offset_at(moments: HostArray) -> HostArray:
        clocks = on_clocks(pa.array(moments, pa.timestamp("s")), zone)
        return np.asarray(clocks.cast(pa.int64()).to_numpy() - moments)

    days = np.arange(_new_year(_ZONE_YEARS[0]), _new_year(_ZONE_YEARS[-1]) + 1, DAY)
    offsets = offset_at(days)
    places = np.flatnonzero(np.diff(offsets))
    before, after = days[places], days[places + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_old = offset_at(middle) == offsets[places]
        before, after = np.where(is_old, middle, before), np.where(is_old, after, middle)
    return after, offsets[np.append(0, places + 1)]


def _new_year(year: int) -> int:
    return int(np.datetime64(str(year), "s").astype(np.int64))
