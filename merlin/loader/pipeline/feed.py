"""Starts a rank's windows filling, in order and a bounded way ahead."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from merlin.loader.columns import Batch
from merlin.loader.columns.on_device import first_device
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.mix import mix_places
from merlin.loader.pipeline.device_window import DeviceWindow
from merlin.loader.pipeline.job import Job
from merlin.loader.pipeline.stats import Stats
from merlin.loader.pipeline.stream import GroupStream
from merlin.loader.pipeline.window import Window
from merlin.loader.pipeline.workers import Task, Workers
from merlin.loader.plan.epoch import Share
from merlin.loader.plan.order import row_order
from merlin.loader.plan.pieces import Line, Piece, split_windows

_ORDERED_WINDOWS = 8
"""Unshuffled rows need no mixing, so their windows are this much smaller and ready sooner."""


@dataclass(frozen=True)
class Filling:
    """The window that holds a rank's rows `start:stop`, and the tasks that are filling it."""

    start: int
    stop: int
    window: Window | DeviceWindow
    tasks: list[Task[None]]

    def wait(self) -> None:
        for task in self.tasks[:]:
            task.result()
        self.window.seal()
        self.tasks.clear()

    def cut(self, start: int, stop: int) -> Batch:
        """Those of the rank's rows `start:stop` that lie here."""
        return self.window.cut(max(start - self.start, 0), min(stop, self.stop) - self.start)


class Feed:
    """Gives out the windows for a rank's rows from `first_row` on. For the caller's thread."""

    def __init__(
        self, job: Job, share: Share, key: int, first_row: int, readers: Workers, stats: Stats
    ) -> None:
        self._job, self._readers = job, readers
        self._filler = _Filler(job, share, key, stats)
        self._planned = _windows(job, share, first_row)
        self._started: deque[Filling] = deque()
        like = job.reader.empty()
        device = first_device(like.values())
        self._new_window = partial(DeviceWindow, device, like) if device else partial(Window, like)
        self._streaming: tuple[Piece, GroupStream, Task[None]] | None = None

    def covering(self, start: int, stop: int) -> list[Filling]:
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
            self._start_up_to(started[0].stop + max(1, self._job.plan.window_rows // 3))

    def _start_up_to(self, row: int) -> None:
        while (not self._started or self._started[-1].stop < row) and self._start_next():
            pass

    def _start_next(self) -> bool:
        start, pieces = next(self._planned, (0, ()))
        if not pieces:
            return False
        sizes = [piece.rows for piece in pieces]
        window = self._new_window(start, sum(sizes))
        places = self._readers.submit(partial(self._filler.places, sizes, start))
        tasks, first = [], 0
        for index, piece in enumerate(pieces):
            fill = partial(self._filler.fill, window, index, places, first)
            tasks.append(self._submit(fill, piece))
            first += piece.rows
        self._started.append(Filling(start, start + first, window, tasks))
        return True

    def _submit(self, fill: Callable[..., None], piece: Piece) -> Task[None]:
        job = self._job
        if not _is_streamed(job, piece):
            return self._readers.submit(partial(fill, partial(self._filler.read, piece)))
        last, stream, previous = self._streaming or (None, None, None)
        if not (last and stream and last.group == piece.group and last.stop <= piece.start):
            stream, previous = GroupStream(job.reader.stream(piece.group, _ordered_rows(job))), None
        task = self._readers.submit(partial(fill, partial(_continue, stream, previous, piece)))
        self._streaming = piece, stream, task
        return task


_Read = tuple[Batch, HostArray]
"""Decoded rows, and which of them make up a piece, in order."""


@dataclass(frozen=True)
class _Filler:
    """The part of a feed that runs on the reading threads."""

    job: Job
    share: Share
    key: int
    stats: Stats

    def places(self, sizes: list[int], start: int) -> HostArray:
        if not self.job.plan.shuffle:
            return np.arange(sum(sizes), dtype=np.uint32)
        deal = self.share.deal
        return mix_places(sizes, start, deal.batch_size, self.share.given(deal.steps - 1))

    def read(self, piece: Piece) -> _Read:
        group = self.job.reader.read(piece.group)
        if not self.job.plan.shuffle:
            return group, np.arange(piece.start, piece.stop, dtype=np.uint32)
        return group, row_order(group.num_rows, self.key, piece.group)[piece.start : piece.stop]

    def fill(
        self,
        window: Window | DeviceWindow,
        piece: int,
        places: Task[HostArray],
        first: int,
        read: Callable[[], _Read],
    ) -> None:
        started = time.perf_counter()
        group, rows = read()
        decoded = time.perf_counter()
        window.fill(piece, group, rows, places.result()[first : first + len(rows)])
        self.stats.add("read", decoded - started)
        self.stats.add("mix", time.perf_counter() - decoded)


def _continue(stream: GroupStream, previous: Task[None] | None, piece: Piece) -> _Read:
    if previous:
        previous.result()
    return stream.rows(piece.start, piece.stop), np.arange(piece.rows, dtype=np.uint32)


def _windows(job: Job, share: Share, first_row: int) -> Iterator[tuple[int, Sequence[Piece]]]:
    """The windows from the one that holds `first_row` on, each with the row at which it starts."""
    if job.plan.shuffle:
        start, windows = 0, job.plan.windows(share.pieces)
    else:
        line = Line(share.pieces)
        pieces = [part for piece in line.cut(first_row, line.rows) for part in _chop(job, piece)]
        start, windows = first_row, split_windows(pieces, _ordered_rows(job), 1)
    for window in windows:
        stop = start + sum(piece.rows for piece in window)
        if stop > first_row:
            yield start, window
        start = stop


def _chop(job: Job, piece: Piece) -> list[Piece]:
    if not _is_streamed(job, piece):
        return [piece]
    size = _ordered_rows(job)
    starts = range(piece.start, piece.stop, size)
    return [Piece(piece.group, start, min(start + size, piece.stop)) for start in starts]


def _is_streamed(job: Job, piece: Piece) -> bool:
    plan = job.plan
    return not plan.shuffle and plan.group_rows[piece.group] > 4 * _ordered_rows(job)


def _ordered_rows(job: Job) -> int:
    return max(job.plan.window_rows // _ORDERED_WINDOWS, 1024)
