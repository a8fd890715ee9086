"""The one checked conversion of values to another type, and what a type can hold.

`Dataset(dtypes=)`, serving and `Cast` all convert here, on the host or on a device. They differ
only in their policy:

- Exact: no value may change, except that a float may round to a narrower float.
- Lossy, which is `Cast`'s: integers also round to floats, floats lose their fraction as integers,
  and any number but 0 is True.

Under both, a value outside the range of the new type is an error, numbers are printed as text,
and text is parsed as numbers.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.arrays.device import Device
from merlin.loader.arrays.strings import LARGE_TEXT
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.backends import backend_of
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import describe, leaf, valid_values
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import ColumnSchema

DType = np.dtype[Any]
EXACT_IN_FLOAT64 = 2**53


def holds(dtype: DType, value: object) -> bool:
    """Whether `value` fits in `dtype`. Only floats may round."""
    if dtype.kind == "O":
        return isinstance(value, str | bytes)
    if not isinstance(value, int | float | np.number | np.bool_):
        return False
    number: float = value.item() if isinstance(value, np.generic) else value
    if dtype.kind not in "biu":
        return dtype.kind != "f" or not float(np.finfo(dtype).max) < abs(number) < math.inf
    low, high = integer_range(dtype)
    return low <= number <= high and number == int(number)


def integer_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def all_null(values: ScalarColumn) -> bool:
    """Whether nothing is valid. In a request, the type of such values is only a guess."""
    return not math.prod(values._data.shape) or not (values.valid is None or values.valid.any())


def describe_given(name: str, column: Column) -> ColumnSchema:
    """The schema that a caller's column shows. It has no type where that is only a guess."""
    return describe(name, column).with_dtype(None if all_null(leaf(column)) else column.dtype)


def blank(shape: tuple[int, ...], dtype: DType, binary: bool = False) -> HostArray | Strings:
    """Zeros, or empty strings."""
    if dtype.kind != "O":
        return np.zeros(shape, dtype)
    return Strings(np.empty(0, np.uint8), np.zeros(math.prod(shape) + 1, np.int64), shape, binary)


def nulls_like(values: ScalarColumn, dtype: DType, binary: bool = False) -> ScalarColumn:
    """`values`, which are all null, in another type, holding what a null of that type holds."""
    shape = values._data.shape
    data = np.full(shape, np.nan, dtype) if dtype.kind == "f" else blank(shape, dtype, binary)
    return ScalarColumn.unchecked(data, values.valid)


def fit_for(values: ScalarColumn, filling: object) -> ScalarColumn:
    """`values`, unless their type was guessed and cannot hold `filling`."""
    if holds(values.dtype, filling) or not all_null(values):
        return values
    dtype = np.dtype(object if isinstance(filling, str | bytes) else type(filling))
    return nulls_like(values, dtype, isinstance(filling, bytes))


def convert(values: ScalarColumn, dtype: DType, *, exact: bool) -> ScalarColumn:
    """A copy as `dtype`. A value that does not fit is an error if valid, and else becomes 0.

    To or from text, the values must be on the host. The ValueError's text completes "Column 'x'
    has ...", and the caller adds the place and the remedy.
    """
    source = values.dtype
    if source.kind == dtype.kind == "O":
        return ScalarColumn.unchecked(values.stored[:], values.valid)
    if "O" in (source.kind, dtype.kind):
        if source == np.float16 and not exact:  # Printed with fewer digits.
            values = convert(values, np.dtype(np.float32), exact=True)
        flat = from_arrow(convert_arrow(_to_arrow(values), dtype), 0)
        return ScalarColumn.unchecked(leaf(flat).stored.reshape(values.stored.shape), values.valid)
    backend, data = backend_of(values), values.stored
    with backend.active() as xp, np.errstate(invalid="ignore", over="ignore"):
        device = backend.device
        result = device.cast(data, dtype)
        fits = None if np.can_cast(source, dtype) else in_range(device, values, result, dtype)
        if exact and source.kind not in ("b", dtype.kind):
            back = device.cast(result, source)
            fits = back == data if fits is None else fits & (back == data)
            if dtype.kind == "f":  # Some processors saturate, so 2**63 would come back as it went.
                fits = fits & in_range(device, ScalarColumn.unchecked(result), back, source)
        if fits is not None and not xp.all(fits):
            if xp.any(wrong := ~fits & backend.valid_values(values)):
                example = arrays.to_numpy(data)[arrays.to_numpy(wrong)][0]
                raise ValueError(f"the value {example}, which {dtype} cannot hold")
            result = xp.where(fits, result, device.scalar(0, dtype))
    return ScalarColumn.unchecked(result, values.valid)


def convert_arrow(array: pa.Array, dtype: DType) -> pa.Array:
    """The exact `convert` for flat Arrow arrays. Both policies print and parse text here."""
    if dtype.kind == "O":
        wide = array.cast(pa.float64()) if array.type == pa.float16() else array
        return wide.cast(pa.large_string())
    if array.type.id in LARGE_TEXT:
        try:
            if dtype != np.float16:
                numbers = array.cast(pa.from_numpy_dtype(dtype))
                if dtype != np.float32 or not pc.is_inf(numbers).true_count:
                    return numbers
            array = array.cast(pa.float64())  # Arrow's narrower floats overflow in silence.
        except pa.ArrowException as error:
            raise ValueError(f"text that is not {dtype} ({error})") from None
    return _to_arrow(convert(leaf(from_arrow(array, 0)), dtype, exact=True))


def between(device: Device, integers: ScalarColumn, low: int, high: int) -> Array:
    """Compared in the integers' own type, since int64 against uint64 would go through floats."""
    data, dtype = integers.stored, integers.dtype
    least, most = integer_range(dtype)
    above = data >= device.scalar(max(low, least), dtype)
    return above & (data <= device.scalar(min(high, most), dtype))


def _to_arrow(values: ScalarColumn) -> pa.Array:
    """Host values as a flat Arrow array, null where they are not valid."""
    data, valid = values.stored, valid_values(values)
    array = data.to_arrow() if isinstance(data, Strings) else pa.array(data.ravel())
    if valid is None:
        return array
    present = pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(array.type, len(array), [present, *array.buffers()[1:]])


def in_range(device: Device, values: ScalarColumn, result: Array, dtype: DType) -> Array:
    """Where `values` lie in the range of `dtype`, to which they were cast as `result`."""
    xp, data = device.xp, values.stored
    if dtype.kind == "b":
        return ~xp.isnan(data)
    if dtype.kind == "f":
        return xp.isinf(result) == xp.isinf(data)
    low, high = integer_range(dtype)
    if values.dtype.kind in "iu":
        return between(device, values, low, high)
    whole = xp.trunc(device.cast(data, np.float32) if values.dtype == np.float16 else data)
    return (whole >= float(low)) & (whole < float(high + 1))  # Powers of two, so exact as floats.
