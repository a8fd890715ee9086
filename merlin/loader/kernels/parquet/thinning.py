"""Drops rows from decoded lists where they lie, which costs little if most rows stay."""

import numpy as np

from merlin.loader.kernels.compiler import kernel, move, stand_in
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.kernels.memory import HostArray, copy_items


@kernel
def keep_lists(values: int, valid: int, width: int, offsets: HostArray, rows: HostArray) -> int:
    """Move the lists `rows`, which rise, to the front. Returns the number of their items.

    `values` is the address of items of `width` bytes, and `valid` that of their flags, or 0.
    """
    total, first = 0, 0
    while first < len(rows):
        stop = first + 1
        while stop < len(rows) and rows[stop] == rows[stop - 1] + 1:
            stop += 1
        start, end = offsets[rows[first]], offsets[rows[stop - 1] + 1]
        if start != total:
            move(values + total * width, values + start * width, (end - start) * width)
            if valid:
                move(valid + total, valid + start, end - start)
        for row in range(first, stop):  # It overwrites no offset that a later row needs.
            offsets[row + 1] = offsets[rows[row] + 1] - start + total
        total, first = total + end - start, stop
    return total


@stand_in(keep_lists)
def _keep_in_numpy(values: int, valid: int, width: int, offsets: HostArray, rows: HostArray) -> int:
    starts = offsets[rows]
    offsets[1 : len(rows) + 1] = np.cumsum(offsets[rows + 1] - starts)
    items = expand_spans(starts, offsets[: len(rows) + 1])
    copy_items(values, values + items * width, width)
    copy_items(valid, valid + items, 1 if valid else 0)
    return len(items)
