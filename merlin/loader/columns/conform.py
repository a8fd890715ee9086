"""Gives a column the type and the shape that its schema declares."""

import numpy as np

from merlin.loader import arrays
from merlin.loader.columns.backends import backend_of
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.convert import DType, all_null, convert, nulls_like
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest, valid_values
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.shapes import Shape, held_shape


def conform(column: Column, schema: ColumnSchema) -> Column:
    """A host column of a request, as a `Dataset` would have read it."""
    if schema.dtype is None:
        return column
    name, shape, levels = schema.name, schema.shape, all_offsets(column)
    try:
        values = _with_dtype(leaf(column), schema.dtype)
    except ValueError as error:
        raise ValueError(f"Column {name!r} has {error}. Send values of that type.") from None
    if (missing := len(shape) - len(column.shape)) > 0 and all_null(values):
        # A null list is an empty one.
        levels += [np.zeros(1 if level else len(values) + 1, np.int64) for level in range(missing)]
        values = values[:0]
    try:
        return reshape(nest(values, levels), shape)
    except ValueError:
        raise ValueError(
            f"Column {name!r} must be {schema.dtype} of shape {shape}, as in the schema; "
            f"got {column!r}."
        ) from None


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


def _with_dtype(values: ScalarColumn, dtype: DType) -> ScalarColumn:
    if values.dtype == dtype:
        return values
    if all_null(values):
        return nulls_like(values, dtype)
    # A request writes 16777217 where it means a float, so there an integer may round.
    result = convert(values, dtype, exact=dtype.kind != "f")
    if dtype.kind == "f" != values.dtype.kind and (valid := valid_values(values)) is not None:
        result.numbers[~valid] = np.nan
    return result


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
