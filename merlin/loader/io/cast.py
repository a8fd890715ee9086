"""Changes the type of innermost values, and refuses to lose any."""

from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.columns.arrow import from_arrow
from merlin.loader.io.fields import Field, is_text, numpy_dtype


def declared_kind(name: str, field: Field, dtype: np.dtype[Any]) -> pa.DataType:
    """The Arrow type to which a column is brought so that it has `dtype` in a batch."""
    if dtype == field.dtype and not (field.conflict or pa.types.is_null(field.kind)):
        return field.kind
    if dtype.kind == "O":
        return pa.large_string()
    try:
        return pa.from_numpy_dtype(dtype)
    except pa.ArrowException:
        raise TypeError(
            f"Column {name!r} cannot be read as {dtype}. Use a NumPy integer, float, bool or "
            "datetime64 type, or str."
        ) from None


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as `kind`, or a ValueError. Only a float that becomes a smaller float is rounded.

    Decimals become the numbers that stand for them, and text keeps its layout.
    """
    stored = array.type
    if pa.types.is_decimal(kind):
        kind = pa.from_numpy_dtype(numpy_dtype(kind))
    if stored == kind or (kind == pa.large_string() and stored == pa.string()):
        return array
    if pa.types.is_null(stored):
        return pa.nulls(len(array), kind)
    try:
        if pa.types.is_decimal(stored) and pa.types.is_floating(kind):
            # Arrow's direct cast can miss the nearest float.
            return cast(array.cast(pa.string()).cast(pa.float64()), kind)
        if is_text(stored) or is_text(kind) or pa.types.is_decimal(stored):
            return array.cast(kind)
        if pa.types.is_temporal(kind):
            times = array.cast(kind)
            if pa.types.is_timestamp(stored) and not times.cast(stored).equals(array):
                raise pa.ArrowInvalid("the time of day would be lost")
            return times
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(
            f"Values of type {stored} cannot be read as {kind}: {error}. "
            "Choose another type with dtypes=."
        ) from None
    return _cast_numbers(array, numpy_dtype(kind))


def _cast_numbers(array: pa.Array, dtype: np.dtype[Any]) -> pa.Array:
    column = from_arrow(array, 0)
    values = column.values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            lost = np.isinf(result) & ~np.isinf(values)
        else:
            lost = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
            if "f" in (values.dtype.kind, dtype.kind) and dtype.kind != "b":
                lost |= _overflows(values, result)
    if lost.any():
        raise ValueError(
            f"The {array.type} value {values[lost.argmax()]} cannot be read as {dtype} without "
            "changing it. Choose a wider type with dtypes=."
        )
    return pa.array(result, mask=None if column.valid is None else ~column.valid)


def _overflows(values: Any, result: Any) -> Any:
    """Some processors saturate, so a float just past the largest integer survives a round trip."""
    floats, integers = (values, result) if values.dtype.kind == "f" else (result, values)
    if integers.dtype == bool:
        return False
    return floats.astype(np.float64) >= float(np.iinfo(integers.dtype).max + 1)
