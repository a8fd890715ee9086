"""Turns what users give a column into arrays that kernels can trust."""

from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.kernels.memory import HostArray


def as_array(values: Any) -> Array | Strings:
    """A framework array as it is, text as `Strings`, and anything else as a NumPy array."""
    if isinstance(values, Strings):
        return values
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError("Give a masked array as ScalarColumn(array.data, valid=~array.mask).")
    foreign = not isinstance(values, np.ndarray) and arrays.library_of(values)
    array = values if foreign else np.asarray(values)
    if not len(array.shape):
        raise ValueError(f"A column needs an axis of rows, got the single value {values!r}.")
    if foreign:
        return array
    if array.dtype.kind in "OUST":
        # NumPy's own string types drop trailing NULs and turn numbers into text.
        return Strings.from_numpy(np.asarray(values, object))
    if array.dtype == np.float64 and isinstance(values, list | tuple) and (array >= 2**63).any():
        return _large_integers(values, array)
    if array.dtype.kind in "mM":
        return array.view(np.int64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _large_integers(values: Any, rounded: HostArray) -> HostArray:
    """NumPy makes floats of a list that has integers on both sides of 2**63."""
    exact = np.asarray(values, object)
    if not all(isinstance(value, int | np.integer) for value in exact.flat):
        return rounded
    if rounded.min() < 0:
        raise ValueError(f"No integer type holds both {exact.min()} and {exact.max()}.")
    return exact.astype(np.uint64)


def as_offsets(offsets: Any, count: int | None) -> Array:
    """Offsets into `count` values. A tensor's are checked only when it comes to the host."""
    if arrays.library_of(offsets):
        return offsets
    bounds = np.asarray(offsets)
    if bounds.ndim != 1 or bounds.dtype.kind not in "iu" or len(bounds) == 0:
        raise ValueError(f"offsets must be a 1-D array of rows + 1 integers, got {bounds!r}.")
    bounds = np.ascontiguousarray(bounds, np.int64)
    if bounds[0] != 0 or bounds[-1] != count or (bounds[1:] < bounds[:-1]).any():
        raise ValueError(
            f"offsets must start at 0, never decrease and end at the number of values, {count}; "
            f"got {bounds}."
        )
    return bounds


def as_valid(valid: Any, data: Any) -> Array | None:
    if valid is None:
        return None
    if hasattr(data, "lengths"):
        raise ValueError("Only the innermost column of a list of lists takes valid=.")
    if not arrays.library_of(valid):
        valid = np.asarray(valid)
        if valid.dtype != bool and valid.size:
            raise TypeError(f"valid must be boolean, got {valid.dtype}.")
        valid = valid.astype(bool, copy=False)
    shape = tuple(valid.shape)
    if not shape or shape != tuple(data.shape)[: len(shape)]:
        raise ValueError(
            f"valid has shape {shape}, which does not cover the leading axes of values of shape "
            f"{tuple(data.shape)}. To change those axes, build a new column."
        )
    return valid


def as_rows(rows: Any, count: int) -> HostArray:
    """Positions among `count` rows, from integers (negative ones count from the end) or a mask."""
    given = arrays.to_numpy(rows)
    if given.dtype == bool and given.shape == (count,):
        return np.flatnonzero(given)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise IndexError(f"Rows are chosen by 1-D integers or a mask of {count}, got {given!r}.")
    if given.size and not -count <= int(given.min()) <= int(given.max()) < count:
        raise IndexError(f"Rows {given.min()} to {given.max()} are not all within {count} rows.")
    positions = given.astype(np.int64)
    return np.where(positions < 0, positions + count, positions)
