"""Arrow arrays and Python values as columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.arrays.strings import LARGE_TEXT
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import map_arrays, nest
from merlin.loader.columns.nesting import check_nesting
from merlin.loader.kernels.memory import HostArray

Convert = Callable[[pa.Array], pa.Array]

NUMBERS = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
}


def as_column(value: Any) -> Column:
    """Wrap an array, a series or a list. Nested Python lists are always ragged."""
    if isinstance(value, Column):
        return value
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return from_arrow(value)
    if is_instance(value, "pandas", "Series"):
        _checked_type(value if value.dtype == object else ())
        return from_arrow(pa.array(value))
    if isinstance(value, np.ma.MaskedArray):
        return ScalarColumn(value.filled(0), ~np.ma.getmaskarray(value))
    objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if len(value if objects or isinstance(value, list | tuple) else ()):
        kind = _checked_type(value)
        try:
            return from_arrow(_from_python(value, kind))
        except OverflowError:
            raise ValueError("These integers do not all fit 64 bits; use strings.") from None
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            pass  # NumPy also knows rows of several axes.
    return ScalarColumn(value)


def _checked_type(values: Any) -> pa.DataType | None:
    if (nesting := check_nesting(values)).has_dicts:  # Arrow would make an array for every key.
        raise TypeError("A column holds numbers, strings or lists of them, got a struct.")
    return nesting.arrow_type


def _from_python(values: Any, kind: pa.DataType | None) -> pa.Array:
    try:
        return pa.array(values, kind)
    except OverflowError:  # Arrow takes integers for int64, and NumPy would make floats of these.
        return pa.array(values, _unsigned(pa.infer_type(values)))


def _unsigned(kind: pa.DataType) -> pa.DataType:
    return pa.list_(_unsigned(kind.value_type)) if pa.types.is_list(kind) else pa.uint64()


def from_arrow(
    array: pa.Array | pa.ChunkedArray, fill: Any = None, convert: Convert | None = None
) -> Column:
    """Numbers, strings and lists of them as a column, sharing memory where that is possible.

    A null list is empty. A null value is not valid and holds `fill`: by default NaN for
    floats, and 0, False or "" otherwise. `convert` is first applied to the innermost values.

    Plain data takes no call into Arrow's compute functions, each of which would give up the GIL
    and then wait to get it back.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else _join(array)
    kind = array.type
    if isinstance(kind, pa.DictionaryType):
        return from_arrow(array.dictionary_decode(), fill, convert)
    if isinstance(kind, pa.FixedSizeListType):
        return _from_fixed_size_lists(array, fill, convert)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        items, offsets = _items(array)
        return nest(from_arrow(items, fill, convert), [offsets])
    if convert is not None:
        array = convert(array)
        kind = array.type
    if pa.types.is_null(kind):  # Lists that are all empty; most lists hold ids.
        array = pa.nulls(len(array), pa.int64())
    valid = _bits(array.buffers()[0], array) if array.null_count else None
    if kind.id in LARGE_TEXT:
        return ScalarColumn.unchecked(_strings(array, valid, fill), valid)
    values = _numbers(array)
    if valid is not None:
        default = np.nan if values.dtype.kind == "f" else 0
        values = np.where(valid, values, values.dtype.type(default if fill is None else fill))
    return ScalarColumn.unchecked(values, valid)


def _join(array: pa.ChunkedArray) -> pa.Array:
    """One array, with 64-bit offsets where the chunks together might outgrow 32."""
    if array.num_chunks == 0:
        return pa.nulls(0, array.type)
    if array.nbytes >= 2**28 or pa.types.is_dictionary(array.type):
        array = array.cast(_large(array.type))
    return pa.concat_arrays(array.chunks)


def _large(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _large(kind.value_type)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_large(kind.value_type), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_large(kind.value_type))
    return LARGE_TEXT.get(kind.id, kind)


def _strings(array: pa.Array, valid: HostArray | None, fill: Any) -> Strings:
    strings = Strings.from_arrow(array)
    if valid is not None and (fill or np.diff(strings.offsets)[~valid].any()):
        return strings.where(valid, fill or "")
    return strings


def _numbers(array: pa.Array) -> HostArray:
    kind = array.type
    dtype = NUMBERS.get(kind.id)
    if dtype is None:
        if pa.types.is_boolean(kind):
            return _bits(array.buffers()[1], array)
        if not pa.types.is_temporal(kind) or kind.bit_width > 64:
            raise TypeError(f"A column holds numbers, strings or lists of them, got {kind}.")
        dtype = np.dtype(f"i{kind.bit_width // 8}")
    if len(array) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _bits(buffer: pa.Buffer | None, array: pa.Array) -> HostArray:
    if len(array) == 0:
        return np.empty(0, bool)
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer or b"", np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _items(array: pa.Array) -> tuple[pa.Array, HostArray]:
    """The items of lists, and offsets into them. Any that lie under null lists are skipped."""
    if len(array) == 0:
        return array.values.slice(0, 0), np.zeros(1, np.int64)
    bounds = _numbers(array.offsets)
    first, last = int(bounds[0]), int(bounds[-1])
    if array.null_count:
        lengths = np.diff(bounds) * _bits(array.buffers()[0], array)
        if lengths.sum() != last - first:
            return array.flatten(), np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    offsets = np.subtract(bounds, first, dtype=np.int64) if first else bounds
    return array.values.slice(first, last - first), offsets.astype(np.int64, copy=False)


def _from_fixed_size_lists(array: pa.Array, fill: Any, convert: Convert | None) -> Column:
    rows, size = len(array), array.type.list_size
    items = array.values.slice(array.offset * size, rows * size)
    if array.null_count:  # A dense row cannot be empty, so each of its values is null instead.
        absent = np.repeat(~_bits(array.buffers()[0], array), size)
        items = items.take(pa.array(np.arange(rows * size, dtype=np.int64), mask=absent))
    inner = from_arrow(items, fill, convert)
    if inner.offsets is not None:
        return nest(inner, [np.arange(rows + 1, dtype=np.int64) * size])
    return map_arrays(inner, lambda each: each.reshape((rows, size, *each.shape[1:])))
