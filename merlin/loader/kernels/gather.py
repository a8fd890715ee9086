"""Gathers from several arrays at once, which need only the width of an item.

A *pick* names one item of one of the arrays: `part << PART_SHIFT | position`. With a single
array, picks are plain positions. `bases[part]` is the address of that contiguous array.
All of these trust their picks and offsets.
"""

import numpy as np

from merlin.loader.kernels.compiler import copy, inline, kernel, prefetch, prefetch_span, stand_in
from merlin.loader.kernels.machine import load64
from merlin.loader.kernels.memory import HostArray, address, copy_items, empty, row_bytes

PART_SHIFT = 40
_POSITION = (1 << PART_SHIFT) - 1
_AHEAD = 16


def gather_items(bases: HostArray, like: HostArray, picks: HostArray) -> HostArray:
    """The picked rows of arrays that have the dtype and row shape of `like`."""
    out = empty((len(picks), *like.shape[1:]), like.dtype)
    _gather_items(bases, row_bytes(like), picks, address(out))
    return out


def find_spans(bases: HostArray, picks: HostArray) -> tuple[HostArray, HostArray]:
    """From arrays of offsets: a pick for the first value of each picked list, and new offsets."""
    starts, offsets = empty((len(picks),), np.int64), empty((len(picks) + 1,), np.int64)
    _find_spans(bases, picks, starts, offsets)
    return starts, offsets


def gather_spans(
    bases: HostArray, like: HostArray, starts: HostArray, offsets: HostArray
) -> HostArray:
    """The values of the lists that `find_spans` found, end to end."""
    out = empty((int(offsets[-1]), *like.shape[1:]), like.dtype)
    _gather_spans(bases, row_bytes(like), starts, offsets, address(out))
    return out


def expand_spans(starts: HostArray, offsets: HostArray) -> HostArray:
    """A pick for every value of the lists that `find_spans` found."""
    picks = np.repeat(starts - offsets[:-1], np.diff(offsets))
    picks += np.arange(len(picks))
    return picks


def pool_spans(firsts: HostArray, stops: HostArray, length: int) -> tuple[HostArray, HostArray]:
    """For the last `length` items of rising spans: the positions that any of them covers, and each
    span's start and stop among those."""
    room = min(int(stops[-1] - max(firsts[0], stops[0] - length)), len(stops) * length)
    positions, bounds = empty((room,), np.int64), empty((len(stops), 2), np.int64)
    return positions[: _pool_spans(firsts, stops, length, positions, bounds)], bounds


@kernel
def _pool_spans(
    firsts: HostArray, stops: HostArray, length: int, positions: HostArray, bounds: HostArray
) -> int:
    total = covered = 0
    for i in range(len(stops)):
        start = max(firsts[i], stops[i] - length)
        if total + stops[i] - max(start, covered) > len(positions):
            raise IndexError("The spans do not rise.")
        for position in range(max(start, covered), stops[i]):
            positions[np.uint64(total)] = position
            total += 1
        bounds[i, 0], bounds[i, 1], covered = total - (stops[i] - start), total, stops[i]
    return total


@stand_in(_pool_spans)
def _pool_spans_in_numpy(
    firsts: HostArray, stops: HostArray, length: int, positions: HostArray, bounds: HostArray
) -> int:
    counts = np.minimum(stops - firsts, length)
    fresh = np.minimum(counts, np.diff(stops, prepend=0))
    ends = np.append(0, fresh.cumsum())
    bounds[:, 0], bounds[:, 1] = ends[1:] - counts, ends[1:]
    positions[: ends[-1]] = expand_spans(stops - fresh, ends)
    return int(ends[-1])


@inline
def locate(bases: HostArray, pick: int, width: int) -> int:
    start: int = bases[pick >> PART_SHIFT]
    return start + (pick & _POSITION) * width


@kernel
def _gather_items(bases: HostArray, width: int, picks: HostArray, out: int) -> None:
    for i in range(len(picks)):
        prefetch(locate(bases, picks[min(i + _AHEAD, len(picks) - 1)], width))
        if width == 8:
            copy(out + i * 8, locate(bases, picks[i], 8), 8)
        elif width == 4:
            copy(out + i * 4, locate(bases, picks[i], 4), 4)
        else:
            copy(out + i * width, locate(bases, picks[i], width), width)


@kernel
def _find_spans(bases: HostArray, picks: HostArray, starts: HostArray, offsets: HostArray) -> None:
    offsets[0] = total = 0
    for i in range(len(picks)):
        prefetch(locate(bases, picks[min(i + 2 * _AHEAD, len(picks) - 1)], 8))
        bounds = locate(bases, picks[i], 8)
        start = load64(bounds)
        total += load64(bounds + 8) - start
        starts[i] = (picks[i] & ~_POSITION) | start
        offsets[i + 1] = total


@kernel
def _gather_spans(
    bases: HostArray, width: int, starts: HostArray, offsets: HostArray, out: int
) -> None:
    for i in range(len(starts)):
        later = min(i + _AHEAD, len(starts) - 1)
        later_size = (offsets[later + 1] - offsets[later]) * width
        prefetch_span(locate(bases, starts[later], width), later_size)
        size = (offsets[i + 1] - offsets[i]) * width
        copy(out + offsets[i] * width, locate(bases, starts[i], width), size)


def locate_each(bases: HostArray, picks: HostArray, width: int) -> HostArray:
    """For stand-ins: the address of each pick."""
    picks = picks.astype(np.int64, copy=False)
    addresses: HostArray = bases[picks >> PART_SHIFT] + (picks & _POSITION) * width
    return addresses


@stand_in(_gather_items)
def _gather_items_in_numpy(bases: HostArray, width: int, picks: HostArray, out: int) -> None:
    copy_items(out, locate_each(bases, picks, width), width)


@stand_in(_find_spans)
def _find_spans_in_numpy(
    bases: HostArray, picks: HostArray, starts: HostArray, offsets: HostArray
) -> None:
    bounds = np.empty((len(picks), 2), np.int64)
    copy_items(address(bounds), locate_each(bases, picks, 8), 16)
    starts[:] = picks.astype(np.int64) & ~_POSITION | bounds[:, 0]
    offsets[0], offsets[1:] = 0, np.cumsum(bounds[:, 1] - bounds[:, 0])


@stand_in(_gather_spans)
def _gather_spans_in_numpy(
    bases: HostArray, width: int, starts: HostArray, offsets: HostArray, out: int
) -> None:
    _gather_items_in_numpy(bases, width, expand_spans(starts, offsets), out)
