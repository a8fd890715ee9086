"""The twin of `EmbeddingOperator`'s lookup, for a table that is a device array."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.arrays.device import Device
from merlin.loader.columns import Column, ScalarColumn, on_device
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.kernels.lookup import ABSENT, UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.index import IdIndex
from merlin.loader.tables.keys import first_ids, uneven_weights
from merlin.loader.tables.on_device import DeviceArrayTable, find_rows, ids_as_rows


@dataclass(frozen=True)
class DeviceLookup:
    """`host_rows` finds the rows of ids on the host, and raises or warns where they are wrong."""

    table: DeviceArrayTable
    index: IdIndex | None
    unknown: HostArray
    host_rows: Callable[[ScalarColumn], HostArray]

    def rows(self, key: Column, length: int | None, may_warn: bool, must_know: bool) -> Column:
        """A column shaped like the ids, with the row of each."""
        device = self.table.device
        key = on_device.to_device(key, device)
        if key.dtype == object:
            key = key if length is None else first_ids(key, length)
            ids = leaf(key)
            rows = nest(ScalarColumn._of(self.host_rows(ids), ids._valid), all_offsets(key))
            return on_device.to_device(rows, device)
        if length is not None:
            key = on_device.pad_column(device, on_device.as_lists(device, key, 1), length)
        ids = leaf(key)
        if self.index is None:
            found = ids_as_rows(device, ids, self.table.shape[0])
        else:
            found = None if may_warn else find_rows(device, self.index, ids)
            if found is not None and must_know and bool(device.xp.any(found == UNKNOWN)):
                found = None
        if found is None:
            found = device.put(self.host_rows(ids.cpu()))
        return nest(ScalarColumn._of(found, ids._valid), all_offsets(key))

    def gather(self, rows: Column) -> Column:
        inner = leaf(rows)
        vectors = self.table.gather(inner._data, self.unknown)
        return nest(ScalarColumn._of(vectors, inner._valid), all_offsets(rows))

    def pool(self, rows: Column, weights: tuple[str, Column] | None, combiner: str) -> Column:
        """Bags lie along the last axis of the ids, be it ragged or dense. A scalar is one bag."""
        device, places, levels = self.table.device, leaf(rows)._data, all_offsets(rows)
        xp, flat = device.xp, (places.size,)
        if places.ndim == 1 and levels:
            offsets = levels.pop()
            axes = [offsets.shape[0] - 1]
        else:
            *axes, size = places.shape if places.ndim > 1 else (*flat, 1)
            offsets = device.arange(math.prod(axes) + 1) * size
        factors = None if weights is None else xp.reshape(_weights(device, rows, *weights), flat)
        sums = self.table.pool(xp.reshape(places, flat), offsets, factors, combiner, self.unknown)
        return nest(ScalarColumn._of(xp.reshape(sums, (*axes, self.table.shape[1]))), levels)


def _weights(device: Device, rows: Column, name: str, column: Column) -> Array:
    """The weight of each id: 0 where either is not valid."""
    column = on_device.to_device(column, device)
    if not on_device.same_lists(device, rows, column):
        raise uneven_weights(name)
    values = leaf(column)
    counted = (leaf(rows)._data != ABSENT) & on_device.valid_values(device, values)
    weights = device.cast(values._data, np.float64)
    return device.xp.where(counted, weights, device.scalar(0, np.float64))
