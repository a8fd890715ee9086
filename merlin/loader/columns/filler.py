"""Puts the rows and items that `pad_last` adds behind each of several batches, in one copy."""

from typing import NamedTuple

import numpy as np

from merlin.loader import arrays
from merlin.loader.columns.backends import backend_of
from merlin.loader.columns.backends.host import picks_of
from merlin.loader.columns.column import Column, ListColumn
from merlin.loader.columns.encoded import Spans, parts_of
from merlin.loader.columns.leaves import nest
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pad import pad_offsets


class Filling(NamedTuple):
    """Batches of `size` rows, of which the first `real[i]` are data and the others filler."""

    real: HostArray
    size: int

    def is_real(self) -> HostArray:
        counts = _in_turn(self.real, self.size - self.real)
        return np.tile([True, False], len(self.real)).repeat(counts)

    def with_rows(self, column: Column, filler: Column) -> Column:
        """The batches, from their real rows and one row of `filler`. Its lists must be empty."""
        firsts, missing = self.real.cumsum() - self.real, self.size - self.real
        if isinstance(column, ListColumn):
            return self._lists(column._items(), column, firsts, np.zeros_like(missing))
        filler = filler.take(np.zeros(missing.max(), np.int64))
        return _interleaved(column, firsts, self.real, filler, missing)

    def items(self, lists: Column) -> HostArray:
        """How many each batch has in its real rows."""
        return _at(lists, self._firsts + self.real) - _at(lists, self._firsts)

    def with_items(self, lists: Column, filler: Column, missing: HostArray) -> Column:
        """The filler rows of batch `i` share the first `missing[i]` items of `filler`."""
        assert isinstance(lists, ListColumn)
        starts = _at(lists, self._firsts)
        items = _interleaved(lists._items(), starts, self.items(lists), filler, missing)
        return self._lists(items, lists, self._firsts, missing)

    @property
    def _firsts(self) -> HostArray:
        return np.arange(len(self.real)) * self.size

    def _lists(self, items: Column, like: Column, firsts: HostArray, added: HostArray) -> Column:
        offsets = pad_offsets(arrays.to_numpy(like.offsets), firsts, self.real, self.size, added)
        return nest(items, [arrays.like(like.offsets, offsets)])


def _interleaved(
    column: Column, starts: HostArray, counts: HostArray, filler: Column, missing: HostArray
) -> Column:
    """In turn, `counts[i]` rows of `column` from `starts[i]` on, and `missing[i]` of `filler`."""
    backend, steps, zeros = backend_of(column), len(starts), np.zeros_like(starts)
    if backend.on_host:
        own = Spans(column, np.stack([starts, starts + counts], 1))
        parts = parts_of([own, Spans(filler, np.stack([zeros, missing], 1))])
        lists = parts.take(_in_turn(picks_of(0, steps), picks_of(1, steps)))
        assert isinstance(lists, ListColumn)
        return lists._items()
    offsets = np.append(0, _in_turn(counts, missing).cumsum())
    rows = expand_spans(_in_turn(starts, zeros + len(column)), offsets)
    with backend.active():
        return backend.take(backend.concatenate([column, filler]), backend.device.put(rows))


def _in_turn(one: HostArray, other: HostArray) -> HostArray:
    return np.stack([one, other], 1).ravel()


def _at(lists: Column, rows: HostArray) -> HostArray:
    return arrays.to_numpy(arrays.take(lists.offsets, rows)).astype(np.int64, copy=False)
