"""Changes the type of a host column's innermost values, and says what a type can hold."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.columns.column import ScalarColumn
from merlin.loader.columns.leaves import valid_values
from merlin.loader.kernels.memory import HostArray

DType = np.dtype[Any]
EXACT_IN_FLOAT64 = 2**53


def holds(dtype: DType, value: Any) -> bool:
    """Whether `value` fits in `dtype`. Only floats may round."""
    if dtype.kind == "O":
        return isinstance(value, str | bytes)
    if not isinstance(value, int | float | np.number | np.bool_):
        return False
    value = value.item() if isinstance(value, np.generic) else value
    if dtype.kind not in "biu":
        return dtype.kind != "f" or not float(np.finfo(dtype).max) < abs(value) < math.inf
    low, high = integer_range(dtype)
    return bool(low <= value <= high and value == int(value))


def integer_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def is_vacant(values: ScalarColumn) -> bool:
    """Whether nothing is valid. In a request, the type of such values is only a guess."""
    return not math.prod(values._data.shape) or not (values.valid is None or values.valid.any())


def blank(shape: tuple[int, ...], dtype: DType, binary: bool = False) -> HostArray | Strings:
    """Zeros, or empty strings."""
    if dtype.kind != "O":
        return np.zeros(shape, dtype)
    return Strings(np.empty(0, np.uint8), np.zeros(math.prod(shape) + 1, np.int64), shape, binary)


def nulls_like(values: ScalarColumn, dtype: DType, binary: bool = False) -> ScalarColumn:
    """Vacant `values` in another type, holding what a null of that type holds."""
    shape = values._data.shape
    data = np.full(shape, np.nan, dtype) if dtype.kind == "f" else blank(shape, dtype, binary)
    return ScalarColumn._of(data, values.valid)


def fit_for(values: ScalarColumn, filling: Any) -> ScalarColumn:
    """`values`, unless their type was guessed and cannot hold `filling`."""
    if holds(values.dtype, filling) or not is_vacant(values):
        return values
    dtype = np.dtype(object if isinstance(filling, str | bytes) else type(filling))
    return nulls_like(values, dtype, isinstance(filling, bytes))


def convert(values: ScalarColumn, dtype: DType, name: str) -> ScalarColumn:
    """A copy as `dtype`. A value that does not fit is an error if valid, and else becomes 0."""
    data, valid = values._data, valid_values(values)
    if isinstance(data, Strings) or dtype.kind == "O":
        return ScalarColumn._of(_convert_text(data, valid, dtype, name), values.valid)
    with np.errstate(invalid="ignore", over="ignore"):
        result = data.astype(dtype)
        wrong = None if np.can_cast(data.dtype, dtype) else ~_fitting(data, result)
    if wrong is not None and wrong.any():
        if len(examples := data[wrong if valid is None else wrong & valid]):
            remedy = "FillMissing" if np.isnan(examples[0]) else "Clip"
            raise ValueError(
                f"Column {name!r} has the value {examples[0]}, which {dtype} cannot hold. Choose "
                f"another type, or put {remedy} first."
            )
        result[wrong] = 0
    return ScalarColumn._of(result, values.valid)


def _fitting(data: HostArray, result: HostArray) -> Any:
    if result.dtype.kind == "b":
        return ~np.isnan(data)
    if result.dtype.kind == "f":
        return np.isinf(result) == np.isinf(data)
    low, high = integer_range(result.dtype)
    if data.dtype.kind in "iu":
        # Compared in the data's own type, since int64 against uint64 would go through floats.
        least, most = integer_range(data.dtype)
        bounds = np.array([max(low, least), min(high, most)], data.dtype)
        return (data >= bounds[0]) & (data <= bounds[1])
    whole = np.trunc(data.astype(np.float64, copy=False))
    return (whole >= float(low)) & (whole < float(high + 1))


def _convert_text(data: Any, valid: HostArray | None, dtype: DType, name: str) -> Any:
    if data.dtype == dtype:
        return data[:]
    if not isinstance(data, Strings):
        numbers = data.astype(np.float32) if data.dtype == np.float16 else data
        array = pa.array(numbers.ravel(), mask=None if valid is None else ~valid.ravel())
        return Strings.from_arrow(array.cast(pa.large_string()).fill_null("")).reshape(data.shape)
    text = (data if valid is None else data.where(valid, "0")).to_arrow()
    try:
        parsed = text.cast(pa.float64() if dtype.kind == "f" else pa.from_numpy_dtype(dtype))
    except pa.ArrowException as error:
        raise ValueError(f"Column {name!r} has text that is not {dtype}: {error}") from None
    numbers = parsed.to_numpy(zero_copy_only=False).reshape(data.shape)
    return convert(ScalarColumn._of(numbers), dtype, name)._data
