"""Decides which saved row each row of a table takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.leaves import leaf
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.ids import TableIds


class LoadCounts(NamedTuple):
    """What a load did to a table's ids, or to its rows if it has none."""

    kept: int
    added: int
    dropped: int


@dataclass(frozen=True, eq=False)
class Match:
    """The first `same` rows take the saved row of their own number, unless there are `targets`.

    `targets` has the new row of each saved row, which is negative if it is dropped. `taken` is then
    true for each new row that is among them.
    """

    counts: LoadCounts
    same: int = 0
    targets: HostArray | None = None
    taken: HostArray | None = None

    def new_among(self, rows: range) -> HostArray:
        """The positions in `rows` of those that take no saved row."""
        if self.taken is not None:
            return np.flatnonzero(~self.taken[rows.start : rows.stop : rows.step])
        return np.arange(len(range(rows.start, min(rows.stop, self.same), rows.step)), len(rows))


def by_row(size: int, saved_size: int) -> Match:
    same = min(size, saved_size)
    return Match(LoadCounts(same, size - same, saved_size - same), same)


def by_id(ids: TableIds, saved_ids: Iterable[pa.Array], count: int, unknown_row: bool) -> Match:
    """Stream `count` saved ids through the table's index. They were saved with an `unknown_row`."""
    size = len(ids) + ids.unknown_row
    targets = np.full(count + unknown_row, -1, np.int32 if size < 2**31 else np.int64)
    taken, start, moved = np.zeros(size, bool), 0, False
    for block in saved_ids:
        rows = ids.find(leaf(as_column(block)))
        targets[start : start + len(rows)] = rows
        taken[rows[rows >= 0]] = True
        moved = moved or not np.array_equal(rows, np.arange(start, start + len(rows)))
        start += len(rows)
    kept = int(np.count_nonzero(taken))
    counts = LoadCounts(kept, len(ids) - kept, count - kept)
    keeps_unknown = unknown_row and ids.unknown_row
    if not (moved or counts.added):
        return Match(counts, kept + keeps_unknown)
    if keeps_unknown:
        targets[-1], taken[-1] = len(ids), True
    return Match(counts, 0, targets, taken)
