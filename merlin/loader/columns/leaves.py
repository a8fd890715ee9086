"""Work on a column's innermost values, however deeply its lists are nested."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from merlin.loader.arrays import Array, Strings, Values, reshape
from merlin.loader.arrays.device import device_copy, device_of, is_device_array
from merlin.loader.columns.column import Column, ListColumn, ScalarColumn
from merlin.loader.schema import ColumnSchema


def leaf(column: Column) -> ScalarColumn:
    """The innermost values and their validity, as a column with one row per value."""
    if type(column) is ScalarColumn:  # Much quicker than asking an abstract class.
        return column
    while isinstance(column._data, Column):
        column = column._data
    return ScalarColumn.unchecked(column._data, column._valid)


def innermost(column: Column) -> Values:
    """`leaf(column).stored`, without making the column."""
    data = column._data
    while type(data) is not np.ndarray and isinstance(data, Column):
        data = data._data
    return data


def all_offsets(column: Column) -> list[Array]:
    """The offsets of each level, outermost first."""
    levels: list[Array] = []
    level: object = column
    while isinstance(level, ListColumn):
        levels.append(level._offsets)
        level = level._data
    return levels


def nest(inner: Column, levels: list[Array]) -> Column:
    """Put lists around the rows of `inner`: the inverse of `leaf` and `all_offsets`."""
    for offsets in reversed(levels):
        inner = ListColumn._around(inner, offsets)
    return inner


def map_arrays(column: Column, function: Callable[[Any], Any]) -> Column:
    """Apply `function` to the values, the validity and every level of offsets."""
    inner = leaf(column)
    valid = None if inner._valid is None else function(inner._valid)
    levels = [function(offsets) for offsets in all_offsets(column)]
    return nest(ScalarColumn.unchecked(function(inner._data), valid), levels)


def owned(column: Column) -> Column:
    """A copy of `column` that shares no writable memory with it."""
    return map_arrays(column, _copy)


def read_only(column: Column) -> Column:
    """A view of `column` whose arrays refuse to be written to."""
    return map_arrays(column, _read_only)


def _copy(array: Values) -> Values:
    if isinstance(array, np.ndarray | Strings):
        return array.copy()
    return device_copy(array) if is_device_array(array) else array


def _read_only(array: Values) -> Values:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.setflags(write=False)
    elif is_device_array(array):  # It cannot be locked, so a write must reach only a copy.
        return device_copy(array)
    return replace(array, writable=False) if isinstance(array, Strings) else array


def valid_values(column: Column) -> Array | None:
    """The innermost `valid`, spread over every axis of the values."""
    inner = leaf(column)
    return None if inner._valid is None else spread(inner._valid, inner._data.shape)


def spread(mask: Array, shape: tuple[int, ...]) -> Array:
    """A view of `mask`, which covers the leading axes of `shape`, over all of them."""
    extra_axes = (1,) * (len(shape) - mask.ndim)
    return device_of(mask).xp.broadcast_to(reshape(mask, (*mask.shape, *extra_axes)), shape)


def fits(column: Column, schema: ColumnSchema) -> bool:
    """Whether `schema` describes `column`, as far as it says anything."""
    if schema.dtype is None:
        return True
    shape = column.shape
    sizes = zip(schema.shape, shape, strict=False)
    same_shape = len(shape) == len(schema.shape) and all(a is None or a == b for a, b in sizes)
    return same_shape and column.dtype == schema.dtype


def describe(name: str, column: Column) -> ColumnSchema:
    """The schema that a host column shows by itself."""
    return ColumnSchema(name, dtype=column.dtype, shape=column.shape)
