"""Finds values among constants, by a hash table or by bisection."""

import numpy as np
import pyarrow as pa

from merlin.loader.export.shaping import broadcast_to, reduced, take_from, with_axes
from merlin.loader.export.tensor import INT64, UINT64, Tensor, constant, where
from merlin.loader.kernels.memory import HostArray

_FEW = 16
"""Up to here, comparing with every boundary takes less time than the nodes of a search."""


def look_up(
    ids: Tensor, known: HostArray | pa.Array, results: HostArray, default: int, most_hashed: int
) -> Tensor:
    """`results[i]` for the id `known[i]`, and `default` for any other, as int64.

    A hash table lies within the graph's own 2 GB. More integers than `most_hashed` are searched
    instead, in arrays that can be stored beside it.
    """
    results = results.astype(INT64)
    if isinstance(known, np.ndarray) and len(known):
        is_mixed = (ids.dtype == UINT64) != (known.dtype == UINT64)
        known, ids = known.astype(INT64), ids.viewed_as(INT64)
        if is_mixed:  # The same bits are negative here and huge there.
            known, results = known[known >= 0], results[known >= 0]
    if not len(known):
        return broadcast_to(constant(default), ids.shape)
    if isinstance(known, np.ndarray) and len(known) > most_hashed:
        order = np.argsort(known)
        places = count_reached(known := known[order], ids) - 1
        return where(take_from(known, places) == ids, take_from(results[order], places), default)
    table = {"keys_tensor": known, "values_tensor": results, "default_tensor": np.array([default])}
    return Tensor("LabelEncoder", [ids], INT64, ids.shape, **table)


def count_reached(boundaries: HostArray, x: Tensor) -> Tensor:
    """How many of some ascending boundaries are at or below each value."""
    if not (size := len(boundaries)):
        return broadcast_to(constant(0), x.shape)
    if size <= _FEW:
        return reduced("Sum", with_axes(x, x.ndim + 1) >= boundaries, x.ndim)
    # The answer is within `size` of `first`, and halving takes the same steps for every value.
    first = constant(0)
    while size > 1:
        middle = first + size // 2
        first, size = where(take_from(boundaries, middle) <= x, middle, first), size - size // 2
    return where(take_from(boundaries, first) <= x, first + 1, first)
