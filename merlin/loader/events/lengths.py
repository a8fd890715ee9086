"""Lengths of time and moments, in the numbers that stand for a log's times."""

import datetime
import decimal
import math
import numbers
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import time_unit
from merlin.loader.arrow.times import is_iso_time
from merlin.loader.expressions.literals import nanoseconds, plain_value
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.views.keys import Keys, in_order

Length = float | decimal.Decimal | datetime.timedelta | np.timedelta64
Moment = float | decimal.Decimal | datetime.date | np.datetime64 | str

_SECONDS = {"D": Fraction(86400)} | {
    unit: Fraction(1, 1000**power) for power, unit in enumerate(["s", "ms", "us", "ns"])
}


def exact_length(argument: str, length: Length, keys: Keys) -> Fraction:
    """In seconds for a column of times, and else in the column's own unit."""
    kind, name = keys.kinds[-1], keys.order_by
    is_span = isinstance(length, datetime.timedelta | np.timedelta64)
    size: Any = length
    if pa.types.is_temporal(kind):
        if not is_span:
            raise TypeError(
                f"Column {name!r} holds times, so {argument} must be a length of time, such as "
                f"datetime.timedelta(minutes=30); got {length!r}."
            )
        span = plain_value(length)
        size = math.nan if span is None else Fraction(nanoseconds(span), 10**9)
    elif is_span or not isinstance(length, numbers.Real | decimal.Decimal):
        raise TypeError(
            f"Column {name!r} holds plain numbers, so {argument} must be a number in their unit, "
            f"such as 1800 for half an hour in seconds; got {length!r}."
        )
    if size != size or not 0 <= size < math.inf:
        raise ValueError(f"{argument} must be finite and not negative, got {length!r}.")
    return _as_written(size)


def exact_moment(argument: str, moment: Moment, keys: Keys) -> Fraction:
    """In the unit of `exact_length`. Times count from 1970."""
    kind, name, value = keys.kinds[-1], keys.order_by, plain_value(moment)
    if not pa.types.is_temporal(kind):
        if isinstance(value, numbers.Real | decimal.Decimal) and math.isfinite(value):
            return _as_written(value)
        wanted = "a finite number"
    else:
        value = datetime.datetime.fromisoformat(value) if is_iso_time(value) else value
        has_zone = bool(getattr(kind, "tz", None))
        is_date = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
        is_alike = isinstance(
            value, datetime.date if is_date else datetime.time | datetime.timedelta
        )
        if is_alike and value == value and has_zone == bool(getattr(value, "tzinfo", None)):
            return Fraction(nanoseconds(value), 10**9)
        wanted = f"such a time, {'with' if has_zone else 'without'} a time zone"
    raise TypeError(f"Column {name!r} is {kind}, so {argument} must be {wanted}; got {moment!r}.")


def tick(keys: Keys) -> Fraction:
    """The length of 1 in the numbers that `keys.times` gives."""
    if keys.decimals is not None:
        return Fraction(10) ** -keys.decimals
    unit = time_unit(keys.kinds[-1])
    return _SECONDS[unit] if unit else Fraction(1)


def _as_written(number: Any) -> Fraction:
    """0.3 is three tenths, so that it meets decimal times exactly."""
    return Fraction(str(number)) if not isinstance(number, int) else Fraction(number)


@dataclass(frozen=True)
class Window:
    """The times that a row at `t` sees.

    They are `[t - lag - length, t - lag)`, with no start if there is no `length`, or else
    `(t, t + length]` if it looks `ahead`.
    """

    length: Fraction | None
    lag: Fraction = Fraction(0)
    ahead: bool = False

    @classmethod
    def of(cls, argument: str, length: Length | None, lag: Length, keys: Keys) -> Self:
        size = None if length is None else _positive(argument, length, keys)
        is_zero = isinstance(lag, int) and lag == 0  # The default, which suits any column.
        return cls(size, Fraction(0) if is_zero else exact_length("lag", lag, keys))

    @classmethod
    def within(cls, length: Length, keys: Keys) -> Self:
        return cls(_positive("within", length, keys), ahead=True)

    def check_days(self, keys: Keys) -> None:
        """A day's events may lie at any hour, so part of a day could be rounded either way."""
        if pa.types.is_date(keys.kinds[-1]) and any(
            length % _SECONDS["D"] for length in (self.length or 0, self.lag)
        ):
            raise ValueError(
                f"Column {keys.order_by!r} holds dates, in the rows or in their events, so lengths "
                "of time must be whole days. Round them, or give both a column of timestamps."
            )

    def starts(self, places: HostArray, keys: Keys) -> HostArray:
        """For rows at `places`, those before which their windows start. It needs a `length`.

        The events' own places must have 0 for their ties.
        """
        assert self.length is not None
        return (
            _moved(places, keys, 1)
            if self.ahead
            else _moved(places, keys, 0, -self.lag, -self.length)
        )

    def stops(self, places: HostArray, keys: Keys) -> HostArray:
        """Likewise, those before which they stop."""
        if self.ahead and self.length:
            return _moved(places, keys, 1, self.length)
        return _moved(places, keys, 0, -self.lag) if self.lag else places

    def ends_by(self, times: HostArray, moment: Fraction, keys: Keys) -> HostArray:
        """Whether the window ahead of each of `keys.times` is over at `moment`."""
        assert self.length is not None
        if times.dtype.kind == "f":
            return times + float(self.length) <= float(moment)
        latest, limits = math.floor((moment - self.length) / tick(keys)), np.iinfo(times.dtype)
        if latest < limits.min:
            return np.zeros(len(times), bool)
        return np.asarray(times <= times.dtype.type(min(latest, limits.max)))


def _positive(argument: str, length: Length, keys: Keys) -> Fraction:
    if not (size := exact_length(argument, length, keys)):
        raise ValueError(f"{argument} must be more than 0, since a row never sees its own time.")
    return size


def _moved(places: HostArray, keys: Keys, ties: int, *steps: Fraction) -> HostArray:
    """Places of the same keys at other times. Those beyond the range of times stay at its ends."""
    moved = places.copy()
    times = moved[2]
    if ties:
        moved[3] = ties
    if pa.types.is_floating(keys.kinds[-1]):
        sign = np.uint64(2**63)
        values = np.where(times >= sign, times ^ sign, ~times).view(np.float64)
        with np.errstate(over="ignore"):
            times[:] = in_order(reduce(np.add, map(float, steps), values) + 0.0)
    elif ticks := int(sum(steps) / tick(keys)):  # Whole times see the same with the rest cut off.
        size = np.uint64(min(abs(ticks), 2**64 - 1))
        if ticks < 0:
            np.subtract(np.maximum(times, size, out=times), size, out=times)
        else:
            np.add(np.minimum(times, ~size, out=times), size, out=times)
    return moved
