"""Estimates of decoded size that depend on the values alone, not on how Arrow lays them out."""

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import is_list, is_text, numpy_dtype

OFFSET_BYTES = 8
MISJUDGED = 1.25
"""An estimate stands unless it is too low by this factor, since it decides the order of rows."""


def spread(count: int, most: int) -> list[int]:
    """Up to `most` positions of `range(count)`, evenly apart and with both ends."""
    chosen = min(count, most)
    return [step * (count - 1) // max(1, chosen - 1) for step in range(chosen)]


def decoded_bytes(array: pa.Array | pa.ChunkedArray) -> int:
    kind = array.type
    if isinstance(array, pa.ChunkedArray):
        return sum(map(decoded_bytes, array.chunks))
    if pa.types.is_dictionary(kind):
        return decoded_bytes(array.dictionary_decode())
    if is_list(kind):
        offsets = 0 if pa.types.is_fixed_size_list(kind) else OFFSET_BYTES * len(array)
        return offsets + decoded_bytes(array.flatten())
    if not is_text(kind) or len(array) == 0:
        return numpy_dtype(kind).itemsize * len(array)
    array = array.cast(pa.large_binary())
    bounds = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
    return OFFSET_BYTES * len(array) + int(bounds[-1] - bounds[0])


def innermost(array: pa.Array) -> pa.Array:
    while is_list(array.type):
        array = array.flatten()
    return array
