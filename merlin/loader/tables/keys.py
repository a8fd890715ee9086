"""From a column of ids to the shapes that a table is asked for."""

import math

import numpy as np

from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.columns.padding import pad_column
from merlin.loader.kernels.lookup import ABSENT
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.table import Bags, bag_divisors


def as_bags(
    rows: HostArray, levels: list[HostArray], weights: HostArray | None, combiner: str
) -> Bags:
    """Bags along the last axis of the ids, be it ragged or dense. A scalar is a bag of one."""
    if rows.ndim == 1 and levels:
        offsets, shape = levels[-1], (len(levels[-1]) - 1,)
    else:
        *axes, size = rows.shape if rows.ndim > 1 else (len(rows), 1)
        offsets, shape = np.arange(math.prod(axes) + 1) * size, tuple(axes)
    rows, weights = rows.ravel(), None if weights is None else weights.ravel()
    return Bags(rows, offsets, shape, weights, bag_divisors(combiner, rows, offsets, weights))


def weights_of(rows: HostArray, levels: list[HostArray], column: Column, name: str) -> HostArray:
    """The weight of each id, from `column`: 0 where either is not valid."""
    weights, offsets = leaf(column).values, all_offsets(column)
    if weights.shape != rows.shape or not all(map(np.array_equal, offsets, levels)):
        raise uneven_weights(name)
    valid = valid_values(column)
    return np.where((rows != ABSENT) if valid is None else (rows != ABSENT) & valid, weights, 0)


def uneven_weights(name: str) -> ValueError:
    return ValueError(
        f"The lists in column {name!r} and the lists of ids differ in length. "
        "Each id needs one weight."
    )


def first_ids(key: Column, length: int) -> Column:
    """`(rows, length)`: each list's first ids, then some that are not valid."""
    if isinstance(key, ScalarColumn):
        rows, size = key._data.shape
        valid = valid_values(key)
        flat = ScalarColumn._of(
            key._data.reshape((rows * size,)), None if valid is None else valid.ravel()
        )
        key = nest(flat, [np.arange(rows + 1) * size])
    return pad_column(key, length)
