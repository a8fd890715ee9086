"""Reads a group that is too large to hold, a range at a time."""

from collections.abc import Iterator

from merlin.loader.columns import Batch
from merlin.loader.columns.parts import concatenate, slice_batch


class GroupStream:
    """Ranges must be asked for in order, one at a time."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._batch = Batch({})
        self._first = 0  # The row of the group at which `_batch` starts.

    def rows(self, start: int, stop: int) -> Batch:
        parts = []
        while start < stop:
            end = self._first + self._batch.num_rows
            if start >= end:
                self._first, self._batch = end, next(self._batches)
                continue
            end = min(end, stop)
            parts.append(slice_batch(self._batch, start - self._first, end - self._first))
            start = end
        return concatenate(parts)
