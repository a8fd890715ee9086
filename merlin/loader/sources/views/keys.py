"""Whose an event is and when it happened, as integers that are the same on every machine.

Splits, the order of sorted events and so saved loader states depend on these exact bits.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.cast import cast
from merlin.loader.arrow.fields import Field, is_text, numpy_dtype
from merlin.loader.arrow.nested import whole_array
from merlin.loader.arrow.times import on_clocks
from merlin.loader.kernels.hashing import hash_integers, hash_strings
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.schema import Names, each_name
from merlin.loader.sources.source import Source, map_groups
from merlin.loader.sources.specs import ColumnSpec, complete_field

_SALTS = 0, 0x5851F42D4C957F2D
_SIGN = np.uint64(2**63)
_SURE_DIGITS = 18  # An int64 holds any number of this many.


@dataclass(frozen=True)
class Keys:
    """The columns `by`, which make up a key, and any column of times, with their types.

    Decimal times are compared as integers that count units of `10 ** -decimals`.
    """

    by: tuple[str, ...]
    order_by: str | None
    kinds: tuple[pa.DataType, ...]
    decimals: int | None = field(default=None, compare=False)
    is_blind: bool = False  # To what floats stand for, and to earlier splits.

    @classmethod
    def of(cls, fields: Mapping[str, Field], by: Names, order_by: str | None = None) -> Self:
        names = column_names("by", by)
        if order_by in names:
            raise ValueError(f"Column {order_by!r} cannot be both in by and order_by.")
        times = [] if order_by is None else [order_by]
        kinds = tuple(_single_type(fields, name) for name in [*names, *times])
        if times and is_text(kinds[-1]):
            raise TypeError(
                f"order_by needs numbers or times, but column {order_by!r} holds text. Open the "
                f"data with dtypes={{{order_by!r}: 'datetime64[us]'}}, or with a type of number. "
                f"For a text file's times that are not ISO, pass time_format={{{order_by!r}: ...}}."
            )
        return cls(tuple(names), order_by, kinds)

    @classmethod
    def timed(cls, log: Source, by: Names, order_by: str) -> Self:
        if not isinstance(order_by, str):
            raise TypeError(f"order_by must be the name of one column of times, got {order_by!r}.")
        return cls.of(log.fields, by, order_by).scaled_for(log)

    def scaled_for(self, *logs: Source) -> Self:
        """With as many `decimals` as fit in an int64 beside the largest time of `logs`."""
        kind = self.kinds[-1]
        if not pa.types.is_decimal(kind):
            return replace(self, decimals=None)
        if kind.precision <= _SURE_DIGITS:
            return replace(self, decimals=kind.scale)
        found = (map_groups(log, partial(self._time_bound, log)).values() for log in logs)
        bound, decimals = max((one for each in found for one in each), default=1), kind.scale
        while decimals > 0 and bound * 10**decimals >= 2**63:
            decimals -= 1
        return replace(self, decimals=decimals)

    def _time_bound(self, log: Source, group: int) -> int:
        ends = pc.min_max(log.read(group, self.names[-1:]).column(0)).as_py().values()
        return max(abs(int(end or 0)) for end in ends) + 1

    @property
    def names(self) -> list[str]:
        return [*self.by] if self.order_by is None else [*self.by, self.order_by]

    @property
    def is_one_number(self) -> bool:
        """Whether the first half of a hash is enough, since it is then one-to-one."""
        kind = self.kinds[0]
        return len(self.by) == 1 and not (is_text(kind) or pa.types.is_decimal(kind))

    def hashes(self, table: pa.Table, half: int = 0) -> HostArray:
        """One half of each key's 128-bit hash. Integers hash alike whatever their width."""
        salt = _SALTS[half]
        hashes: Any = np.uint64(salt)
        for name in self.by:
            hashes = hash_integers(hashes ^ _bits(whole_array(table[name]), salt))
        return np.asarray(hashes)

    def split_hashes(self, table: pa.Table) -> HostArray:
        """As `hashes`, but a whole float hashes as its integer: pandas turns ids into floats."""
        hashes: Any = np.uint64(0)
        for name in self.by:
            array = whole_array(table[name])
            is_float = pa.types.is_floating(array.type) and not self.is_blind
            hashes = hash_integers(hashes ^ (_id_bits(array) if is_float else _bits(array, 0)))
        return np.asarray(hashes)

    def times(self, table: pa.Table) -> HostArray:
        array, kind = whole_array(table[self.order_by]), self.kinds[-1]
        if self.decimals is not None:
            return self._ticks(array)
        if pa.types.is_date(kind) and pa.types.is_timestamp(array.type):
            if zone := array.type.tz:
                array = on_clocks(array.cast(pa.timestamp(array.type.unit)), zone)
            return _numbers(array.cast(kind))
        return _numbers(cast(array, kind))

    def _ticks(self, times: pa.Array) -> HostArray:
        with contextlib.suppress(pa.ArrowInvalid):
            exact = times.cast(pa.decimal128(38, self.decimals))
            ticks = exact.view(pa.decimal128(38, 0)).cast(pa.int64())
            return np.asarray(ticks.to_numpy(zero_copy_only=False), np.int64)
        raise ValueError(
            f"The times in column {self.order_by!r} have more than {_SURE_DIGITS} significant "
            "digits, which is the limit for exact order. Store them with fewer, or accept ties "
            f"among the closest with dtypes={{{self.order_by!r}: 'float64'}}."
        )

    def places(self, table: pa.Table, ties: HostArray | int = 0) -> HostArray:
        """Where each row sorts: by the halves of its key's hash, by its time, and by `ties`."""
        places = empty((4, len(table)), np.uint64)
        places[0], places[3] = self.hashes(table), ties
        places[1] = 0 if self.is_one_number else self.hashes(table, 1)
        places[2] = 0 if self.order_by is None else in_order(self.times(table))
        return places

    def count_missing(self, table: pa.Table) -> HostArray:
        """How many rows lack each of `names`, and then how many lack any."""
        masks = [np.zeros(len(table), bool)] * len(self.names)
        for at, name in enumerate(self.names):
            if table[name].null_count or pa.types.is_floating(self.kinds[at]):
                masks[at] = table[name].is_null(nan_is_null=True).to_numpy()
        return np.array([np.count_nonzero(mask) for mask in [*masks, np.any(masks, axis=0)]])

    def refuse_missing(self, counts: list[HostArray]) -> None:
        *each, total = sum(counts, np.zeros(len(self.names) + 1, int))
        lacking = [one for *one, count in zip(self.names, self.kinds, each, strict=True) if count]
        # NaN is no null to a filter, but fails every comparison.
        tests = [
            f"({name!r}, '>=', float('-inf'))"
            if pa.types.is_floating(kind)
            else f"({name!r}, 'is not', None)"
            for name, kind in lacking
        ]
        if total:
            raise ValueError(
                f"{total:,} {'row has' if total == 1 else 'rows have'} no value in "
                f"{' or '.join(repr(name) for name, _ in lacking)}. Drop such rows first, with "
                f".filter([{', '.join(tests)}])."
            )


def column_names(argument: str, names: Names) -> list[str]:
    listed = each_name(names) if hasattr(names, "__iter__") else []
    if not (listed and all(isinstance(name, str) for name in listed)):
        raise TypeError(f"{argument} must be a column's name or a list of names, got {names!r}.")
    return listed


def _single_type(fields: Mapping[str, Field], name: str) -> pa.DataType:
    stored = complete_field(fields, name)
    if len(stored.shape) > 1:
        raise TypeError(f"Keys and times are single values, but column {name!r} holds lists.")
    return ColumnSpec.of(ColumnSchema(name), stored).kind


def _numbers(array: pa.Array) -> HostArray:
    if not len(array):
        return np.empty(0, np.int64)
    if pa.types.is_temporal(array.type):
        array = array.view(pa.from_numpy_dtype(numpy_dtype(array.type)))
    values: HostArray = cast(array, array.type).to_numpy(zero_copy_only=False)
    return values.astype(np.float64) + 0.0 if values.dtype.kind == "f" else values  # No -0.0.


def _bits(array: pa.Array, salt: int) -> HostArray:
    if pa.types.is_decimal(array.type):  # As floats, long ones would be taken for each other.
        array = array.cast(pa.large_string())
    if is_text(array.type) and len(array):
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return hash_strings(np.frombuffer(data or b"", np.uint8), bounds, salt)
    return _widened(_numbers(array))


def _id_bits(floats: pa.Array) -> HostArray:
    values = _numbers(floats)
    bits, is_whole = _widened(values).copy(), np.floor(values) == values
    for dtype, low, high in (np.int64, -(2.0**63), 0), (np.uint64, 0, 2.0**64):
        chosen = is_whole & (values >= low) & (values < high)
        bits[chosen] = values[chosen].astype(dtype).view(np.uint64)
    return bits


def _widened(values: HostArray) -> HostArray:
    return values.view(np.uint64) if values.itemsize == 8 else values.astype(np.uint64)


def in_order(values: HostArray) -> HostArray:
    """Unsigned integers that compare as `values` do."""
    if values.dtype.kind == "f":
        bits = values.view(np.uint64)
        return np.where(values < 0, ~bits, bits | _SIGN)
    bits = _widened(values)
    return bits ^ _SIGN if values.dtype.kind == "i" else bits
