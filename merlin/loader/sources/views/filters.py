"""Conditions on rows, in the form that pyarrow and pandas take for Parquet."""

import contextlib
import datetime
import functools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.cast import cast
from merlin.loader.arrow.fields import is_text
from merlin.loader.arrow.nested import whole_array
from merlin.loader.arrow.times import is_iso_time, parse_times
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import ValueRange
from merlin.loader.sources.views.comparing import (
    COMPARISONS,
    adapt,
    compare,
    members_of,
    plain_value,
)

_FORM = (
    "filters is a list of (column, operator, value) that must all hold, such as "
    "[('day', '>=', 3)], or a list of such lists of which one must hold"
)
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

    def judge(
        self, bounds: Sequence[ValueRange | None], kind: pa.DataType
    ) -> tuple[HostArray, HostArray]:
        """The groups where some row could pass, and those where all must."""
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


@dataclass(frozen=True)
class Filters:
    """A row passes if it meets every condition of any one of the `alternatives`."""

    alternatives: tuple[tuple[Condition, ...], ...]

    @classmethod
    def parse(cls, filters: Any) -> Self | None:
        if filters is None or (isinstance(filters, list | tuple) and not filters):
            return None
        groups = [filters] if _is_condition(filters) else filters
        if isinstance(groups, list | tuple) and all(map(_is_condition, groups)):
            groups = [groups]
        if not isinstance(groups, list | tuple) or not all(
            isinstance(group, list | tuple) and group and all(map(_is_condition, group))
            for group in groups
        ):
            raise TypeError(f"{_FORM}; got {filters!r}.")
        return cls(tuple(tuple(Condition.of(*one) for one in group) for group in groups))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(one.name for group in self.alternatives for one in group))

    def mask(self, columns: Mapping[str, pa.Array]) -> HostArray:
        return self._combine(lambda one: one.mask(columns[one.name]))

    def with_times(self, names: Container[str]) -> Self:
        """For columns `names` whose text stands for times: ISO text is then compared as such."""
        return type(self)(
            tuple(
                tuple(one.with_times() if one.name in names else one for one in group)
                for group in self.alternatives
            )
        )

    def possible_rows(self, columns: Mapping[str, pa.Array], rows: int) -> list[int]:
        """The rows that could pass, whatever is in the columns that are not given."""

        def test(condition: Condition) -> HostArray:
            if condition.name in columns:
                with contextlib.suppress(TypeError):  # The column's final type has the last word.
                    return condition.mask(columns[condition.name])
            return np.ones(rows, bool)

        return [int(row) for row in np.flatnonzero(self._combine(test))]

    def judge(
        self, bounds: Mapping[str, Sequence[ValueRange | None]], kinds: Mapping[str, pa.DataType]
    ) -> tuple[HostArray, HostArray]:
        """From their bounds alone: the groups where some row could pass, and where all must."""
        verdicts = {
            id(one): one.judge(bounds[one.name], kinds[one.name])
            for group in self.alternatives
            for one in group
        }
        some = self._combine(lambda one: verdicts[id(one)][0])
        return some, self._combine(lambda one: verdicts[id(one)][1])

    def identity(self, write: Callable[[Any], str] = str) -> Any:
        return sorted(
            sorted([one.name, one.operator, _canonical(one.value, write)] for one in group)
            for group in self.alternatives
        )

    def _combine(self, test: Callable[[Condition], HostArray]) -> HostArray:
        each = (functools.reduce(operator.and_, map(test, group)) for group in self.alternatives)
        return functools.reduce(operator.or_, each)


def _is_condition(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 3 and isinstance(entry[0], str)


def _canonical(value: Any, write: Callable[[Any], str]) -> str:
    if isinstance(value, tuple):
        return ",".join(sorted(_canonical(one, write) for one in value))
    return value.isoformat() if isinstance(value, datetime.date) else write(value)
