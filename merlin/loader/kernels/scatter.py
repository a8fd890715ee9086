"""Copies the rows of groups to their places in a window.

A column is read in random order, so it must be in the cache by then. Each is therefore fetched,
a little with every few rows, while the column before it is copied. Fetching it in one burst
does not work: AMD's processors drop the prefetches that they have no room for.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from merlin.loader.kernels.compiler import (
    copy,
    inline,
    kernel,
    prefetch,
    stand_in,
    subroutine,
    variable,
)
from merlin.loader.kernels.machine import gather_four, load32
from merlin.loader.kernels.memory import HostArray, address, empty, items_at, row_bytes

_AHEAD = 48
_LANES = 4
_MOVE_BYTES = 8
_CACHE_BYTES = 8 << 20

_Counts = tuple[int, int, int]
"""How many rows a strip has, how many strips there are, and how many single rows."""


class Copy(NamedTuple):
    """From `source` to `target`. With uint32 `picks`, the source is `source[picks]`."""

    target: HostArray
    source: HostArray
    picks: HostArray | None = None


def scatter_rows(copies: Sequence[Copy], rows: HostArray, places: HostArray) -> None:
    """`target[places] = source[rows]` for each copy, with uint32 indices. Trusts the picks.

    One call serves every column, because a thread can wait milliseconds to regain the GIL.
    """
    jobs, alive, sizes = [], [], []
    for target, source, picks in copies:
        if (target.dtype, target.shape[1:]) != (source.dtype, source.shape[1:]):
            raise TypeError(f"Expected {target.dtype} rows of shape {target.shape[1:]}.")
        alive.append(source := np.ascontiguousarray(source))
        picked = 0 if picks is None else address(picks)
        jobs.append((address(target), address(source), row_bytes(source), picked, len(source)))
        sizes.append(len(source if picks is None else picks))
    moves = room_for_moves(rows, places)
    if copies and len(rows):
        limits = min(sizes), min(len(each.target) for each in copies)
        rows = np.ascontiguousarray(rows, np.uint32)
        through = empty(rows.shape, np.uint32)
        jobs.append((0, 0, 0, 0, 0))  # Only there to be looked ahead to.
        _scatter(np.array(jobs, np.int64), rows, places, *limits, moves, through)


def room_for_moves(rows: HostArray, places: HostArray) -> HostArray:
    if len(rows) != len(places):
        raise IndexError("Each row needs one place.")
    return empty((len(rows) // 2 + len(rows) + _AHEAD, 2), np.uint32)


@kernel
def _scatter(
    jobs: HostArray,
    rows: HostArray,
    places: HostArray,
    source_rows: int,
    target_rows: int,
    moves: HostArray,
    through: HostArray,
) -> None:
    first, stop = check_bounds(rows, places, source_rows, target_rows)
    counts = find_moves(places, moves, *_to_fetch(jobs[0], first, stop, len(rows)))
    for job in range(len(jobs) - 1):
        target, source, width, picks = jobs[job, 0], jobs[job, 1], jobs[job, 2], jobs[job, 3]
        pool_pace = (min(jobs[job, 4] * width, 64 * len(rows)) << 8) // len(rows)
        for i in range(len(rows) if picks else 0):
            prefetch(source + (i * pool_pace >> 8))
            through[i] = load32(picks + 4 * rows[i])
        following, pace = _to_fetch(jobs[job + 1], first, stop, len(rows))
        indices = through if picks else rows
        scatter_column(target, source, width, indices, places, moves, counts, following, pace)


@stand_in(_scatter)
def _scatter_in_numpy(
    jobs: HostArray, rows: HostArray, places: HostArray, source_rows: int, target_rows: int
) -> None:
    if rows.max() >= source_rows or places.max() >= target_rows:
        raise IndexError("A row lies outside its group or its window.")
    rows, places = rows.astype(np.intp), places.astype(np.intp)
    for target, source, width, picks, size in jobs[jobs[:, 2] > 0].tolist():
        indices = items_at(picks, source_rows, 4).view(np.uint32)[rows] if picks else rows
        items_at(target, target_rows, width)[places] = items_at(source, size, width)[indices]


@inline
def _to_fetch(job: HostArray, first: int, stop: int, rows: int) -> tuple[int, int]:
    """Where rows `first:stop` begin, and the 256ths of a byte to fetch for each that is copied."""
    source, width = (job[3], 4) if job[3] else (job[1], job[2])
    size = (stop - first) * width
    return source + first * width, (size << 8) // rows * (size <= min(_CACHE_BYTES, 64 * rows))


@subroutine
def check_bounds(
    rows: HostArray, places: HostArray, source_rows: int, target_rows: int
) -> tuple[int, int]:
    """Return the range that `rows` lie in."""
    first, last, last_place = np.uint32(0xFFFFFFFF), np.uint32(0), np.uint32(0)
    for i in range(len(rows)):
        first, last, last_place = (
            min(first, rows[i]),
            max(last, rows[i]),
            max(last_place, places[i]),
        )
    if len(rows) and (last >= source_rows or last_place >= target_rows):
        raise IndexError("A row lies outside its group or its window.")
    return np.int64(first).item(), np.int64(last).item() + 1


@subroutine
def find_moves(places: HostArray, moves: HostArray, following: int, pace: int) -> _Counts:
    """Cover `places` with moves, each noted as its first index and its first place.

    A *strip* moves 4 or 8 rows to consecutive places. Strips are all alike, so the loop that copies
    them has no branch to miss, and the last of a run overlaps the one before it. The rows of
    shorter runs are moved singly, and are noted from `len(places) // 2` on.
    """
    runs = 1
    for i in range(1, len(places)):
        runs += places[i] != places[i - 1] + 1
    if _LANES * (len(places) - runs) < len(places):  # Too few follow another to look for strips.
        for i, place in enumerate(places):
            prefetch(following + (i * pace >> 8))
            at = np.uint64(len(places) // 2 + i)
            moves[at, 0], moves[at, 1] = i, place
        return _LANES, 0, len(places)
    lanes = 2 * _LANES if len(places) > 2 * _LANES * runs else _LANES
    strips, singles, start = 0, len(places) // 2, 0
    for stop in range(1, len(places) + 1):
        prefetch(following + (stop * pace >> 8))
        if stop < len(places) and places[stop] == places[stop - 1] + 1:
            continue
        if stop - start < lanes:
            for i in range(start, stop):
                moves[singles, 0], moves[singles, 1] = i, places[i]
                singles += 1
        else:
            for i in range(start, stop, lanes):
                first = min(i, stop - lanes)
                moves[strips, 0], moves[strips, 1] = first, places[first]
                strips += 1
        start = stop
    return lanes, strips, singles - len(places) // 2


@subroutine
def scatter_column(
    target: int,
    source: int,
    width: int,
    rows: HostArray,
    places: HostArray,
    moves: HostArray,
    counts: _Counts,
    following: int,
    pace: int,
) -> None:
    """Copy one column by what `find_moves` found, and meanwhile fetch `following` at `pace`."""
    if width == 4:
        _copy_numbers(target, source, variable(4), rows, moves, counts, following, pace)
    elif width == 8:
        _copy_numbers(target, source, variable(8), rows, moves, counts, following, pace)
    elif width == 1:
        _copy_numbers(target, source, variable(1), rows, moves, counts, following, pace)
    else:
        for i in range(len(rows)):
            prefetch(target + places[min(i + _AHEAD, len(rows) - 1)] * width)
            prefetch(following + (i * pace >> 8))
            copy(target + places[i] * width, source + rows[i] * width, width)


@inline
def _copy_numbers(
    target: int,
    source: int,
    width: int,
    rows: HostArray,
    moves: HostArray,
    counts: _Counts,
    following: int,
    pace: int,
) -> None:
    lanes, strips, singles = counts
    indices, first = np.int64(rows.ctypes.data).item(), np.int64(moves.ctypes.data).item()
    single = first + len(rows) // 2 * _MOVE_BYTES
    if lanes == _LANES:
        _move(target, source, width, variable(_LANES), indices, first, strips, following, pace)
    else:
        _move(target, source, width, variable(2 * _LANES), indices, first, strips, following, pace)
    _move(target, source, width, variable(1), indices, single, singles, following, pace)


@inline
def _move(
    target: int,
    source: int,
    width: int,
    lanes: int,
    indices: int,
    first: int,
    count: int,
    following: int,
    pace: int,
) -> None:
    """Carry out `count` moves of `lanes` rows each, from the one at the address `first` on."""
    for at in range(first, first + count * _MOVE_BYTES, _MOVE_BYTES):
        # The runs are too short for the processor to see where the next write goes.
        ahead = target + load32(at + _AHEAD * _MOVE_BYTES + 4) * width
        prefetch(ahead)
        prefetch(ahead + lanes * width - 1)
        i, out = load32(at), target + load32(at + 4) * width
        prefetch(following + (i * pace >> 8))
        if lanes == 1:
            copy(out, source + load32(indices + 4 * i) * width, width)
        else:
            _gather(out, source, width, indices + 4 * i)
        if lanes > _LANES:
            _gather(out + _LANES * width, source, width, indices + 4 * (i + _LANES))


@inline
def _gather(out: int, source: int, width: int, indices: int) -> None:
    picks = load32(indices), load32(indices + 4), load32(indices + 8), load32(indices + 12)
    gather_four(out, source, width, picks)
