"""Gives list columns the shape that their schema declares."""

import math

import numpy as np

from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.io.fields import held_shape
from merlin.loader.schema.column_schema import Shape


def reshape(column: Column, shape: Shape) -> Column:
    """`column` with the same number of axes, dense where `shape` has a size and else ragged."""
    inner, levels = leaf(column), all_offsets(column)
    count = len(inner)
    for size in inner._data.shape[1:]:
        levels.append(np.arange(count + 1) * size)
        count *= size
    for axis, (offsets, size) in enumerate(zip(levels, shape[1:], strict=True)):
        if size is not None and (wrong := np.diff(offsets) != size).any():
            position = int(wrong.argmax())
            length = offsets[position + 1] - offsets[position]
            for outer in reversed(levels[:axis]):
                position = int(np.searchsorted(outer, position, side="right")) - 1
            raise ValueError(
                f"Row {position} has a list of {length} values, but the schema declares the shape "
                f"{shape}. Declare that axis as None and use Padding, or mend the row."
            )
    ragged = held_shape(shape).count(None) - 1
    sizes = [size for size in shape[ragged + 1 :] if size is not None]
    rows = len(levels[ragged]) - 1 if sizes else math.prod(inner._data.shape)
    valid = valid_values(column)
    values = ScalarColumn._of(
        inner._data.reshape((rows, *sizes)), None if valid is None else valid.reshape(rows, *sizes)
    )
    return nest(values, levels[:ragged])
