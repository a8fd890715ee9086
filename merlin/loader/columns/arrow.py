"""Arrow arrays and Python values as columns."""

import sys
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import nest
from merlin.loader.kernels.memory import HostArray


def as_column(value: Any) -> Column:
    """Wrap an array, a series or a list. Nested Python lists are always ragged."""
    if isinstance(value, Column):
        return value
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return from_arrow(value)
    if isinstance(value, getattr(sys.modules.get("pandas"), "Series", ())):
        return from_arrow(pa.array(value))
    if isinstance(value, np.ma.MaskedArray):
        return ScalarColumn(value.filled(0), ~np.ma.getmaskarray(value))
    objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if len(value if objects or isinstance(value, list | tuple) else ()):
        try:
            return from_arrow(pa.array(value))
        except (OverflowError, pa.ArrowInvalid, pa.ArrowTypeError):
            pass  # NumPy also knows integers above 2**63 and rows of several axes.
    return ScalarColumn(value)


def from_arrow(array: pa.Array | pa.ChunkedArray, fill: Any = None) -> Column:
    """Numbers, strings and lists of them as a column, sharing memory where that is possible.

    A null list is empty. A null value is not valid and holds `fill`: by default NaN for
    floats, and 0, False or "" otherwise.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if pa.types.is_dictionary(kind):
        return from_arrow(array.dictionary_decode(), fill)
    if pa.types.is_null(kind):  # Lists that are all empty; most lists hold ids.
        return from_arrow(array.cast(pa.int64()), fill)
    if pa.types.is_fixed_size_list(kind):
        return _from_fixed_size_lists(array, fill)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return nest(from_arrow(array.flatten(), fill), [_offsets(array)])
    valid = _bits(array.buffers()[0], array) if array.null_count else None
    if any(text in str(kind) for text in ("string", "binary")) and not pa.types.is_nested(kind):
        strings = Strings.from_arrow(array)
        if valid is not None:
            text = array.cast(strings.to_arrow().type)
            strings = Strings.from_arrow(text.fill_null(pa.scalar(fill or "", text.type)))
        return ScalarColumn._of(strings, valid)
    values = _numbers(array)
    if valid is not None:
        default = np.nan if values.dtype.kind == "f" else 0
        values = np.where(valid, values, values.dtype.type(default if fill is None else fill))
    return ScalarColumn._of(values, valid)


def _numbers(array: pa.Array) -> HostArray:
    kind = array.type
    if pa.types.is_boolean(kind):
        return _bits(array.buffers()[1], array)
    if pa.types.is_floating(kind):
        code = "f"
    elif pa.types.is_unsigned_integer(kind):
        code = "u"
    elif pa.types.is_integer(kind) or (pa.types.is_temporal(kind) and kind.bit_width <= 64):
        code = "i"
    else:
        raise TypeError(f"A column holds numbers, strings or lists of them, got {kind}.")
    dtype = np.dtype(f"{code}{kind.bit_width // 8}")
    if len(array) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _bits(buffer: pa.Buffer | None, array: pa.Array) -> HostArray:
    if len(array) == 0:
        return np.empty(0, bool)
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer or b"", np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _offsets(array: pa.Array) -> HostArray:
    """Offsets into `array.flatten()`, which skips any values that lie under null lists."""
    if len(array) == 0:
        return np.zeros(1, np.int64)
    bounds = _numbers(array.offsets)
    if not array.null_count:
        offsets: HostArray = np.subtract(bounds, bounds[0], dtype=np.int64)
        return offsets
    lengths = np.diff(bounds) * _bits(array.buffers()[0], array)
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _from_fixed_size_lists(array: pa.Array, fill: Any) -> Column:
    rows, size = len(array), array.type.list_size
    items = array.values.slice(array.offset * size, rows * size)
    if array.null_count:  # A dense row cannot be empty, so each of its values is null instead.
        absent = np.repeat(~_bits(array.buffers()[0], array), size)
        items = items.take(pa.array(np.arange(rows * size), mask=absent))
    inner = from_arrow(items, fill)
    if inner.offsets is not None:
        return nest(inner, [np.arange(rows + 1) * size])
    valid = inner._valid
    return ScalarColumn._of(
        inner._data.reshape((rows, size, *inner.shape[1:])),
        None if valid is None else valid.reshape(rows, size, *valid.shape[1:]),
    )
