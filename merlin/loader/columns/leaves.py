"""Work on a column's innermost values, however deeply its lists are nested."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from merlin.loader.arrays import Array, Strings, standard
from merlin.loader.columns.column import Column, ListColumn, ScalarColumn
from merlin.loader.schema import ColumnSchema


def leaf(column: Column) -> ScalarColumn:
    """The innermost values and their validity, as a column with one row per value."""
    while isinstance(column._data, Column):
        column = column._data
    return ScalarColumn._of(column._data, column._valid)


def all_offsets(column: Column) -> list[Array]:
    """The offsets of each level, outermost first."""
    levels = []
    while isinstance(column, ListColumn):
        levels.append(column._offsets)
        column = column._data
    return levels


def nest(inner: Column, levels: list[Array]) -> Column:
    """Put lists around the rows of `inner`: the inverse of `leaf` and `all_offsets`."""
    for offsets in reversed(levels):
        if isinstance(inner, ListColumn):
            inner = ListColumn._of(inner, None, offsets)
        else:
            inner = ListColumn._of(inner._data, inner._valid, offsets)
    return inner


def map_arrays(column: Column, function: Callable[[Array], Array]) -> Column:
    """Apply `function` to the values, the validity and every level of offsets."""
    inner = leaf(column)
    valid = None if inner._valid is None else function(inner._valid)
    levels = [function(offsets) for offsets in all_offsets(column)]
    return nest(ScalarColumn._of(function(inner._data), valid), levels)


def owned(column: Column) -> Column:
    """A copy of `column` that shares no writable memory with it."""
    return map_arrays(column, _copy)


def read_only(column: Column) -> Column:
    """A view of `column` whose arrays refuse to be written to."""
    return map_arrays(column, _read_only)


def _copy(array: Array) -> Array:
    if isinstance(array, np.ndarray | Strings):
        return array.copy()
    return standard.copy(array) if standard.owns(array) else array


def _read_only(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.setflags(write=False)
    elif standard.owns(array):  # It cannot be locked, so a write must reach only a copy.
        return standard.copy(array)
    return replace(array, writable=False) if isinstance(array, Strings) else array


def valid_values(column: Column) -> Array | None:
    """A host column's innermost `valid`, spread over every axis of the values."""
    inner = leaf(column)
    if inner._valid is None:
        return None
    extra_axes = (1,) * (len(inner._data.shape) - inner._valid.ndim)
    return np.broadcast_to(inner._valid.reshape(inner._valid.shape + extra_axes), inner._data.shape)


def describe(name: str, column: Column) -> ColumnSchema:
    """The schema that a host column shows by itself."""
    return ColumnSchema(name, dtype=column.dtype, shape=column.shape)
