"""Copying the rows of a decoded group to their mixed places in a window.

A column is read in random order, so it must be in the cache by then. Each is therefore fetched,
a little with every run of places, while the column before it is copied. Fetching it in one burst
does not work: AMD's processors drop the prefetches that they have no room for.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from merlin.loader.kernels.compiler import copy, inline, kernel, prefetch
from merlin.loader.kernels.memory import HostArray, address, empty, row_bytes

_AHEAD = 8
_LANES = 8
_LONGEST_RUN = 32
_CACHE_BYTES = 8 << 20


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
    if len(rows) != len(places):
        raise IndexError("Each row needs one place.")
    if pairs and len(rows):
        limits = min(map(len, sources)), min(len(target) for target, _ in pairs)
        runs = empty((len(rows) + 1, 2), np.uint32)
        _scatter(jobs, np.ascontiguousarray(rows, np.uint32), places, *limits, runs)


@kernel
def _scatter(
    jobs: HostArray,
    rows: HostArray,
    places: HostArray,
    source_rows: int,
    target_rows: int,
    runs: HostArray,
) -> None:
    # Each run of consecutive places, as its first index and first place. The runs are far
    # smaller than `places`, which leaves the cache to the column that is being shuffled.
    count, last_row, last_place, following, first = 0, 0, 0, -1, 0
    pace = (jobs[0, 3] << 8) // len(rows)  # What to fetch with each row, in 256ths of a byte.
    for i in range(len(rows)):
        prefetch(jobs[0, 1] + (i * pace >> 8))
        last_row, last_place = max(last_row, rows[i]), max(last_place, places[i])
        if places[i] != following or i - first == _LONGEST_RUN:
            runs[count, 0], runs[count, 1] = i, places[i]
            count, first = count + 1, i
        following = places[i] + 1
    runs[count, 0] = len(rows)
    if last_row >= source_rows or last_place >= target_rows:
        raise IndexError("A row lies outside its group or its window.")
    for job in range(len(jobs) - 1):
        width = jobs[job, 2]
        if width == 4:
            _scatter_column(jobs, job, 4, rows, runs, count)
        elif width == 8:
            _scatter_column(jobs, job, 8, rows, runs, count)
        elif width == 1:
            _scatter_column(jobs, job, 1, rows, runs, count)
        else:
            _scatter_column(jobs, job, width, rows, runs, count)


@inline
def _scatter_column(
    jobs: HostArray, job: int, width: int, rows: HostArray, runs: HostArray, count: int
) -> None:
    target, source = jobs[job, 0], jobs[job, 1]
    indices: Any = np.int64(rows.ctypes.data)
    following, pace = jobs[job + 1, 1], (jobs[job + 1, 3] << 8) // len(rows)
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
