"""Lists to rows of one length."""

import numpy as np

from merlin.loader.kernels.compiler import copy, kernel
from merlin.loader.kernels.memory import HostArray, address, empty, row_bytes


def pad_lists(
    values: HostArray, offsets: HostArray, size: int, fill: object, *, left: bool, last: bool
) -> tuple[HostArray, HostArray]:
    """Each list as `size` items, and a `(rows, size)` mask of those that came from the list.

    `left` puts the filling first; `last` keeps the end of a long list.
    """
    values = np.ascontiguousarray(values)
    filler = np.full((size, *values.shape[1:]), fill, values.dtype)
    out = empty((len(offsets) - 1, *filler.shape), values.dtype)
    mask = empty(out.shape[:2], np.bool_)
    source = address(values), len(values), row_bytes(values)
    edges = np.repeat([False, True, False], size)  # Every row of the mask is a slice of this.
    patterns = address(filler), address(edges)
    _pad(*source, offsets, size, *patterns, left, last, address(out), address(mask))
    return out, mask


@kernel
def _pad(
    source: int,
    source_rows: int,
    width: int,
    offsets: HostArray,
    size: int,
    filler: int,
    edges: int,
    left: bool,
    last: bool,
    out: int,
    mask: int,
) -> None:
    for row in range(len(offsets) - 1):
        if not 0 <= offsets[row] <= offsets[row + 1] <= source_rows:
            raise IndexError("A list's offsets lie outside its values.")
        count = min(offsets[row + 1] - offsets[row], size)
        start = offsets[row + 1] - count if last else offsets[row]
        first = size - count if left else 0
        # Filling the whole row costs less than a second copy of unpredictable length.
        copy(out + row * size * width, filler, size * width)
        copy(out + (row * size + first) * width, source + start * width, count * width)
        copy(mask + row * size, edges + (count if left else 2 * size - count), size)
