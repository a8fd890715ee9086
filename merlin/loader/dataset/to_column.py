"""Turns one stored column into what its spec promises."""

from functools import partial

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.cast import cast
from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.times import in_zone
from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.reshape import newest, reshape
from merlin.loader.sources.specs import ColumnSpec


def decode(spec: ColumnSpec, array: pa.Array | pa.ChunkedArray) -> Column:
    convert = partial(_convert, spec)
    if len(spec.shape) == 1:
        return from_arrow(array, spec.fill, convert)
    lists = from_arrow(_deepen(spec, array), spec.fill, convert)
    return reshape(newest(lists, spec.length), spec.shape)


def view(spec: ColumnSpec, array: pa.ChunkedArray) -> Column | None:
    """A short cut for numbers that need no work. Time spent here is time with the GIL."""
    if not spec.is_number or array.num_chunks != 1 or array.null_count:
        return None
    chunk, dtype = array.chunk(0), spec.dtype
    if chunk.type.id != spec.kind.id:
        return None
    start = chunk.offset * dtype.itemsize
    return ScalarColumn.unchecked(np.frombuffer(chunk.buffers()[1], dtype, len(chunk), start))


def empty_column(spec: ColumnSpec) -> Column:
    if spec.is_number:
        return ScalarColumn.unchecked(np.empty(0, spec.dtype))
    return decode(spec, pa.nulls(0))


def _convert(spec: ColumnSpec, values: pa.Array) -> pa.Array:
    if spec.fill is not None and values.null_count:
        spec.check_fill()  # One value for all columns need fit only where there are nulls.
    if values.type in (pa.string(), pa.large_string()):
        _check_text(values)
    if spec.zone and _lacks_zone(values.type) and pa.types.is_timestamp(spec.stored.arrow_type):
        values = in_zone(values, spec.zone)
    if values.type == spec.kind and not pa.types.is_decimal(spec.kind):
        return values
    if pa.types.is_temporal(spec.stored.arrow_type) and not spec.stored.conflict:
        values = cast(values, spec.stored.arrow_type)  # First to the unit of all files.
    return cast(values, spec.kind)


def _lacks_zone(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and kind.tz is None))


def _deepen(spec: ColumnSpec, array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A file with only nulls or empty lists in a column does not know how deep it is."""
    kind, depth = array.type, 1
    while kind.num_fields:
        kind, depth = kind.value_type, depth + 1
    if depth == len(spec.shape):
        return array
    shape = spec.shape if depth == 1 else (None,) * len(spec.shape)
    full = Field(spec.kind, shape).column_type()
    return pa.nulls(len(array), full) if depth == 1 else array.cast(full)


def _check_text(values: pa.Array) -> None:
    """Arrow's readers trust a file that calls its bytes text."""
    try:
        values.validate(full=True)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"The stored text is not UTF-8 ({error}). Write the column again as UTF-8 or as "
            "binary, or leave it out with columns=."
        ) from None
