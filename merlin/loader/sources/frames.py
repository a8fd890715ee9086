"""Data frames and dicts of arrays as Arrow tables."""

import datetime
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader import arrays
from merlin.loader.arrow.fields import innermost_type
from merlin.loader.arrow.flatten import column_array, nested_array
from merlin.loader.columns import Column
from merlin.loader.columns.flat import unflatten
from merlin.loader.columns.nesting import check_nesting

Converted = tuple[pa.Table, dict[str, str]]
_REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_FIRST_ROWS = 16
_PLAIN = {pa.bool_(), pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.string()}


def from_pandas(frame: Any) -> Converted:
    """The table, and why any other columns are not in it. A named index counts as columns.

    A cuDF frame will do too. Its own `to_arrow` would make a column of an index without a name.
    """
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    indexes = [(name, frame.index.get_level_values(name)) for name in levels]
    return _convert([*frame.items(), *indexes], len(frame))


def from_polars(frame: Any) -> Converted:
    return _convert(((series.name, series) for series in frame.iter_columns()), len(frame))


def from_mapping(columns: Mapping[Any, Any]) -> Converted:
    entries = unflatten({str(name): values for name, values in columns.items()})
    lengths = {}
    for name, values in entries.items():
        shape = getattr(values, "shape", None)
        unordered = isinstance(values, Mapping | set | frozenset)
        if (
            unordered
            or isinstance(values, str | bytes)
            or shape == ()
            or not hasattr(values, "__len__")
        ):
            raise TypeError(
                f"Column {name!r} must be an array or a list, got {reprlib.repr(values)}."
            )
        lengths[len(values)] = name
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {rows}" for rows, name in lengths.items())
        raise ValueError(f"Every column must have the same number of rows: {found}.")
    return _convert(entries.items(), next(iter(lengths), 0))


def _convert(columns: Iterable[tuple[Any, Any]], rows: int) -> Converted:
    names, converted, problems = [], [], {}
    for name, values in columns:
        try:
            converted.append(to_arrow(values))
            names.append(str(name))
        except _REFUSALS as error:
            problems[str(name)] = f"its values are not all numbers, strings or lists ({error})"
    if not names:
        return pa.table({"rows": pa.nulls(rows)}).select([]), problems
    return pa.Table.from_arrays(converted, names), problems


def to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, Column):
        return column_array(values.cpu())
    if hasattr(values, "to_arrow"):
        if str(getattr(values, "dtype", "")) == "Object":  # Polars would give their addresses.
            return _from_objects(values.to_list())
        return values.to_arrow()
    if hasattr(values, "sparse"):
        values = values.sparse.to_dense()
    if not isinstance(values, np.ndarray) and arrays.library_of(values):
        values = arrays.to_numpy(values)
    if isinstance(values, np.ndarray):
        return _from_numpy(values)
    return _from_objects(values)


def holds_objects(values: Any) -> bool:
    """Whether a sequence holds Python's own values, for which Arrow must find a type."""
    return isinstance(values, list | tuple) or getattr(values, "dtype", None) is np.dtype(object)


def _from_numpy(values: Any) -> pa.Array:
    flat = values.reshape(-1) if np.ma.isMaskedArray(values) else np.asarray(values).reshape(-1)
    if flat.dtype.kind in "OUST":
        items = _from_objects(flat.astype(object, copy=False))
    else:
        items = pa.array(flat.astype(_arrow_dtype(flat.dtype), copy=False))
    return nested_array(items, len(values), values.shape[1:])


def _arrow_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Arrow has no times that count minutes, hours, weeks, months or years."""
    unit = np.datetime_data(dtype)[0] if dtype.kind in "mM" else None
    if dtype.kind == "M" and unit in ("W", "M", "Y"):
        return np.dtype("M8[D]")
    if unit in ("m", "h") or (dtype.kind == "m" and unit in ("D", "W")):
        return np.dtype(f"{dtype.kind}8[s]")
    return dtype.newbyteorder("=")


def _from_objects(values: Any) -> pa.Array:
    objects = values if holds_objects(values) else ()
    if len(objects) > 4 * _FIRST_ROWS and (array := _typed_by_first_rows(objects)) is not None:
        return array
    nesting = check_nesting(objects)
    if nesting.levels == 1 and nesting.innermost in ({np.datetime64}, {np.timedelta64}):
        # Arrow takes these only if all have one unit, and one that it knows.
        return _from_numpy(np.array(list(values), next(iter(nesting.innermost))))
    try:
        return _checked_dates(pa.array(values, nesting.arrow_type), values)
    except OverflowError:
        return pa.array(values, _unsigned(pa.infer_type(values)))
    except pa.ArrowInvalid:
        cells = list(values)
        if not all(isinstance(cell, np.ndarray) and cell.ndim > 1 for cell in cells):
            raise
    # Arrow does not take cells of several axes. As with any list in a cell, the first is ragged.
    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int64)
    return pa.LargeListArray.from_arrays(offsets, _from_numpy(np.concatenate(cells)))


def _typed_by_first_rows(values: Any) -> pa.Array | None:
    """Numbers, strings or lists of them, if all have the type of the first few.

    Arrow goes no deeper than a type that it is given, so rows that fit need no check of their
    nesting. It is lax with that type, though, and is then asked which it would have found.
    """
    is_pandas = not isinstance(values, list | tuple | np.ndarray)
    rows = np.asarray(values) if is_pandas else values
    check_nesting(rows[:_FIRST_ROWS])
    with suppress(*_REFUSALS):
        kind = pa.infer_type(rows[:_FIRST_ROWS], from_pandas=is_pandas)
        if innermost_type(kind) in _PLAIN:
            array = pa.array(rows, kind, from_pandas=is_pandas)
            return array if pa.infer_type(rows, from_pandas=is_pandas) == kind else None
    return None


def _checked_dates(array: pa.Array, values: Any) -> pa.Array:
    """Arrow cuts times down to days if a date comes first."""
    guessed = array.type == pa.date32() and getattr(values, "dtype", object) == np.dtype(object)
    if guessed and datetime.datetime in set(map(type, values)):
        raise TypeError("dates and times are mixed")
    return array


def _unsigned(kind: pa.DataType) -> pa.DataType:
    return pa.large_list(_unsigned(kind.value_type)) if pa.types.is_list(kind) else pa.uint64()
