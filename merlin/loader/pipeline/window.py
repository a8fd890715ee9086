"""A window: the rows of several groups, mixed in one set of buffers."""

import math
import threading

import numpy as np

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.leaves import valid_values
from merlin.loader.columns.parts import Parts, picks_of
from merlin.loader.kernels.memory import ALIGNMENT, HostArray, empty, row_bytes
from merlin.loader.kernels.scatter import scatter_rows


class Window:
    """Filled a piece at a time from several threads, then `seal`ed and cut into batches.

    Fixed-width columns are copied straight to their places while the group is still in the
    processor's cache. Where a list or a string belongs depends on all the other pieces, so those
    stay as they were decoded, and the window holds a pick for each row.
    """

    def __init__(self, like: Batch, start: int, rows: int) -> None:
        self._names = list(like)
        self._values = {
            name: _buffer(column._data, start, rows)
            for name, column in like.items()
            if isinstance(column, ScalarColumn) and column.dtype != object
        }
        self._valid: dict[str, HostArray] = {}
        self._ragged: dict[str, dict[int, Column]] = {
            name: {} for name in like if name not in self._values
        }
        self._picks = empty((rows if self._ragged else 0,), np.int64)
        self._parts: dict[str, Parts] = {}
        self._lock = threading.Lock()

    def fill(self, piece: int, group: Batch, rows: HostArray, places: HostArray) -> None:
        """Put the `rows` of `group` at `places`."""
        pairs = []
        for name, values in self._values.items():
            column = group[name]
            pairs.append((values, column._data))
            if column.valid is not None:
                pairs.append((self._valid_of(name), valid_values(column)))
        if self._ragged:
            pairs.append((self._picks, self._keep_ragged(piece, group, rows)))
        scatter_rows(pairs, rows, places)

    def seal(self) -> None:
        """Call once every piece is in."""
        with self._lock:
            for name in self._ragged.keys() - self._parts.keys():
                pieces = self._ragged[name]
                self._parts[name] = Parts([pieces[piece] for piece in range(len(pieces))])

    def cut(self, start: int, stop: int) -> Batch:
        columns: dict[str, Column] = {}
        for name in self._names:
            if name in self._values:
                valid = self._valid[name][start:stop] if name in self._valid else None
                columns[name] = ScalarColumn._of(self._values[name][start:stop], valid)
            else:
                columns[name] = self._parts[name].take(self._picks[start:stop])
        return Batch._of(columns, stop - start)

    def _valid_of(self, name: str) -> HostArray:
        with self._lock:
            if name not in self._valid:
                self._valid[name] = np.ones(self._values[name].shape, bool)
            return self._valid[name]

    def _keep_ragged(self, piece: int, group: Batch, rows: HostArray) -> HostArray:
        """Keep the group's lists and strings, and return the pick for each of its rows."""
        picks = picks_of(piece, group.num_rows)
        # Small pieces of many groups, as a resize leaves, must not keep all those groups alive.
        compact = 2 * len(rows) < group.num_rows
        if compact:
            picks[rows] = picks_of(piece, len(rows))
        for name, pieces in self._ragged.items():
            column = group[name]
            pieces[piece] = Parts([column]).take(rows.astype(np.int64)) if compact else column
        return picks


def _buffer(like: HostArray, start: int, rows: int) -> HostArray:
    """Aligned as if it began at the rank's first row, so that frameworks can share its batches."""
    skipped = start % (ALIGNMENT // math.gcd(ALIGNMENT, row_bytes(like)))
    return empty((skipped + rows, *like.shape[1:]), like.dtype)[skipped:]
