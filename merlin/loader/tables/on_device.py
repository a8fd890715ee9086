"""Lookups in a table that is a device array, without leaving its device.

Functions that are given a `device` expect it to be active.
"""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from merlin.loader.arrays import Array, standard
from merlin.loader.arrays.device import Device
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.leaves import nest
from merlin.loader.columns.on_device import (
    lengths_of,
    offsets_of,
    owners_of,
    pad_column,
    take_or,
    valid_values,
)
from merlin.loader.kernels.lookup import ABSENT, UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.index import IdIndex
from merlin.loader.tables.table import describe, pooled_dtype

_CHUNK = 16
"""Lists are added up this many values at a time, so that a long one does not pad the others."""

_sorted_ids: WeakKeyDictionary[IdIndex, dict[Device, tuple[Array, Array]]] = WeakKeyDictionary()


@dataclass(eq=False)
class DeviceArrayTable:
    """Rows are as for `Table`, but they are on the device too."""

    array: Array
    shape: tuple[int, int] = field(init=False)
    dtype: np.dtype[Any] = field(init=False)
    live = False

    def __post_init__(self) -> None:
        self.shape, self.dtype = describe(self.array.shape, standard.dtype_of(self.array).name)

    @property
    def device(self) -> Device:
        return standard.device_of(self.array)

    def gather(self, rows: Array, unknown: HostArray) -> Array:
        device = self.device
        vectors = take_or(device, self.array, rows, rows >= 0, device.scalar(0, self.dtype))
        if not unknown.any():
            return vectors
        return device.xp.where((rows == UNKNOWN)[..., None], device.put(unknown), vectors)

    def pool(
        self, rows: Array, offsets: Array, weights: Array | None, combiner: str, unknown: HostArray
    ) -> Array:
        """`(bags, dim)`, from 1-D `rows` and `weights` that are 0 where a row is absent."""
        device, dtype = self.device, pooled_dtype(self.dtype)
        xp = device.xp
        terms = device.cast(self.gather(rows, unknown), dtype)
        if weights is not None:
            terms *= device.cast(weights, dtype)[:, None]
        sums = _sum_lists(device, terms, offsets)
        if combiner == "sum":
            return sums
        counted = device.cast(rows != ABSENT if weights is None else weights, np.float64)
        totals = _sum_lists(device, counted * counted if combiner == "sqrtn" else counted, offsets)
        totals = xp.where(totals == 0.0, device.scalar(math.inf, np.float64), totals)
        return (
            sums / device.cast(xp.sqrt(totals) if combiner == "sqrtn" else totals, dtype)[:, None]
        )


def find_rows(device: Device, index: IdIndex, ids: ScalarColumn) -> Array:
    """The twin of `IdIndex.find`, for integers: a search of the sorted ids."""
    xp, keys = device.xp, device.cast(ids._data, np.int64)
    flat, unknown = xp.reshape(keys, (keys.size,)), device.scalar(UNKNOWN, np.int64)
    if len(index):
        known, order = _sorted(device, index)
        places = xp.minimum(xp.searchsorted(known, flat), device.scalar(len(index) - 1, np.int64))
        found = xp.take(known, places) == flat
        if (ids.dtype == np.uint64) != (index._ids.dtype == np.uint64):
            found &= flat >= 0  # The same bits are negative on one side and huge on the other.
        rows = xp.where(found, xp.take(order, places), unknown)
    else:
        rows = device.zeros(flat.shape, np.int64) + unknown
    absent = device.scalar(ABSENT, np.int64)
    return xp.where(valid_values(device, ids), xp.reshape(rows, keys.shape), absent)


def ids_as_rows(device: Device, ids: ScalarColumn, size: int) -> Array | None:
    """The twin of `index.ids_as_rows`; None if an id is past the end of the table."""
    xp, rows, valid = device.xp, device.cast(ids._data, np.int64), valid_values(device, ids)
    past = (rows >= size) | (rows < 0) if ids.dtype == np.uint64 else rows >= size
    if bool(xp.any(past & valid)):
        return None
    return xp.where(valid & (rows >= 0), rows, device.scalar(ABSENT, np.int64))


def _sorted(device: Device, index: IdIndex) -> tuple[Array, Array]:
    """The index's ids in order, and the row of each. They are copied to a device once."""
    copies = _sorted_ids.setdefault(index, {})
    if device not in copies:
        keys = np.asarray(index._ids).astype(np.int64)
        order = np.argsort(keys)
        copies[device] = device.put(keys[order]), device.put(order)
    return copies[device]


def _sum_lists(device: Device, values: Array, offsets: Array) -> Array:
    """Differences of a running sum would be shorter, but would let one list's NaN spoil others."""
    xp, lengths = device.xp, lengths_of(offsets)
    longest = int(xp.max(lengths)) if lengths.size else 0
    bounds = offsets
    if longest > _CHUNK:
        chunks = offsets_of(device, (lengths + (_CHUNK - 1)) // _CHUNK)
        owners = owners_of(device, chunks)
        within = device.arange(owners.shape[0]) - xp.take(chunks, owners)
        bounds = device.concat([xp.take(offsets, owners) + within * _CHUNK, offsets[-1:]])
    lists = nest(ScalarColumn._of(values), [bounds])
    sums = xp.sum(pad_column(device, lists, max(1, min(longest, _CHUNK)))._data, axis=1)
    return _sum_lists(device, sums, chunks) if longest > _CHUNK else sums
