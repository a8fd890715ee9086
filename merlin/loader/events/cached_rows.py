"""How rows are kept in the cache, so that they come back with the same types and bits.

DuckDB and Parquet each lack some of Arrow's types, and change others. So they see only integers,
booleans, bytes and lists of them.
"""

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import is_list, is_text
from merlin.loader.arrow.nested import items_of, ragged, with_items
from merlin.loader.kernels.memory import HostArray


def encode(array: pa.Array) -> pa.Array:
    kind = array.type
    if is_list(kind):
        lists = ragged(array)
        return with_items(lists, encode(items_of(lists)))
    if pa.types.is_null(kind):
        return pa.nulls(len(array), pa.bool_())
    if is_text(kind):
        return array.view(pa.large_binary())
    if pa.types.is_decimal(kind):
        return array.view(pa.binary(kind.byte_width)).cast(pa.large_binary())
    return array if kind == pa.bool_() else array.view(pa.type_for_alias(f"int{kind.bit_width}"))


def decode(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if is_list(kind):
        return with_items(array, decode(items_of(array), kind.value_type)).cast(kind)
    if pa.types.is_null(kind):
        return pa.nulls(len(array))
    if pa.types.is_decimal(kind):
        array = array.cast(pa.binary(kind.byte_width))
    return array.view(kind)


def is_bare_numbers(values: pa.Array | pa.ChunkedArray) -> bool:
    """Whether there are some, and `bits_of` says all about them."""
    kind = values.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(len(values) and not values.null_count and (is_number or pa.types.is_temporal(kind)))


def bits_of(array: pa.Array) -> HostArray:
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"u{width}", len(array), width * array.offset)


def of_bits(bits: HostArray, kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, len(bits), [None, pa.py_buffer(bits)])
