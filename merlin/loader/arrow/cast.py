"""The exact conversion for Arrow arrays: decimals and times here, the rest in `columns.convert`."""

import pyarrow as pa

from merlin.loader.arrow.fields import Field, is_text, numpy_dtype
from merlin.loader.columns.convert import DType, convert_arrow


def declared_kind(name: str, field: Field, dtype: DType) -> pa.DataType:
    """The Arrow type to which a column is brought so that it has `dtype` in a batch."""
    if dtype == field.dtype and not (field.conflict or pa.types.is_null(field.arrow_type)):
        return field.arrow_type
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
            array = array.cast(pa.string())  # Arrow's direct cast can miss the nearest float.
        elif pa.types.is_decimal(stored) or (is_text(stored) and is_text(kind)):
            return array.cast(kind)
        elif pa.types.is_temporal(kind):
            times = array.cast(kind)
            if pa.types.is_timestamp(stored) and not times.cast(stored).equals(array):
                raise pa.ArrowInvalid("the time of day would be lost")
            return times
        return convert_arrow(array, numpy_dtype(kind))
    except (ValueError, pa.ArrowNotImplementedError) as error:
        cause = error if isinstance(error, pa.ArrowException) else f"there is {error}"
        raise ValueError(
            f"Values of type {stored} cannot be read as {kind}: {cause}. "
            "Choose another type with dtypes=."
        ) from None
