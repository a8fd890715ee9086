"""Lists to rows of one length."""

from typing import NamedTuple

import numpy as np

from merlin.loader.kernels.compiler import copy, inline, kernel, prefetch, prefetch_span, stand_in
from merlin.loader.kernels.gather import PART_SHIFT, locate, locate_each
from merlin.loader.kernels.machine import load64
from merlin.loader.kernels.memory import HostArray, address, copy_items, empty, items_at, row_bytes

_AHEAD = 16
_SHORT_ROW_BYTES = 512


class Lists(NamedTuple):
    """Lists in several parts, for picks to name. See `kernels.gather`."""

    bounds: HostArray  # For each part, the address of its first list's int64 start and stop.
    step: int  # The bytes from there to the next list's.
    bases: HostArray
    like: HostArray


class Pad(NamedTuple):
    """To `size` items. `left` puts the filling first; `last` keeps the end of a long list."""

    size: int
    fill: object
    left: bool
    last: bool


def pad_lists(
    values: HostArray, offsets: HostArray, size: int, fill: object, *, left: bool, last: bool
) -> tuple[HostArray, HostArray]:
    """Each list as `size` items, and a `(rows, size)` mask of those that came from the list."""
    if offsets[0] < 0 or offsets[-1] > len(values) or (offsets[1:] < offsets[:-1]).any():
        raise IndexError("A list's offsets lie outside its values.")
    values, offsets = np.ascontiguousarray(values), np.ascontiguousarray(offsets, np.int64)
    lists = Lists(np.array([address(offsets)]), 8, np.array([address(values)]), values)
    return pad_picked(lists, np.arange(len(offsets) - 1), Pad(size, fill, left, last))


def pad_picked(lists: Lists, picks: HostArray, pad: Pad) -> tuple[HostArray, HostArray]:
    """As `pad_lists`, for the picked lists. Trusts them."""
    (bounds, step, bases, like), (size, fill, left, last) = lists, pad
    filler = np.full((size, *like.shape[1:]), fill, like.dtype)
    out = empty((len(picks), *filler.shape), like.dtype)
    mask = empty(out.shape[:2], np.bool_)
    edges = np.zeros(3 * size, bool)  # Every row of the mask is a slice of this.
    edges[size : 2 * size] = True
    source, patterns = (bounds, step, bases, row_bytes(like)), (address(filler), address(edges))
    _pad(*source, picks, size, *patterns, left, last, address(out), address(mask))
    return out, mask


@kernel
def _pad(
    bounds: HostArray,
    step: int,
    bases: HostArray,
    width: int,
    picks: HostArray,
    size: int,
    filler: int,
    edges: int,
    left: bool,
    last: bool,
    out: int,
    mask: int,
) -> None:
    """A list's bounds are fetched, and then its items, while earlier rows are written."""
    final, row_size = len(picks) - 1, size * width
    for row in range(len(picks)):
        prefetch(locate(bounds, picks[min(row + 2 * _AHEAD, final)], step))
        later = picks[min(row + _AHEAD, final)]
        source, count = _kept(bounds, step, bases, width, later, size, last)
        prefetch_span(source, count * width)
        source, count = _kept(bounds, step, bases, width, picks[row], size, last)
        to, taken = out + row * row_size, count * width
        # Filling all of a short row costs less than a second copy of unpredictable length.
        spared = taken * (row_size > _SHORT_ROW_BYTES)
        copy(to + (0 if left else spared), filler, row_size - spared)
        copy(to + (row_size - taken if left else 0), source, taken)
        copy(mask + row * size, edges + (count if left else 2 * size - count), size)


@inline
def _kept(
    bounds: HostArray, step: int, bases: HostArray, width: int, pick: int, size: int, last: bool
) -> tuple[int, int]:
    """The address of the first item that a list keeps, and how many it keeps."""
    at = locate(bounds, pick, step)
    start, stop = load64(at), load64(at + 8)
    count = min(stop - start, size)
    return bases[pick >> PART_SHIFT] + (stop - count if last else start) * width, count


@stand_in(_pad)
def _pad_in_numpy(
    bounds: HostArray,
    step: int,
    bases: HostArray,
    width: int,
    picks: HostArray,
    size: int,
    filler: int,
    left: bool,
    last: bool,
    out: int,
    mask: int,
) -> None:
    spans = np.empty((len(picks), 2), np.int64)
    copy_items(address(spans), locate_each(bounds, picks, step), 16)
    starts, stops = spans[:, :1], spans[:, 1:]
    counts = np.minimum(stops - starts, size)
    items = np.arange(size) - (size - counts) * left  # Counted from the first that is kept.
    is_item = (items >= 0) & (items < counts)
    firsts = bases[picks >> PART_SHIFT, None] + (stops - counts if last else starts) * width
    copy_items(out, np.where(is_item, firsts + items * width, filler).ravel(), width)
    items_at(mask, is_item.size, 1).view(bool)[:] = is_item.ravel()


def pad_offsets(
    offsets: HostArray, firsts: HostArray, counts: HostArray, size: int, added: HostArray
) -> HostArray:
    """The offsets of batches of `size` lists: `counts[i]` from the list `firsts[i]` on, and then
    new ones that share `added[i]` items evenly. Trusts them all."""
    out = empty((len(firsts) * size + 1,), np.int64)
    _pad_offsets(np.require(offsets, np.int64, ["C", "W"]), firsts, counts, size, added, out)
    return out


@kernel
def _pad_offsets(
    offsets: HostArray,
    firsts: HostArray,
    counts: HostArray,
    size: int,
    added: HostArray,
    out: HostArray,
) -> None:
    out[0] = 0
    for batch, count in enumerate(counts):
        old, new = offsets[firsts[batch] :], out[batch * size :]
        shift = new[0] - old[0]
        for row in range(count + 1):
            new[row] = old[row] + shift
        each, spare = divmod(added[batch], max(1, size - count))
        new, end = new[count:], new[count]
        for row in range(size - count + 1):
            new[row] = end + row * each + min(row, spare)


@stand_in(_pad_offsets)
def _pad_offsets_in_numpy(
    offsets: HostArray,
    firsts: HostArray,
    counts: HostArray,
    size: int,
    added: HostArray,
    out: HostArray,
) -> None:
    each, spare = np.divmod(added, np.maximum(1, size - counts))
    beyond = np.arange(size) - counts[:, None]
    lengths = each[:, None] + (beyond < spare[:, None])
    lengths[beyond < 0] = np.diff(offsets)[(firsts[:, None] + np.arange(size))[beyond < 0]]
    out[0], out[1:] = 0, lengths.cumsum()
