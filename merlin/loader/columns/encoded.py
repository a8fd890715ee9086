"""Columns that repeat themselves, held as a pool of values and the places of each row's in it.

They pass only from a reader to a window or a fit. On the way, an operator can run on the pool.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from merlin.loader.columns.backends.host import Parts
from merlin.loader.columns.batch import Batch
from merlin.loader.columns.column import Column, ListColumn, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, innermost, nest
from merlin.loader.kernels.gather import PART_SHIFT
from merlin.loader.kernels.memory import HostArray


class Picked(NamedTuple):
    """From a dictionary. `picks` has the column's lists, and a uint32 row of `pool` for a value."""

    pool: Column
    picks: Column

    def expanded(self) -> Column:
        picks = np.asarray(innermost(self.picks), np.int64)
        return nest(Parts([self.pool]).take(picks), all_offsets(self.picks))

    def tallied(self) -> "Tally":
        counts = np.bincount(np.ravel(innermost(self.picks)), minlength=len(self.pool))
        kept = np.flatnonzero(counts if self.pool.valid is None else counts * self.pool.valid)
        # A copy, since a view would keep the pools of all the other columns alive.
        tally = Tally.unchecked(innermost(Parts([self.pool]).take(kept)))
        tally.counts = counts[kept]
        return tally


class Tally(ScalarColumn):
    """The values that a column has, less nulls. Each stands for as many as `counts` says."""

    __slots__ = ("counts",)
    counts: HostArray


class Spans(NamedTuple):
    """Lists that may overlap: row `i` is the rows `bounds[i, 0]:bounds[i, 1]` of `pool`."""

    pool: Column
    bounds: HostArray

    @classmethod
    def of(cls, lists: Column, bounds: HostArray | None = None) -> "Spans":
        """Stretches of all the items that `lists` has: by default, its own lists."""
        assert isinstance(lists, ListColumn)
        if bounds is None:
            bounds = np.stack([lists.offsets[:-1], lists.offsets[1:]], axis=1)
        return cls(lists._items(), bounds)

    def expanded(self) -> Column:
        return _SpanParts([self]).take(np.arange(len(self.bounds)))

    def compacted(self, rows: HostArray) -> "Column | Spans":
        """These rows, as ordinary lists if those are smaller than the pool."""
        bounds = self.bounds[rows]
        if (bounds[:, 1] - bounds[:, 0]).sum() < len(self.pool):
            return _SpanParts([self]).take(rows)
        return Spans(self.pool, bounds)


Encoded = Picked | Spans


class Unmixed(NamedTuple):
    """So many `rows`, on their way to a window, without the columns that are already there."""

    columns: Mapping[str, Column | Encoded]
    valid: Mapping[str, HostArray]  # Of those that are there, if they have nulls.
    rows: int

    @classmethod
    def of(cls, batch: Batch) -> "Unmixed":
        return cls(batch.by_name, {}, batch.num_rows)

    def take(self, rows: HostArray) -> "Unmixed":
        rows = rows.astype(np.int64)
        columns = {name: compacted(column, rows) for name, column in self.columns.items()}
        return Unmixed(columns, {name: one[rows] for name, one in self.valid.items()}, len(rows))

    def expanded(self) -> Batch:
        columns = {
            name: one if isinstance(one, Column) else one.expanded()
            for name, one in self.columns.items()
        }
        return Batch.unchecked(columns, self.rows)


def compacted(column: Column | Encoded, rows: HostArray) -> Column | Encoded:
    """These int64 rows, which keep no more of the others alive than a pool."""
    if isinstance(column, Picked):
        return Picked(column.pool, Parts([column.picks]).take(rows))
    return column.compacted(rows) if isinstance(column, Spans) else Parts([column]).take(rows)


def parts_of(columns: Sequence[Column | Spans]) -> Parts:
    plain = [column for column in columns if not isinstance(column, Spans)]
    return Parts(plain) if len(plain) == len(columns) else _SpanParts(columns)


class _SpanParts(Parts):
    """The kernels read a list's two bounds side by side, so they need only every other pick."""

    _step = 16

    def __init__(self, columns: Sequence[Column | Spans]) -> None:
        spans = (one if isinstance(one, Spans) else Spans.of(one) for one in columns)
        super().__init__([nest(one.pool, [one.bounds.ravel()]) for one in spans])

    def take(self, picks: HostArray) -> Column:
        return super().take(_doubled(picks))


def _doubled(picks: HostArray) -> HostArray:
    positions: HostArray = picks & ((1 << PART_SHIFT) - 1)
    return picks + positions
