"""The values that a request has for one column, as the data set would have given them."""

import datetime
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.cast import cast
from merlin.loader.arrow.fields import Field, fields_of, innermost_type, is_list, is_plain, is_text
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.arrow.nested import map_values
from merlin.loader.arrow.times import spells_time
from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.leaves import leaf, owned
from merlin.loader.columns.nesting import nesting_of
from merlin.loader.dataset.to_column import decode
from merlin.loader.request.inputs import Input
from merlin.loader.sources.frames import holds_objects, to_arrow


def from_python(each: Input, values: list[Any]) -> ScalarColumn | None:
    """A short cut for plain numbers and strings, or None. Arrow takes ten times as long."""
    types, spec = set(map(type, values)), each.spec
    if not (types and types <= each.quick_types):
        return None
    if str in each.quick_types:
        if spec.cells and "" in values:
            return None
        return leaf(from_arrow(pa.array(values, spec.kind), spec.fill))
    valid = None
    if NoneType in types:
        valid = np.array([value is not None for value in values])
        values = [0 if value is None else value for value in values]
    if (ends := each.number_range) and not (ends[0] <= min(values) and max(values) <= ends[1]):
        return None
    try:
        if each.nan_is_null and (total := sum(values)) != total:
            return None
        data = np.array(values, spec.dtype)
    except OverflowError:
        return None
    if valid is not None and (spec.fill is not None or spec.dtype.kind == "f"):
        data[~valid] = np.nan if spec.fill is None else spec.fill
    return ScalarColumn.unchecked(data, valid)


def as_arrow(each: Input, values: Any) -> pa.Array:
    """A sequence of any library, whose items are rows or else the items of one row."""
    if isinstance(values, set | frozenset):
        raise TypeError("A set has no order. Send a list.")
    if is_python := holds_objects(values):
        _check_form(each, values)
        if isinstance(values, list | tuple | np.ndarray) and getattr(values, "ndim", 1) == 1:
            values = [None if _is_missing(each, value) else value for value in values]
    array = to_arrow(values)
    if not is_plain(array.type):
        table = pa.table({"": array})
        if "" not in (fields := fields_of(table.schema)):
            raise TypeError(f"It holds numbers, strings or lists of them, but got {array.type}.")
        array = flat_table(table, fields, [""])[""]
    if isinstance(array, pa.ChunkedArray):
        array = pa.concat_arrays(array.chunks or [pa.nulls(0, array.type)])
    if is_python and getattr(innermost_type(array.type), "unit", None) == "us":
        return _exact_times(each, values, array)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def as_column(each: Input, rows: pa.Array) -> Column:
    cells, axes = each.spec.cells, axes_of(rows.type)
    if cells and is_text(rows.type) and (cells.list_sep or not each.row_axes):
        rows = _parsed(each, lambda kind: cells.convert(rows, kind, each.name))
    elif axes > each.row_axes or (axes < each.row_axes and not holds_only_nulls(rows.type)):
        raise _wrong_shape(each, str(rows.type))
    return owned(decode(each.spec, map_values(rows, partial(_as_stored, each))))


def axes_of(kind: pa.DataType) -> int:
    return 1 + axes_of(kind.value_type) if is_list(kind) else 0


def holds_only_nulls(kind: pa.DataType) -> bool:
    return bool(pa.types.is_null(innermost_type(kind)))


def _check_form(each: Input, values: Any) -> None:
    """Arrow would take time and memory to find a type for whatever it is given."""
    levels, has_dicts, _ = nesting_of(values, each.row_axes + 1)
    if has_dicts:
        raise TypeError("It holds numbers, strings or lists of them, but got a struct.")
    if levels > each.row_axes + 1:
        raise _wrong_shape(each, f"nested deeper than its limit of {each.row_axes}")


def _wrong_shape(each: Input, found: str) -> ValueError:
    return ValueError(
        f"Its rows must have the shape {each.spec.shape[1:]}, where None is any length, but they "
        f"are {found}."
    )


def _is_missing(each: Input, value: Any) -> bool:
    """The records of a pandas frame have NaN, NaT and NA for nulls."""
    if type(value) is float:
        return value != value and (each.nan_is_null or each.spec.dtype.kind != "f")
    return type(value).__name__ in ("NaTType", "NAType")


def _exact_times(each: Input, values: Any, array: pa.Array) -> pa.Array:
    """Arrow gives Python's times microseconds, and all of them the zone of the first."""
    kind, axes, items = innermost_type(array.type), axes_of(array.type), values
    for _ in range(axes):
        items = chain.from_iterable(filter(lambda row: hasattr(row, "__len__"), items))
    own = [one for one in items if isinstance(one, datetime.datetime | datetime.timedelta)]
    if len({getattr(one, "tzinfo", None) is None for one in own if one == one}) > 1:
        raise ValueError("Some of its times have a zone, and some have none. Give them all one.")
    stored = each.spec.stored.arrow_type
    if kind.id != stored.id or stored.unit != "ns" or not own:  # NumPy's have their own unit.
        return array
    finest = pa.timestamp("ns", kind.tz) if pa.types.is_timestamp(kind) else stored
    return pa.array(values, Field(finest, (None,) * (axes + 1)).column_type(), from_pandas=True)


def _as_stored(each: Input, values: pa.Array) -> pa.Array:
    """Do to values what storing them would have done. The decoder does the rest."""
    kind, stored, cells = values.type, each.spec.stored.arrow_type, each.spec.cells
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    is_spelled = (
        cells and cells.time_format and is_number and spells_time(values, cells.time_format)
    )
    if cells and (is_spelled or (is_text(kind) and each.row_axes)):
        return _parsed(each, lambda to: cells.parse(values.cast(pa.string()), to, each.name))
    if is_text(kind):
        return _parsed(each, partial(cast, values)) if pa.types.is_timestamp(stored) else values
    if cells and is_number and cells.null_values:
        values = pc.if_else(cells.blanked(values.cast(pa.string())).is_valid(), values, None)
    is_printed = cells and is_text(stored) and pa.types.is_floating(kind)
    if is_printed and _without_nan(values).null_count < len(values):
        raise ValueError(
            "It held text in training, but got floats, which do not say how they were written: "
            "1.1 may be '1.10'. Send strings."
        )
    if pa.types.is_temporal(kind):
        return _as_stored_times(each, values)
    if is_number and pa.types.is_floating(stored):
        wide = values if pa.types.is_floating(kind) else values.cast(pa.float64(), safe=False)
        return cast(_without_nan(wide) if each.nan_is_null else wide, stored)
    if pa.types.is_integer(kind):
        each.check_unit(values)
        if pa.types.is_temporal(stored):  # Arrow takes only integers of the same width.
            return cast(values, pa.int32() if stored.bit_width == 32 else pa.int64())
    elif is_number and kind != pa.float16():
        largest = pc.max(pc.abs(values)).as_py() or 0
        if pa.types.is_integer(stored) and largest >= 2 ** (53 if kind == pa.float64() else 24):
            raise ValueError(
                f"It held integers in training, but got floats as large as {largest}, which "
                "may have been rounded. Send integers; in pandas, as the type 'Int64'."
            )
        return _without_nan(values)
    return values


def _as_stored_times(each: Input, times: pa.Array) -> pa.Array:
    kind, stored = times.type, each.spec.stored.arrow_type
    if not pa.types.is_temporal(stored):
        raise ValueError(
            f"It held {'text' if is_text(stored) else stored} in training, but got times."
        )
    if getattr(kind, "tz", None) and not each.spec.zone:
        raise ValueError(
            f"Its times had no zone in training, but these are in {kind.tz}. Send them without "
            "one, as the clocks of the training data showed them."
        )
    if kind.id != stored.id:
        return times
    # A clock is finer than most stored times. The decoder deals with the zone.
    coarse = pa.timestamp(stored.unit, kind.tz) if pa.types.is_timestamp(kind) else stored
    return times.cast(options=pc.CastOptions(coarse, allow_time_truncate=True))


def _parsed(each: Input, parse: Callable[[pa.DataType], pa.Array]) -> pa.Array:
    """Text as the stored type. Arrow must be told whether times have a zone."""
    stored = each.spec.stored.arrow_type
    try:
        return parse(stored)
    except ValueError:
        if not getattr(stored, "tz", None):
            raise
    return parse(pa.timestamp(stored.unit))


def _without_nan(floats: pa.Array) -> pa.Array:
    wide = floats.cast(pa.float32()) if floats.type == pa.float16() else floats
    return pc.if_else(pc.is_nan(wide), None, wide)
