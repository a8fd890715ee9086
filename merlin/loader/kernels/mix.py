"""Mixing the pieces of a window."""

import numpy as np

from merlin.loader.kernels.compiler import copy, inline, kernel, prefetch
from merlin.loader.kernels.memory import HostArray, address, empty, row_bytes

BLOCK_ROWS = 256
_AHEAD = 64


def mix_places(sizes: list[int], first_row: int, batch_size: int, last_batch: int) -> HostArray:
    """Where in a window each row of its pieces goes, listed piece after piece.

    The window is cut into blocks at every batch, at `last_batch`, and every `BLOCK_ROWS` within
    a batch; those count from `first_row`. A block holds a run from each piece. Of the first `t`
    rows the first piece gives `t * size // total`, and the others share the rest likewise.
    """
    places = empty((sum(sizes),), np.uint32)
    _mix(np.array(sizes, np.int64), first_row, batch_size, last_batch, places)
    return places


@kernel
def _mix(
    sizes: HostArray, first_row: int, batch_size: int, last_batch: int, places: HostArray
) -> None:
    cursors, totals, owed = sizes.copy(), sizes.copy(), sizes.copy()
    start = 0
    for piece in range(len(sizes)):
        cursors[piece], totals[piece], owed[piece] = start, len(places) - start, 0
        start += sizes[piece]
    place = 0
    while place < len(places):
        within = (first_row + place) % batch_size
        left = min(BLOCK_ROWS - within % BLOCK_ROWS, batch_size - within, len(places) - place)
        if first_row + place < last_batch:
            left = min(left, last_batch - first_row - place)
        piece = 0
        while left:
            # Carrying the remainder spares a division for each piece that gives nothing.
            owed[piece] += left * sizes[piece]
            if owed[piece] >= totals[piece]:
                count = owed[piece] // totals[piece]
                owed[piece] -= count * totals[piece]
                cursor = cursors[piece]
                for i in range(count):
                    places[np.uint64(cursor + i)] = place + i
                cursors[piece] += count
                place += count
                left -= count
            piece += 1


def scatter_rows(
    pairs: list[tuple[HostArray, HostArray]], rows: HostArray, places: HostArray
) -> None:
    """`target[places] = source[rows]` for each `(target, source)`, with uint32 indices.

    One call serves every column, because a thread can wait milliseconds to regain the GIL.
    """
    sources = [np.ascontiguousarray(source) for _, source in pairs]
    jobs = np.empty((len(pairs), 4), np.int64)
    for index, ((target, _), source) in enumerate(zip(pairs, sources, strict=True)):
        if (target.dtype, target.shape[1:]) != (source.dtype, source.shape[1:]):
            raise TypeError(f"Expected {target.dtype} rows of shape {target.shape[1:]}.")
        jobs[index] = address(target), address(source), row_bytes(source), len(source)
    if pairs:
        _scatter(jobs, rows, places, min(len(target) for target, _ in pairs))


@kernel
def _scatter(jobs: HostArray, rows: HostArray, places: HostArray, target_rows: int) -> None:
    if len(rows) != len(places):
        raise IndexError("Each row needs one place.")
    last_row = last_place = np.uint32(0)
    for i in range(len(rows)):
        last_row, last_place = max(last_row, rows[i]), max(last_place, places[i])
    for job in range(len(jobs) if len(rows) else 0):
        target, source, width = jobs[job, 0], jobs[job, 1], jobs[job, 2]
        if last_row >= jobs[job, 3] or last_place >= target_rows:
            raise IndexError("A row lies outside its group or its window.")
        if width == 4:
            _scatter_column(target, source, 4, rows, places)
        elif width == 8:
            _scatter_column(target, source, 8, rows, places)
        elif width == 1:
            _scatter_column(target, source, 1, rows, places)
        else:
            _scatter_column(target, source, width, rows, places)


@inline
def _scatter_column(
    target: int, source: int, width: int, rows: HostArray, places: HostArray
) -> None:
    for i in range(len(rows)):
        # The runs are too short for the processor to see where the next write goes.
        prefetch(target + places[np.uint64(min(i + _AHEAD, len(rows) - 1))] * width)
        copy(target + places[i] * width, source + rows[i] * width, width)
