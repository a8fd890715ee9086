"""The comparison of one column with constants, which a group's bounds can often decide."""

import contextlib
import datetime
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.cast import cast
from merlin.loader.arrow.fields import is_list, is_text
from merlin.loader.arrow.nested import whole_array
from merlin.loader.arrow.times import is_iso_time, parse_times
from merlin.loader.expressions.literals import plain_value
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program.logic import COMPARISONS
from merlin.loader.sources.source import ValueRange
from merlin.loader.sources.views.comparing import adapt, compare, members_of

_OPERATORS = [*COMPARISONS, "in", "not in", "is", "is not"]
_OPPOSITES = {"!=": "==", "not in": "in"}


@dataclass(frozen=True)
class Condition:
    """As in pyarrow, a null fails every comparison, and is "not in" a list that has no None."""

    name: str
    operator: str
    value: Any

    @classmethod
    def of(cls, name: str, operator: str, value: Any) -> Self:
        operator = "==" if operator == "=" else operator
        if operator not in _OPERATORS:
            raise ValueError(f"A filter's operator is one of {_OPERATORS}, got {operator!r}.")
        if (value is None) != (operator in ("is", "is not")):
            raise ValueError(
                f"Test for nulls with ({name!r}, 'is', None) or ({name!r}, 'is not', None); "
                f"got {(name, operator, value)}."
            )
        several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        if several != (operator in ("in", "not in")):
            takes = "one value" if several else "a list of values"
            raise TypeError(f"The filter {operator!r} on {name!r} takes {takes}, got {value!r}.")
        return cls(
            name, operator, tuple(map(plain_value, value)) if several else plain_value(value)
        )

    @property
    def values(self) -> tuple[Any, ...]:
        """What it compares with, apart from None."""
        values = self.value if isinstance(self.value, tuple) else (self.value,)
        return tuple(one for one in values if one is not None)

    def exact_values(self, kind: pa.DataType) -> list[pa.Scalar] | None:
        """`values` in the type `kind`, if it holds every one of them."""
        with contextlib.suppress(pa.ArrowException, TypeError, OverflowError):
            held = [pa.scalar(adapt(one, kind), kind) for one in self.values]
            pairs = zip(self.values, held, strict=True)
            if all(Condition(self.name, "==", one).mask(pa.repeat(own, 1)) for one, own in pairs):
                return held
        return None

    def with_times(self) -> Self:
        """With ISO text read as times, if that is all that it compares with."""
        if not (self.values and all(map(is_iso_time, self.values))):
            return self
        times = {one: datetime.datetime.fromisoformat(one) for one in self.values}
        is_one = not isinstance(self.value, tuple)
        return replace(self, value=times[self.value] if is_one else (*map(times.get, self.value),))

    def mask(self, array: pa.Array | pa.ChunkedArray) -> HostArray:
        return self._test(array, self.operator)

    def identity(self, write: Callable[[Any], str]) -> list[str]:
        return [self.name, self.operator, _canonical(self.value, write)]

    def judge(
        self, bounds: Sequence[ValueRange | None], kind: pa.DataType
    ) -> tuple[HostArray, HostArray]:
        """The groups where some row could pass, and those where all must."""
        if is_list(kind):
            raise TypeError(
                f"filters compare single values, but column {self.name!r} holds lists. Ask about "
                f"each list, as in col({self.name!r}).list.contains(...)."
            )
        if self._reads_times(kind):  # The least text need not be the earliest time.
            bounds = [one if one and one.low == one.high else None for one in bounds]
        low = pa.array([one and one.low for one in bounds], kind)
        high = pa.array([one and one.high for one in bounds], kind)
        # NaN is left out of bounds, though some writers let it spoil them.
        known = np.array([bool(one and one.low <= one.high) for one in bounds], bool)
        whole = known & np.array([not (one and one.has_nulls) for one in bounds], bool)
        if self.value is None:
            return (~whole, whole & False) if self.operator == "is" else (whole | True, whole)
        whole &= not pa.types.is_floating(kind)
        operator = _OPPOSITES.get(self.operator, self.operator)
        if operator in ("==", "in"):
            constant = np.array([bool(one and one.low == one.high) for one in bounds], bool)
            every = constant & self._test(low, operator)
            some = np.where(constant, every, self._overlaps(low, high))
            if operator == "in" and any(one is None or one != one for one in self.value):
                some |= ~whole
        else:
            ends = self._test(low, operator), self._test(high, operator)
            some, every = ends[0] | ends[1], ends[0] & ends[1]
        some, every = some | ~known, every & whole
        return (some, every) if operator == self.operator else (~every, ~some & whole)

    def _overlaps(self, low: pa.Array, high: pa.Array) -> HostArray:
        if not (present := [one for one in self.values if one == one]):
            return np.zeros(len(low), bool)
        below = Condition(self.name, "<=", max(present)).mask(low)
        return below & Condition(self.name, ">=", min(present)).mask(high)

    def _reads_times(self, kind: pa.DataType) -> bool:
        return is_text(kind) and any(isinstance(one, datetime.date) for one in self.values)

    def _as_times(self, texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        has_zone = any(getattr(one, "tzinfo", None) for one in self.values)
        try:
            return parse_times(texts, has_zone)
        except ValueError as error:
            raise TypeError(
                f"Column {self.name!r} holds values of type string and is compared with the time "
                f"{self.values[0]}, but {error}. Compare the column with text, or give a time "
                "that is written as the column's are."
            ) from None

    def _test(self, array: pa.Array | pa.ChunkedArray, operator: str) -> HostArray:
        if pa.types.is_null(array.type) and self.value is not None:  # It compares with any type.
            is_met = operator not in COMPARISONS and (operator == "in") == (None in self.value)
            return np.full(len(array), is_met)
        if self._reads_times(array.type):
            array = self._as_times(array)
        if array.type == pa.float16():
            array = array.cast(pa.float32())
        elif array.type == pa.bool_() and any(type(one) is int for one in self.values):
            array = array.cast(pa.int8())  # So that it equals 0 and 1, as in Python.
        try:
            if self.value is None:
                passed = array.is_null() if operator == "is" else array.is_valid()
            elif operator in COMPARISONS:
                passed = compare(array, operator, adapt(self.value, array.type))
            else:
                passed = pc.is_in(array, members_of(self.value, array.type))
                passed = passed if operator == "in" else pc.invert(passed)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise TypeError(
                f"The filter on {self.name!r} compares values of type {array.type} with "
                f"{self.value!r}. Give a value of that type, or change the column's with dtypes=."
            ) from error
        return np.asarray(passed.fill_null(False).to_numpy(zero_copy_only=False))


def first_equal(name: str, column: pa.ChunkedArray, values: Sequence[Any]) -> HostArray:
    """For each row, the position of the first of `values` that it equals, or else their number."""
    kind = column.type
    if pa.types.is_decimal(kind):
        column = pa.chunked_array([cast(whole_array(column), kind)])
    elif (condition := Condition(name, "in", tuple(map(plain_value, values))))._reads_times(kind):
        column = condition._as_times(column)
    elif kind == pa.float16():
        column = column.cast(pa.float32())
    elif kind == pa.bool_():  # So that it equals 0 and 1, as in Python.
        column = column.cast(pa.int8())
    try:
        each = [members_of([plain_value(value)], column.type) for value in values]
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise TypeError(
            f"Column {name!r} holds values of type {kind}, which cannot equal {list(values)[:8]}. "
            "Give values of that type, or change the column's with dtypes=."
        ) from error
    members = pa.concat_arrays([*each, pa.nulls(0, column.type)])
    positions = np.repeat(np.arange(len(each) + 1), [*map(len, each), 1])
    return np.asarray(positions[pc.index_in(column, members).fill_null(len(members)).to_numpy()])


def _canonical(value: Any, write: Callable[[Any], str]) -> str:
    if isinstance(value, tuple):
        return ",".join(sorted(_canonical(one, write) for one in value))
    return value.isoformat() if isinstance(value, datetime.date) else write(value)
