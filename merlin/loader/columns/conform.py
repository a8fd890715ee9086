"""Gives a column of a request the type and shape that a loader would have read it in."""

import numpy as np

from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.convert import DType, convert, is_vacant, nulls_like
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.columns.padding import as_lists
from merlin.loader.schema import ColumnSchema


def conform(column: Column, schema: ColumnSchema | None) -> Column:
    if schema is None or schema.dtype is None:
        return column
    values = _with_dtype(leaf(column), schema.dtype, schema.name)
    result = None if values is None else _with_shape(nest(values, all_offsets(column)), schema)
    if result is None:
        raise ValueError(
            f"Column {schema.name!r} must be {schema.dtype} of shape {schema.shape}, as in the "
            f"schema; got {column!r}."
        )
    return result


def _with_dtype(values: ScalarColumn, dtype: DType, name: str) -> ScalarColumn | None:
    if values.dtype == dtype:
        return values
    if is_vacant(values):
        return nulls_like(values, dtype)
    if "O" in (values.dtype.kind, dtype.kind):
        return None
    result, valid = convert(values, dtype, name), valid_values(values)
    if dtype.kind != "f":
        changed = result.values != values.values
        return None if (changed if valid is None else changed & valid).any() else result
    if valid is not None and values.dtype.kind != "f":
        result.values[~valid] = np.nan
    return result


def _with_shape(column: Column, schema: ColumnSchema) -> Column | None:
    """Nested Python lists arrive ragged and arrays dense, whichever the schema has."""
    depth, axes = schema.shape[1:].count(None), len(schema.shape)
    if len(column.shape) < axes and is_vacant(leaf(column)):  # A null list is an empty one.
        column = _emptied(column, axes - len(column.shape))
    if len(column.shape) != axes:
        return None
    column = as_lists(column, depth)
    values, levels = leaf(column), all_offsets(column)
    while len(levels) > depth:
        size, lengths = schema.shape[len(levels)] or 0, np.diff(levels.pop())
        if (lengths != size).any():
            return None
        shape, valid = (len(lengths), size, *values.shape[1:]), valid_values(values)
        values = ScalarColumn._of(
            values._data.reshape(shape), None if valid is None else valid.reshape(shape)
        )
    return nest(values, levels) if values.shape[1:] == schema.shape[depth + 1 :] else None


def _emptied(column: Column, depth: int) -> Column:
    values = leaf(column)
    levels = [np.zeros(1 if level else len(values) + 1, np.int64) for level in range(depth)]
    return nest(values[:0], all_offsets(column) + levels)
