"""A window: the rows of several groups, mixed in one set of buffers."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import Backend, backend_of
from merlin.loader.columns.backends.host import Parts, picks_of
from merlin.loader.columns.encoded import Encoded, Picked, Spans, Unmixed, compacted, parts_of
from merlin.loader.columns.leaves import spread
from merlin.loader.kernels.memory import ALIGNMENT, HostArray, address, empty, row_bytes
from merlin.loader.kernels.pad import Pad
from merlin.loader.kernels.parquet.group import Destination
from merlin.loader.kernels.scatter import Copy, scatter_rows


class Window(Protocol):
    """Filled a piece at a time from several threads, then sealed and cut into batches."""

    def destination(self, rows: HostArray, places: HostArray) -> Destination | None:
        """For a reader to put the `rows` of a group's columns at `places` itself, if it may."""

    def fill(self, piece: int, group: Unmixed, rows: HostArray, places: HostArray) -> None:
        """Put the `rows` of `group` at `places`."""

    def seal(self) -> None:
        """Call once every piece is in."""

    def cut(self, start: int, stop: int, pads: Mapping[str, Pad]) -> Batch:
        """The mixed rows `start:stop`. It may pad the lists in `pads`, if that costs less."""


def new_window(like: Batch, read: Sequence[str], start: int, rows: int) -> Window:
    """A window for `rows` of a rank's rows from `start` on, where the columns of `like` are.

    `read` are the names of the reader's columns.
    """
    backend = backend_of(*like.values())
    if backend.on_host:
        return _HostWindow(like, read, start, rows)
    return _DeviceWindow(backend, like, start, rows)


class _HostWindow:
    """Scatters each piece into buffers that batches are slices of.

    Fixed-width columns are copied straight to their places while the group is still in the
    processor's cache. Where a list or a string belongs depends on all the other pieces, so those
    stay as they were decoded, and the window holds a pick for each row. Histories stay `Spans`, so
    that each event is held once.
    """

    def __init__(self, like: Batch, read: Sequence[str], start: int, rows: int) -> None:
        self._names = list(like)
        self._values = {
            name: _buffer(column.numbers, start, rows)
            for name, column in like.items()
            if isinstance(column, ScalarColumn) and column.dtype != object
        }
        addresses = [address(self._values[name]) if name in self._values else 0 for name in read]
        self._addresses, self._rows = np.array(addresses, np.int64), rows
        self._valid: dict[str, HostArray] = {}
        self._ragged: dict[str, dict[int, Column | Spans]] = {
            name: {} for name in like if name not in self._values
        }
        self._picks = empty((rows if self._ragged else 0,), np.int64)
        self._parts: dict[str, Parts] = {}
        self._lock = threading.Lock()

    def destination(self, rows: HostArray, places: HostArray) -> Destination:
        return Destination(self._addresses, self._rows, rows, places)

    def fill(self, piece: int, group: Unmixed, rows: HostArray, places: HostArray) -> None:
        copies = [Copy(self._valid_of(name), exists) for name, exists in group.valid.items()]
        for name, column in group.columns.items():
            if name in self._values:
                copies += self._copies(name, column)
        if self._ragged:
            copies.append(Copy(self._picks, self._keep_ragged(piece, group, rows)))
        if copies:
            scatter_rows(copies, rows, places)

    def seal(self) -> None:
        with self._lock:
            for name in self._ragged.keys() - self._parts.keys():
                pieces = self._ragged[name]
                self._parts[name] = parts_of([pieces[piece] for piece in range(len(pieces))])

    def cut(self, start: int, stop: int, pads: Mapping[str, Pad]) -> Batch:
        columns: dict[str, Column] = {}
        for name in self._names:
            if name in self._values:
                valid = self._valid[name][start:stop] if name in self._valid else None
                columns[name] = ScalarColumn.unchecked(self._values[name][start:stop], valid)
            elif name in pads:
                columns[name] = self._parts[name].take_padded(self._picks[start:stop], pads[name])
            else:
                columns[name] = self._parts[name].take(self._picks[start:stop])
        return Batch.unchecked(columns, stop - start)

    def _copies(self, name: str, column: Column | Encoded) -> Iterator[Copy]:
        picks = None
        if isinstance(column, Picked) and len(column.picks.shape) == 1:
            picks = np.ascontiguousarray(column.picks.stored)
            column = column.pool
        elif isinstance(column, Picked):
            column = column.expanded()
        assert isinstance(column, ScalarColumn)
        yield Copy(self._values[name], column.numbers, picks)
        if column.valid is not None:
            yield Copy(self._valid_of(name), spread(column.valid, column.numbers.shape), picks)

    def _valid_of(self, name: str) -> HostArray:
        with self._lock:
            if name not in self._valid:
                self._valid[name] = np.ones(self._values[name].shape, bool)
            return self._valid[name]

    def _keep_ragged(self, piece: int, group: Unmixed, rows: HostArray) -> HostArray:
        """Keep the group's lists and strings, and return the pick for each of its rows."""
        picks = picks_of(piece, group.rows)
        # Small pieces of many groups, as a resize leaves, must not keep all those groups alive.
        compact = 2 * len(rows) < group.rows
        if compact:
            picks[rows] = picks_of(piece, len(rows))
        for name, pieces in self._ragged.items():
            column = group.columns[name]
            column = compacted(column, rows.astype(np.int64)) if compact else column
            pieces[piece] = column.expanded() if isinstance(column, Picked) else column
        return picks


def _buffer(like: HostArray, start: int, rows: int) -> HostArray:
    """Aligned as if it began at the rank's first row, so that frameworks can share its batches."""
    skipped = start % (ALIGNMENT // math.gcd(ALIGNMENT, row_bytes(like)))
    return empty((skipped + rows, *like.shape[1:]), like.dtype)[skipped:]


class _DeviceWindow:
    """Holds its pieces end to end, and gathers each batch by the inverse of their places.

    Strings are never on the device, so they go through a window on the host.
    """

    def __init__(self, backend: Backend, like: Batch, start: int, rows: int) -> None:
        self._backend, self._names = backend, list(like)
        strings = {name: column for name, column in like.items() if column.dtype == object}
        on_host = Batch.unchecked(strings, 0)
        self._strings = _HostWindow(on_host, (), start, rows) if strings else None
        self._pieces: dict[str, dict[int, Column]] = {
            name: {} for name in like if name not in strings
        }
        self._places: dict[int, HostArray] = {}
        self._columns: dict[str, Column] = {}
        self._order: Array = None
        self._lock = threading.Lock()

    def destination(self, rows: HostArray, places: HostArray) -> None:
        return None

    def fill(self, piece: int, group: Unmixed, rows: HostArray, places: HostArray) -> None:
        if self._strings:
            self._strings.fill(piece, group, rows, places)
        self._places[piece] = places
        picks, batch = self._backend.device.put(rows.astype(np.int64)), group.expanded()
        for name, pieces in self._pieces.items():
            pieces[piece] = self._backend.take(batch[name], picks)

    def seal(self) -> None:
        with self._lock:
            if self._order is not None:
                return
            if self._strings:
                self._strings.seal()
            numbers = range(len(self._places))
            for name in list(self._pieces):  # One at a time, so that only one is held twice.
                parts = [self._pieces[name][piece] for piece in numbers]
                self._columns[name] = self._backend.concatenate(parts)
                del self._pieces[name]
            places = np.concatenate([self._places[piece] for piece in numbers])
            order = np.empty(len(places), np.int64)
            order[places] = np.arange(len(places))
            self._order = self._backend.device.put(order)

    def cut(self, start: int, stop: int, pads: Mapping[str, Pad]) -> Batch:
        columns = dict(self._strings.cut(start, stop, {})) if self._strings else {}
        with self._backend.active():
            for name, column in self._columns.items():
                columns[name] = self._backend.take(column, self._order[start:stop])
        return Batch.unchecked({name: columns[name] for name in self._names}, stop - start)
