"""Cuts lists, and gives a column the shape that its schema declares."""

from collections.abc import Sequence

import numpy as np

from merlin.loader import arrays
from merlin.loader.columns.backends import HOST, backend_of
from merlin.loader.columns.column import Column
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema.shapes import Shape, held_shape


def newest(column: Column, length: int | None) -> Column:
    """The last `length` items of each list, on the host."""
    if length is None or (offsets := column.offsets) is None:
        return column
    starts = np.maximum(offsets[:-1], offsets[1:] - length)
    return column if (starts == offsets[:-1]).all() else cut_lists(column, starts, offsets[1:])


def cut_lists(lists: Column, starts: HostArray, stops: HostArray) -> Column:
    """Of each list, the items between two offsets. They are every other part of finer lists."""
    bounds = np.empty(2 * len(lists) + 1, np.int64)
    bounds[:-1:2], bounds[1::2], bounds[-1] = starts, stops, lists.offsets[-1]
    parts = nest(leaf(lists), [bounds, *all_offsets(lists)[1:]])
    return HOST.take(parts, np.arange(0, 2 * len(lists), 2))


def valid_spans(levels: Sequence[HostArray], valid: HostArray) -> tuple[HostArray, HostArray]:
    """The starts and stops of the outermost lists, less what is not valid at either end of each.

    `levels` are their offsets at every depth, and `valid` has a flag for each innermost value.
    """
    counts = np.append(0, valid.cumsum())
    for offsets in reversed(levels[1:]):
        counts = counts[offsets]  # In the end, the valid values before each outermost item.
    starts, stops = levels[0][:-1], levels[0][1:]
    stops = np.maximum(np.searchsorted(counts, counts[stops]), starts)
    return np.minimum(np.searchsorted(counts, counts[starts], "right") - 1, stops), stops


def reshape(column: Column, shape: Shape) -> Column:
    """`column`, on the host or a device, dense where `shape` has a size and ragged elsewhere."""
    if column.shape[1:] == shape[1:]:
        return column
    if len(column.shape) != len(shape):
        raise ValueError(f"The schema declares the shape {shape}, but the data is {column.shape}.")
    backend = backend_of(column)
    column = backend.as_lists(column, len(shape) - 1)
    levels, ragged = all_offsets(column), held_shape(shape).count(None) - 1
    with backend.active() as xp:
        for axis, (offsets, size) in enumerate(zip(levels, shape[1:], strict=True)):
            if size is not None and xp.any(offsets[1:] - offsets[:-1] != size):
                raise _wrong_length(column.cpu(), axis, shape)
        sizes = [size for size in shape[ragged + 1 :] if size is not None]
        rows = levels[ragged].shape[0] - 1 if sizes else len(leaf(column))
        values = map_arrays(leaf(column), lambda array: arrays.reshape(array, (rows, *sizes)))
    return nest(values, levels[:ragged])


def _wrong_length(column: Column, axis: int, shape: Shape) -> ValueError:
    *outer, offsets = all_offsets(column)[: axis + 1]
    lengths = np.diff(offsets)
    row = position = int((lengths != shape[axis + 1]).argmax())
    for level in reversed(outer):
        row = int(np.searchsorted(level, row, side="right")) - 1
    return ValueError(
        f"Row {row} has a list of {lengths[position]} values, but the schema declares the shape "
        f"{shape}. Declare that axis as None and use Padding, or mend the row."
    )
