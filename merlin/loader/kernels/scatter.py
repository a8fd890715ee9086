"""Works out where in a window the rows of its groups go, and copies them there.

A column is read in random order, so it must be in the cache by then. Each is therefore fetched,
a little with every run of places, while the column before it is copied. Fetching it in one burst
does not work: AMD's processors drop the prefetches that they have no room for.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from merlin.loader.kernels.compiler import copy, inline, kernel, prefetch, subroutine, variable
from merlin.loader.kernels.memory import HostArray, address, empty, row_bytes

BLOCK_ROWS = 256
_AHEAD = 24
_LANES = 8
_LONGEST_RUN = 32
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
    jobs = np.zeros((len(pairs) + 1, 4), np.int64)  # The last is only there to be looked ahead to.
    for index, ((target, _), source) in enumerate(zip(pairs, sources, strict=True)):
        if (target.dtype, target.shape[1:]) != (source.dtype, source.shape[1:]):
            raise TypeError(f"Expected {target.dtype} rows of shape {target.shape[1:]}.")
        to_fetch = source.nbytes if source.nbytes <= min(_CACHE_BYTES, 64 * len(rows)) else 0
        jobs[index] = address(target), address(source), row_bytes(source), to_fetch
    runs = room_for_runs(rows, places)
    if pairs and len(rows):
        limits = min(map(len, sources)), min(len(target) for target, _ in pairs)
        _scatter(jobs, np.ascontiguousarray(rows, np.uint32), places, *limits, runs)


def room_for_runs(rows: HostArray, places: HostArray) -> HostArray:
    if len(rows) != len(places):
        raise IndexError("Each row needs one place.")
    return empty((len(rows) + 1, 2), np.uint32)


@kernel
def _scatter(
    jobs: HostArray,
    rows: HostArray,
    places: HostArray,
    source_rows: int,
    target_rows: int,
    runs: HostArray,
) -> None:
    count = find_runs(rows, places, source_rows, target_rows, runs, jobs[0, 1], jobs[0, 3])
    for job in range(len(jobs) - 1):
        target, source, width = jobs[job, 0], jobs[job, 1], jobs[job, 2]
        scatter_column(target, source, width, rows, runs, count, jobs[job + 1, 1], jobs[job + 1, 3])


@subroutine
def find_runs(
    rows: HostArray,
    places: HostArray,
    source_rows: int,
    target_rows: int,
    runs: HostArray,
    following: int,
    to_fetch: int,
) -> int:
    """Note each run of consecutive places, as its first index and first place, and count them.

    The runs are far smaller than `places`, which leaves the cache to the column that is being
    shuffled. Meanwhile `to_fetch` bytes are fetched from `following`.
    """
    count, last_row, last_place, next_place, first = 0, -1, -1, -1, 0
    pace = (to_fetch << 8) // max(1, len(rows))  # For each row, in 256ths of a byte.
    for i in range(len(rows)):
        prefetch(following + (i * pace >> 8))
        last_row, last_place = max(last_row, rows[i]), max(last_place, places[i])
        if places[i] != next_place or i - first == _LONGEST_RUN:
            runs[count, 0], runs[count, 1] = i, places[i]
            count, first = count + 1, i
        next_place = places[i] + 1
    runs[count, 0] = len(rows)
    if last_row >= source_rows or last_place >= target_rows:
        raise IndexError("A row lies outside its group or its window.")
    return count


@subroutine
def scatter_column(
    target: int,
    source: int,
    width: int,
    rows: HostArray,
    runs: HostArray,
    count: int,
    following: int,
    to_fetch: int,
) -> None:
    """Copy one column by the `count` runs that `find_runs` found, fetching as that does."""
    pace = (to_fetch << 8) // max(1, len(rows))
    if width == 4:
        _copy_runs(target, source, variable(4), rows, runs, count, following, pace)
    elif width == 8:
        _copy_runs(target, source, variable(8), rows, runs, count, following, pace)
    elif width == 1:
        _copy_runs(target, source, variable(1), rows, runs, count, following, pace)
    else:
        _copy_runs(target, source, width, rows, runs, count, following, pace)


@inline
def _copy_runs(
    target: int,
    source: int,
    width: int,
    rows: HostArray,
    runs: HostArray,
    count: int,
    following: int,
    pace: int,
) -> None:
    indices: Any = np.int64(rows.ctypes.data)
    for run in range(count):
        i, stop = np.int64(runs[run, 0]), np.int64(runs[run + 1, 0])
        # The runs are too short for the processor to see where the next write goes.
        ahead = target + runs[np.uint64(min(run + _AHEAD, count - 1)), 1] * width
        for line in range(1 + min(width, 8) * _LONGEST_RUN // 64):
            prefetch(ahead + min(64 * line, (stop - i) * width - 1))
        out = target + (runs[run, 1] - i) * width
        if (width == 4 or width == 8) and stop - i >= _LANES:
            while i < stop:
                i = min(i, stop - _LANES)  # Copying a few rows twice is quicker than a remainder.
                prefetch(following + (i * pace >> 8))
                if width == 4:
                    _gather_4(out + i * 4, source, indices + i * 4)
                else:
                    _gather_8(out + i * 8, source, indices + i * 4)
                i += _LANES
        while i < stop:
            prefetch(following + (i * pace >> 8))
            copy(out + i * width, source + rows[np.uint64(i)] * width, width)
            i += 1


def _gatherer(width: int) -> Any:
    def gather(typing: Any, out: Any, source: Any, indices: Any) -> Any:
        """Store `_LANES` items at once, read from `source` at the uint32 `indices`."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            item, word = ir.IntType(8 * width), ir.IntType(32)
            vector = ir.VectorType(item, _LANES)
            target, items, positions = (
                builder.inttoptr(argument, kind.as_pointer())
                for argument, kind in zip(arguments, (vector, item, word), strict=True)
            )
            values = vector(ir.Undefined)
            for lane in map(word, range(_LANES)):
                position = builder.zext(
                    builder.load(builder.gep(positions, [lane])), ir.IntType(64)
                )
                value = builder.load(builder.gep(items, [position]), align=1)
                values = builder.insert_element(values, value, lane)
            builder.store(values, target, align=1)

        return types.void(types.int64, types.int64, types.int64), generate

    return intrinsic(gather)


_gather_4, _gather_8 = map(_gatherer, (4, 8))
