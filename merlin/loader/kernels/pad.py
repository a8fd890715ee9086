"""Lists to rows of one length."""

from typing import NamedTuple

import numpy as np

from merlin.loader.kernels.compiler import copy, kernel, prefetch_span, stand_in
from merlin.loader.kernels.gather import locate, locate_each
from merlin.loader.kernels.memory import HostArray, address, copy_items, empty, items_at, row_bytes

_AHEAD = 16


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
    values = np.ascontiguousarray(values)
    bases = np.array([address(values)], np.int64)
    return pad_spans(bases, values, offsets[:-1], offsets, Pad(size, fill, left, last))


def pad_spans(
    bases: HostArray, like: HostArray, starts: HostArray, offsets: HostArray, pad: Pad
) -> tuple[HostArray, HostArray]:
    """As `pad_lists`, for the lists that `gather.find_spans` found. Trusts them."""
    size, fill, left, last = pad
    filler = np.full((size, *like.shape[1:]), fill, like.dtype)
    out = empty((len(starts), *filler.shape), like.dtype)
    mask = empty(out.shape[:2], np.bool_)
    edges = np.repeat([False, True, False], size)  # Every row of the mask is a slice of this.
    lists, patterns = (bases, row_bytes(like), starts, offsets), (address(filler), address(edges))
    _pad(*lists, size, *patterns, left, last, address(out), address(mask))
    return out, mask


@kernel
def _pad(
    bases: HostArray,
    width: int,
    starts: HostArray,
    offsets: HostArray,
    size: int,
    filler: int,
    edges: int,
    left: bool,
    last: bool,
    out: int,
    mask: int,
) -> None:
    for row in range(len(starts)):
        later = min(row + _AHEAD, len(starts) - 1)
        length = offsets[later + 1] - offsets[later]
        skipped = max(0, length - size) if last else 0
        prefetch_span(locate(bases, starts[later] + skipped, width), min(length, size) * width)
        length = offsets[row + 1] - offsets[row]
        count = min(length, size)
        source = locate(bases, starts[row] + (length - count if last else 0), width)
        first = size - count if left else 0
        # Filling the whole row costs less than a second copy of unpredictable length.
        copy(out + row * size * width, filler, size * width)
        copy(out + (row * size + first) * width, source, count * width)
        copy(mask + row * size, edges + (count if left else 2 * size - count), size)


@stand_in(_pad)
def _pad_in_numpy(
    bases: HostArray,
    width: int,
    starts: HostArray,
    offsets: HostArray,
    size: int,
    filler: int,
    left: bool,
    last: bool,
    out: int,
    mask: int,
) -> None:
    lengths = np.diff(offsets)[:, None]
    counts = np.minimum(lengths, size)
    items = np.arange(size) - (size - counts) * left  # Counted from the first that is kept.
    is_item = (items >= 0) & (items < counts)
    firsts = locate_each(bases, starts[:, None] + (lengths - counts) * last, width)
    copy_items(out, np.where(is_item, firsts + items * width, filler).ravel(), width)
    items_at(mask, is_item.size, 1).view(bool)[:] = is_item.ravel()
