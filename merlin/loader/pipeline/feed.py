"""Starts a rank's windows filling, in order and a bounded way ahead."""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from merlin.loader.columns import Batch
from merlin.loader.columns.encoded import Unmixed
from merlin.loader.columns.rows import concatenate, slice_batch
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pad import Pad
from merlin.loader.kernels.parquet.group import Destination
from merlin.loader.pipeline.config import LEAST_STREAMED_ROWS, LoaderConfig
from merlin.loader.pipeline.reporting import Stats
from merlin.loader.pipeline.window import Window, new_window
from merlin.loader.pipeline.workers import Task, Workers
from merlin.loader.plan import UNUSED, Line, Mix, Piece, Share, row_order, split_windows

_ORDERED_WINDOWS = 8
"""Unshuffled rows need no mixing, so their windows are this much smaller and ready sooner."""
_BUNCH_ROWS = 2**15
_BUNCH_BYTES = 2**22

_Read = Callable[[Destination | None], Unmixed]


@dataclass(frozen=True)
class PendingWindow:
    """The window that holds a rank's rows `start:stop`, and the tasks that are filling it."""

    start: int
    stop: int
    window: Window
    tasks: list[Task[None]]

    def wait(self) -> None:
        for task in self.tasks[:]:
            task.result()
        self.window.seal()
        self.tasks.clear()

    def cut(self, start: int, stop: int, pads: Mapping[str, Pad]) -> Batch:
        """Those of the rank's rows `start:stop` that lie here."""
        return self.window.cut(max(start - self.start, 0), min(stop, self.stop) - self.start, pads)


class _Slot(NamedTuple):
    """The place of one bunch of pieces in a window."""

    window: Window
    number: int
    all_places: Task[HostArray]  # Of the window's rows, piece after piece.
    pieces: list[slice]  # Where the bunch's are among those.

    def places(self) -> HostArray:
        places = self.all_places.result()
        return _joined([places[piece] for piece in self.pieces])


class _GroupStream:
    """Reads a group that is too large to hold. Ranges are asked for in order, one at a time."""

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


class Feed:
    """Gives out the windows for a rank's rows from `first_row` on. For the caller's thread."""

    def __init__(
        self, config: LoaderConfig, share: Share, first_row: int, readers: Workers, stats: Stats
    ) -> None:
        self._config, self._readers = config, readers
        config.reader.dictionaries.limit_to(_spare_bytes(config, share))
        self._filler = _Filler(config, share, stats, _turns(config))
        planned = _windows(config, share, first_row)
        self._planned = ((start, mix, readers.submit(mix.places)) for start, mix in planned)
        if config.budget:  # Its places take long, and all reading waits for them. Stay one ahead.
            self._planned = (one for one, _ in pairwise(chain(self._planned, [None])) if one)
        self._started: deque[PendingWindow] = deque()
        self._like, self._read = config.pushdown.like(), config.reader.schema.column_names
        self._streaming: tuple[Piece, _GroupStream, Task[None]] | None = None

    def covering(self, start: int, stop: int) -> list[PendingWindow]:
        """The windows that hold rows `start:stop`."""
        self._start_up_to(stop)
        return [each for each in self._started if each.start < stop and each.stop > start]

    def reached(self, row: int) -> None:
        """The caller has come to `row`: let the windows before it go, and start the next.

        Waiting for the caller, not for the work that runs ahead, lets the new window take the
        memory of the old one.
        """
        started = self._started
        self._start_up_to(row + 1)
        while started and started[0].stop <= row:
            started.popleft()
        if started:
            self._start_up_to(started[0].stop + max(1, self._config.plan.window_rows // 3))

    def _start_up_to(self, row: int) -> None:
        while (not self._started or self._started[-1].stop < row) and self._start_next():
            pass

    def _start_next(self) -> bool:
        if (planned := next(self._planned, None)) is None:
            return False
        start, (rows, pieces, _), places = planned
        bounds = [0, *accumulate(piece.rows for piece in pieces)]
        window = new_window(self._like, self._read, start, rows)
        tasks = []
        for number, bunch in enumerate(_bunches(self._config, pieces)):
            slot = _Slot(window, number, places, [slice(*bounds[at : at + 2]) for at in bunch])
            tasks.append(self._submit([pieces[at] for at in bunch], slot))
        self._started.append(PendingWindow(start, start + rows, window, tasks))
        return True

    def _submit(self, bunch: list[Piece], slot: _Slot) -> Task[None]:
        config, piece = self._config, bunch[0]
        if not _is_streamed(config, piece):
            return self._readers.submit(partial(self._filler.read, bunch, slot))
        last, stream, previous = self._streaming or (None, None, None)
        if not (last and stream and last.run == piece.run and last.stop <= piece.start):
            batches = config.reader.stream(config.plan.runs[piece.run].group, _ordered_rows(config))
            stream, previous = _GroupStream(batches), None
        task = self._readers.submit(partial(self._filler.follow, stream, previous, piece, slot))
        self._streaming = piece, stream, task
        return task


@dataclass(frozen=True)
class _Filler:
    """The part of a feed that runs on the reading threads."""

    config: LoaderConfig
    share: Share
    stats: Stats
    turns: contextlib.AbstractContextManager[object]  # To decode a whole group for some runs.

    def read(self, bunch: list[Piece], slot: _Slot) -> None:
        reader, plan = self.config.reader, self.config.plan
        runs = [plan.runs[piece.run] for piece in bunch]
        group, start, stop = runs[0]
        if not plan.is_cut(runs[0]):
            firsts = accumulate((run.rows for run in runs), initial=0)
            self._fill(partial(reader.read_into, [run.group for run in runs]), bunch, firsts, slot)
        elif reader.seeks:
            self._fill(
                partial(reader.read_into, [group], span=range(start, stop)), bunch, [0], slot
            )
        else:
            with self.turns:
                firsts_in_group = [run.start for run in runs]
                self._fill(partial(reader.read_into, [group]), bunch, firsts_in_group, slot)

    def follow(
        self, stream: _GroupStream, previous: Task[None] | None, piece: Piece, slot: _Slot
    ) -> None:
        """Take the next piece of a stream, once the `previous` one has been taken."""
        started = time.perf_counter()
        if previous:
            previous.result()
        batch, rows = stream.rows(piece.start, piece.stop), np.arange(piece.rows, dtype=np.uint32)
        self._mix(Unmixed.of(batch), rows, slot.places(), slot, started)

    def _fill(self, read: _Read, bunch: list[Piece], firsts: Iterable[int], slot: _Slot) -> None:
        """`firsts` say where the run of each piece begins among the rows that `read` gives."""
        started = time.perf_counter()
        rows, places = _joined(list(map(self._rows, bunch, firsts))), slot.places()
        if self.config.budget and not (is_used := places != UNUSED).all():
            rows, places = rows[is_used], places[is_used]
        # A small piece's places are far apart, but near its neighbours'.
        if len(bunch) > 1 and len(rows) <= _BUNCH_ROWS:
            order = np.argsort(places)
            rows, places = rows[order], places[order]
        self._mix(read(slot.window.destination(rows, places)), rows, places, slot, started)

    def _rows(self, piece: Piece, first: int) -> HostArray:
        plan, (run, start, stop) = self.config.plan, piece
        if not plan.shuffle or self.config.budget:  # With a budget, the places do all the mixing.
            return np.arange(first + start, first + stop, dtype=np.uint32)
        rows = row_order(plan.runs[run].rows, self.share.key, run)[start:stop]
        return rows + first if first else rows

    def _mix(
        self, group: Unmixed, rows: HostArray, places: HostArray, slot: _Slot, started: float
    ) -> None:
        self.stats.add("read", time.perf_counter() - started)
        group, rows = self.config.pushdown.apply(group, rows, self.stats.add_operator)
        started = time.perf_counter()
        slot.window.fill(slot.number, group, rows, places)
        self.stats.add("mix", time.perf_counter() - started)


def _windows(config: LoaderConfig, share: Share, first_row: int) -> Iterator[tuple[int, Mix]]:
    """The windows from the one that holds `first_row` on, each with the row at which it starts."""
    if not config.plan.shuffle:
        start, mixes = first_row, _in_order(config, Line(share.pieces), first_row)
    else:
        start, mixes = 0, share.mixes()
    for mix in mixes:
        if start + mix.rows > first_row:
            yield start, mix
        start += mix.rows


def _in_order(config: LoaderConfig, line: Line, first_row: int) -> Iterator[Mix]:
    pieces = [part for piece in line.cut(first_row, line.rows) for part in _chop(config, piece)]
    for window in split_windows(pieces, _ordered_rows(config), 1):
        rows = sum(piece.rows for piece in window)
        yield Mix(rows, window, partial(np.arange, rows, dtype=np.uint32))


def _bunches(config: LoaderConfig, pieces: Sequence[Piece]) -> Iterator[list[int]]:
    """Which of the pieces each task reads.

    Small groups share a task, or Python would cost the most. So do the runs of a group that can
    only be read whole.
    """
    reader, bunch, rows = config.reader, list[int](), 0
    most = min(_BUNCH_ROWS, _BUNCH_BYTES // reader.row_bytes) if reader.joins_groups else 0
    cut: dict[int, list[int]] = defaultdict(list)
    for at, piece in enumerate(pieces):
        if config.plan.is_cut(run := config.plan.runs[piece.run]):
            cut[at if reader.seeks else run.group].append(at)
            continue
        size = most + 1 if _is_streamed(config, piece) else reader.decoded_rows(run.group)
        if bunch and rows + size > most:
            yield bunch
            bunch, rows = [], 0
        bunch.append(at)
        rows += size
    yield from filter(None, [bunch, *cut.values()])


def _turns(config: LoaderConfig) -> contextlib.AbstractContextManager[object]:
    """Lets only as many groups be decoded at once as two windows of whole groups would hold."""
    plan = config.plan
    if plan.run_rows is None or config.reader.is_cached:
        return contextlib.nullcontext()
    return threading.Semaphore(2 * max(1, plan.held_rows // max(plan.group_rows)))


def _spare_bytes(config: LoaderConfig, share: Share) -> int:
    """What two windows leave of their allowance. They are about equal, and so not full, and
    codes take less room than their strings."""
    rows, most = share.given(share.steps), config.plan.held_rows
    window = rows // max(1, -(-rows // most)) + (config.plan.run_rows or 0) // 2
    unused = max(0, config.plan.window_rows - window) * config.reader.row_bytes
    unused += min(window, config.plan.window_rows) * config.pushdown.freed_bytes
    return min(2 * unused, config.buffer_bytes)


def _joined(parts: list[HostArray]) -> HostArray:
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _chop(config: LoaderConfig, piece: Piece) -> list[Piece]:
    if not _is_streamed(config, piece):
        return [piece]
    size = _ordered_rows(config)
    starts = range(piece.start, piece.stop, size)
    return [Piece(piece.run, start, min(start + size, piece.stop)) for start in starts]


def _is_streamed(config: LoaderConfig, piece: Piece) -> bool:
    plan = config.plan
    return not plan.shuffle and plan.runs[piece.run].rows > 4 * _ordered_rows(config)


def _ordered_rows(config: LoaderConfig) -> int:
    return max(config.plan.window_rows // _ORDERED_WINDOWS, LEAST_STREAMED_ROWS)
