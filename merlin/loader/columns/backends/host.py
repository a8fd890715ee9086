"""The backend for NumPy arrays and strings, whose loops are compiled kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from merlin.loader.arrays import Array, Strings
from merlin.loader.arrays.device import CPU, is_device_array
from merlin.loader.columns.backends.base import Backend
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, innermost, leaf, nest
from merlin.loader.kernels import gather
from merlin.loader.kernels.memory import HostArray, address, empty
from merlin.loader.kernels.pad import Lists, Pad, pad_lists, pad_picked


class HostBackend(Backend):
    on_host = True

    def move(self, column: Column) -> Column:
        return column.cpu() if is_device_array(innermost(column)) else column

    def adopt(self, column: Column) -> Column:
        return column.cpu()

    def take(self, column: Column, rows: Array) -> Column:
        return Parts([column]).take(rows)

    def concatenate(self, columns: Sequence[Column]) -> Column:
        stored: list[Any] = [column.stored for column in columns]
        plain = all(column.offsets is None and column.valid is None for column in columns)
        if plain and isinstance(first := stored[0], np.ndarray):  # Whole blocks need no picks.
            out = empty((sum(map(len, stored)), *first.shape[1:]), first.dtype)
            return ScalarColumn.unchecked(np.concatenate(stored, out=out, casting="no"))
        picks = [picks_of(part, len(column)) for part, column in enumerate(columns)]
        return Parts(columns).take(np.concatenate(picks))

    def pad(
        self, column: Column, size: int, fill: Any = 0, *, left: bool = False, last: bool = False
    ) -> ScalarColumn:
        dense = leaf(column)
        for offsets in reversed(all_offsets(column)):
            dense = _pad_level(dense, offsets, size, fill, left, last)
        return dense

    def fill(self, array: Array, mask: Array, value: float) -> Array:
        array[mask] = value
        return array

    def sum_lists(self, values: Array, offsets: Array) -> Array:
        # `reduceat` wants every offset to be a place, and gives an empty list the value there.
        spare = np.zeros((1, *values.shape[1:]), values.dtype)
        sums = np.add.reduceat(np.concatenate([values, spare]), offsets)[:-1]
        sums[offsets[1:] == offsets[:-1]] = 0
        return sums


HOST = HostBackend(CPU)


class _Arrays:
    """Arrays of one type, with the addresses that the kernels reach them by."""

    def __init__(self, arrays: Sequence[HostArray]) -> None:
        self._arrays = [np.ascontiguousarray(array) for array in arrays]
        self.like = self._arrays[0]
        if len({(array.dtype, array.shape[1:]) for array in self._arrays}) > 1:
            raise TypeError("The parts of a column differ in type or shape.")
        self.bases = np.array([address(array) for array in self._arrays], np.int64)

    def items(self, picks: HostArray) -> HostArray:
        return gather.gather_items(self.bases, self.like, picks)

    def spans(self, starts: HostArray, offsets: HostArray) -> HostArray:
        return gather.gather_spans(self.bases, self.like, starts, offsets)


class Parts:
    """One column in several parts. `take` trusts its picks; see `kernels.gather`."""

    _step = 8  # From one list's offset to the next's, in bytes.

    def __init__(self, columns: Sequence[Column]) -> None:
        self._levels = [_Arrays(level) for level in zip(*map(all_offsets, columns), strict=True)]
        leaves = [leaf(column) for column in columns]
        self._valid = None
        if any(part.valid is not None for part in leaves):
            self._valid = _Arrays([HOST.valid_values(part) for part in leaves])
        data = [part.stored for part in leaves if isinstance(part.stored, Strings)]
        self._strings = data[0] if len(data) == len(leaves) else None
        if self._strings is None:
            self._values = _Arrays([part.numbers for part in leaves])
        else:
            self._values = _Arrays([strings.data for strings in data])
            self._bounds = _Arrays([strings.offsets for strings in data])

    def take(self, picks: HostArray) -> Column:
        levels = []
        for level in self._levels:
            starts, offsets = gather.find_spans(level.bases, picks)
            levels.append(offsets)
            if level is self._levels[-1] and self._strings is None:  # Copy each list whole.
                valid = self._valid.spans(starts, offsets) if self._valid else None
                items = ScalarColumn.unchecked(self._values.spans(starts, offsets), valid)
                return nest(items, levels)
            picks = gather.expand_spans(starts, offsets)
        data = self._values.items(picks) if self._strings is None else self._take_strings(picks)
        valid = self._valid.items(picks) if self._valid else None
        return nest(ScalarColumn.unchecked(data, valid), levels)

    def take_padded(self, picks: HostArray, pad: Pad) -> Column:
        """For lists of numbers. Where they have nulls it is only `take`."""
        if self._valid:
            return self.take(picks)
        lists = Lists(self._levels[0].bases, self._step, self._values.bases, self._values.like)
        return ScalarColumn.unchecked(*pad_picked(lists, picks, pad))

    def _take_strings(self, picks: HostArray) -> Strings:
        assert self._strings is not None
        shape = (len(picks), *self._strings.shape[1:])
        if len(shape) > 1:
            per_row = math.prod(shape[1:])
            firsts = picks + (picks % (1 << gather.PART_SHIFT)) * (per_row - 1)
            picks = (firsts[:, None] + np.arange(per_row)).ravel()
        starts, offsets = gather.find_spans(self._bounds.bases, picks)
        return Strings(self._values.spans(starts, offsets), offsets, shape, self._strings.binary)


def picks_of(part: int, rows: int) -> HostArray:
    """A pick for each row of one part."""
    return np.arange(part << gather.PART_SHIFT, (part << gather.PART_SHIFT) + rows)


def _pad_level(
    items: ScalarColumn, offsets: HostArray, size: int, fill: Any, left: bool, last: bool
) -> ScalarColumn:
    data: Any = items.stored
    if isinstance(data, Strings):
        # Pad the strings' picks instead, with the pick of a second part that holds the filling.
        items_picks, fill_pick = picks_of(0, len(data)), picks_of(1, 1)
        picks, valid = pad_lists(items_picks, offsets, size, fill_pick, left=left, last=last)
        text = fill.decode() if isinstance(fill, bytes) and not data.binary else fill or ""
        filler = ScalarColumn(np.full((1, *data.shape[1:]), text, object))
        taken = Parts([ScalarColumn.unchecked(data), filler]).take(picks.ravel())
        data = innermost(taken).reshape((*picks.shape, *data.shape[1:]))
    else:
        data, valid = pad_lists(data, offsets, size, fill, left=left, last=last)
    if items.valid is not None:
        valid, _ = pad_lists(items.valid, offsets, size, False, left=left, last=last)
    return ScalarColumn.unchecked(data, valid)
