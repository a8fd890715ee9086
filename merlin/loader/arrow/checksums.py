"""Checksums of values. Saved loader states hold them, so they never change."""

import zlib

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import is_text
from merlin.loader.arrow.nested import conform, retyped
from merlin.loader.arrow.sizes import innermost

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def checksum(table: pa.Table) -> int:
    """Of the names of flat columns, and of their values in order.

    It ignores what differs between versions of pandas: the widths of numbers, the layout of text,
    the units of times, and whether a missing number is a null or a NaN.
    """
    found = 0
    for name, column in zip(table.column_names, table.columns, strict=True):
        found = zlib.crc32(name.encode(), found)
        for chunk in column.chunks:
            values = innermost(conform(chunk, retyped(chunk.type))).drop_null()
            found = zlib.crc32(_as_bytes(values), found) if len(values) else found
    return found


def _as_bytes(values: pa.Array) -> bytes:
    kind = values.type
    if pa.types.is_decimal(kind):
        return _as_bytes(values.cast(pa.string()))
    if is_text(kind):
        return b"\0".join([*values.cast(pa.large_binary()).to_pylist(), b""])
    if pa.types.is_temporal(kind):
        counts = values.view(pa.int64() if kind.bit_width == 64 else pa.int32()).to_numpy()
        return _as_bytes(pa.array(counts // _PER_SECOND[getattr(kind, "unit", "s")]))
    numbers = values.to_numpy(zero_copy_only=False)
    if numbers.dtype.kind == "f":
        return bytes(numbers[~np.isnan(numbers)].astype("<f8").tobytes())
    return bytes(numbers.astype("<i8").tobytes())
