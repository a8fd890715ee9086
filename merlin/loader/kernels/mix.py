"""Mixing the pieces of a window."""

import numpy as np

from merlin.loader.kernels.compiler import copy, inline, kernel, prefetch, prefetch_span
from merlin.loader.kernels.memory import HostArray, address, empty, row_bytes

BLOCK_ROWS = 256
_AHEAD = 4
_CACHE_BYTES = 8 << 20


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
    if len(rows) != len(places):
        raise IndexError("Each row needs one place.")
    if pairs and len(rows):
        target_rows = min(len(target) for target, _ in pairs)
        _scatter(jobs, rows, places, target_rows, np.empty((len(rows) + 1, 2), np.uint32))


@kernel
def _scatter(
    jobs: HostArray, rows: HostArray, places: HostArray, target_rows: int, runs: HostArray
) -> None:
    # Each run of consecutive places, as its first index and first place. The runs are far
    # smaller than `places`, which leaves the cache to the column that is being shuffled.
    count, last_row, last_place, following = 0, 0, 0, -1
    for i in range(len(rows)):
        last_row, last_place = max(last_row, rows[i]), max(last_place, places[i])
        runs[count, 0], runs[count, 1] = i, places[i]
        count += places[i] != following
        following = places[i] + 1
    runs[count, 0] = len(rows)
    for job in range(len(jobs)):
        target, source, width, source_rows = jobs[job, 0], jobs[job, 1], jobs[job, 2], jobs[job, 3]
        if last_row >= source_rows or last_place >= target_rows:
            raise IndexError("A row lies outside its group or its window.")
        # Memory is several times faster in order, so fetch a column before jumping about in it.
        if source_rows * width <= min(_CACHE_BYTES, 64 * len(rows)):
            for line in range(source, source + source_rows * width, 64):
                prefetch(line)
        if width == 4:
            _scatter_column(target, source, 4, rows, runs, count)
        elif width == 8:
            _scatter_column(target, source, 8, rows, runs, count)
        elif width == 1:
            _scatter_column(target, source, 1, rows, runs, count)
        else:
            _scatter_column(target, source, width, rows, runs, count)


@inline
def _scatter_column(
    target: int, source: int, width: int, rows: HostArray, runs: HostArray, count: int
) -> None:
    for run in range(count):
        # The runs are too short for the processor to see where the next write goes.
        later = min(run + _AHEAD, count - 1)
        prefetch_span(
            target + runs[later, 1] * width, (runs[later + 1, 0] - runs[later, 0]) * width
        )
        out = target + runs[run, 1] * width
        for i in range(runs[run, 0], runs[run + 1, 0]):
            copy(out, source + rows[i] * width, width)
            out += width
