"""Takes rows from several host columns of one type, without first joining them."""

import math
from collections.abc import Sequence

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.columns import on_device
from merlin.loader.columns.batch import Batch
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.kernels import gather
from merlin.loader.kernels.memory import HostArray, address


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

    def __init__(self, columns: Sequence[Column]) -> None:
        self._levels = [_Arrays(level) for level in zip(*map(all_offsets, columns), strict=True)]
        leaves = [leaf(column) for column in columns]
        self._valid = None
        if any(part.valid is not None for part in leaves):
            self._valid = _Arrays([_full_valid(part) for part in leaves])
        data = [part._data for part in leaves]
        self._strings = data[0] if isinstance(data[0], Strings) else None
        if self._strings is None:
            self._values = _Arrays(data)
        else:
            self._values = _Arrays([strings.data for strings in data])
            self._bounds = _Arrays([strings.offsets for strings in data])

    def take(self, picks: HostArray) -> Column:
        levels = []
        for level in self._levels:
            starts, offsets = gather.find_spans(level.bases, picks)
            levels.append(offsets)
            if level is self._levels[-1] and self._strings is None:  # Copy each list whole.
                valid = self._valid and self._valid.spans(starts, offsets)
                return nest(ScalarColumn._of(self._values.spans(starts, offsets), valid), levels)
            picks = gather.expand_spans(starts, offsets)
        data = self._values.items(picks) if self._strings is None else self._take_strings(picks)
        return nest(ScalarColumn._of(data, self._valid and self._valid.items(picks)), levels)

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


def concatenate(batches: Sequence[Batch]) -> Batch:
    """The rows of batches that have the same columns, one after another."""
    if len(batches) == 1:
        return batches[0]
    picks = np.concatenate([picks_of(part, batch.num_rows) for part, batch in enumerate(batches)])
    columns = {name: _join([batch[name] for batch in batches], picks) for name in batches[0]}
    return Batch._of(columns, len(picks))


def slice_batch(batch: Batch, start: int, stop: int) -> Batch:
    """A view of consecutive rows, which must exist."""
    return Batch._of({name: part._slice(start, stop) for name, part in batch.items()}, stop - start)


def _join(columns: list[Column], picks: HostArray) -> Column:
    device = on_device.device_of(columns[0])
    return on_device.concatenate(device, columns) if device else Parts(columns).take(picks)


def _full_valid(column: ScalarColumn) -> HostArray:
    valid = valid_values(column)
    return np.ones(column._data.shape, bool) if valid is None else valid
