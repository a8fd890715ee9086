"""The backend for device arrays.

The array API standard has no scatter, so everything is a gather. Only sizes come back to the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.arrays.device import device_of, dtype_of
from merlin.loader.columns.backends.base import Backend
from merlin.loader.columns.checks import as_offsets
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest, spread

_CHUNK = 16
"""Lists are added up this many values at a time, so that a long one does not pad the others."""


class DeviceBackend(Backend):
    on_host = False

    def move(self, column: Column) -> Column:
        if column.dtype == object:
            return column.cpu()
        moved = map_arrays(column, self._put)
        with self.active() as xp:
            levels = [xp.astype(offsets, xp.int64, copy=False) for offsets in all_offsets(moved)]
        return nest(leaf(moved), levels)

    def adopt(self, column: Column) -> Column:
        column = self.move(column)
        levels = all_offsets(column)
        counts = [offsets.size - 1 for offsets in levels[1:]] + [len(leaf(column))]
        with self.active() as xp:
            for offsets, count in zip(levels, counts, strict=False):
                ends = offsets.ndim == 1 and offsets.size and (int(offsets[0]), int(offsets[-1]))
                if ends != (0, count) or bool(xp.any(_lengths(offsets) < 0)):
                    as_offsets(arrays.to_numpy(offsets), count)  # Raises.
        return column

    def take(self, column: Column, rows: Array) -> Column:
        levels = []
        with self.active() as xp:
            for bounds in all_offsets(column):
                starts = xp.take(bounds, rows)
                offsets = self.offsets_of(xp.take(bounds, rows + 1) - starts)
                rows = self._expand(starts, offsets)
                levels.append(offsets)
            return nest(map_arrays(leaf(column), lambda each: xp.take(each, rows, axis=0)), levels)

    def concatenate(self, columns: Sequence[Column]) -> Column:
        columns = [self.move(column) for column in columns]
        leaves, valid, concat = [leaf(column) for column in columns], None, self.device.concat
        with self.active():
            if any(part.valid is not None for part in leaves):
                valid = concat([self.valid_values(part) for part in leaves])
            levels = [
                self.offsets_of(concat([_lengths(offsets) for offsets in level]))
                for level in zip(*map(all_offsets, columns), strict=True)
            ]
            values = concat([part.stored for part in leaves])
        return nest(ScalarColumn.unchecked(values, valid), levels)

    def pad(
        self, column: Column, size: int, fill: Any = 0, *, left: bool = False, last: bool = False
    ) -> ScalarColumn:
        device, dense = self.device, leaf(column)
        with self.active() as xp:
            for offsets in reversed(all_offsets(column)):
                counts = xp.minimum(_lengths(offsets), device.scalar(size, np.int64))[:, None]
                starts = offsets[1:][:, None] - counts if last else offsets[:-1][:, None]
                positions = device.arange(size)[None, :] - (size - counts if left else 0)
                rows, inside = starts + positions, (positions >= 0) & (positions < counts)
                valid = inside if dense.valid is None else take_or(dense.valid, rows, inside, 0)
                dense = ScalarColumn.unchecked(take_or(dense.numbers, rows, inside, fill), valid)
        return dense

    def fill(self, array: Array, mask: Array, value: float) -> Array:
        with self.active() as xp:
            filler = self.device.scalar(value, dtype_of(array))
            return xp.where(spread(mask, array.shape), filler, array)

    def sum_lists(self, values: Array, offsets: Array) -> Array:
        # Differences of a running sum would be shorter, but would let one list's NaN spoil others.
        with self.active() as xp:
            lengths = _lengths(offsets)
            longest = int(xp.max(lengths)) if lengths.size else 0
            if longest <= _CHUNK:
                lists = nest(ScalarColumn.unchecked(values), [offsets])
                return xp.sum(self.pad(lists, max(1, longest)).stored, axis=1)
            chunks = self.offsets_of((lengths + (_CHUNK - 1)) // _CHUNK)
            bounds = self.device.concat([self._expand(offsets[:-1], chunks, _CHUNK), offsets[-1:]])
            return self.sum_lists(self.sum_lists(values, bounds), chunks)

    def offsets_of(self, lengths: Array) -> Array:
        with self.active() as xp:
            zero = self.device.zeros((1,), np.int64)
            return xp.cumulative_sum(self.device.concat([zero, lengths]))

    def _put(self, array: Array) -> Array:
        return array if device_of(array) == self.device else self.device.put(arrays.to_numpy(array))

    def _expand(self, starts: Array, offsets: Array, step: int = 1) -> Array:
        """For each list of `offsets`, as many numbers as it is long, counting from its start."""
        places = self.device.arange(int(offsets[-1]))
        owners = self.xp.searchsorted(offsets, places, side="right") - 1
        return self.xp.take(starts - offsets[:-1] * step, owners) + places * step


def take_or(array: Array, rows: Array, found: Array, other: Any) -> Array:
    """`array[rows]` where `found`, and elsewhere the number `other`, whatever the row."""
    device, dtype, shape = device_of(array), dtype_of(array), (*rows.shape, *array.shape[1:])
    with device.active() as xp:
        if array.shape[0]:
            picks = xp.reshape(rows * device.cast(found, np.int64), (rows.size,))
            taken = xp.reshape(xp.take(array, picks, axis=0), shape)
        else:
            taken = device.zeros(shape, dtype)
        return xp.where(spread(found, shape), taken, device.scalar(other, dtype))


def _lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]
