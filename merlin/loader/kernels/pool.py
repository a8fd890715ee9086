"""Reading vectors from a table: one for each id, or a weighted sum for each bag of ids.

Rows are checked here. A row may also be `ABSENT`, which reads zeros, or `UNKNOWN`, which reads
the vector `unknown`. Each row of a table must be contiguous; the table need not be.
"""

from typing import Any

import numpy as np

from merlin.loader.kernels.compiler import copy, kernel, prefetch_span
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray, address, empty, row_bytes
from merlin.loader.kernels.vectors import add_scaled

_AHEAD = 12


def gather_vectors(table: HostArray, rows: HostArray, unknown: HostArray) -> HostArray:
    """`table[rows]` for 1-D int64 `rows`."""
    out = empty((len(rows), table.shape[1]), table.dtype)
    spare = np.zeros((2, table.shape[1]), table.dtype)
    spare[1] = unknown
    layout = address(table), len(table), table.strides[0], row_bytes(table)
    _gather(*layout, rows, address(spare), address(out))
    return out


@kernel
def _gather(
    table: int, size: int, stride: int, width: int, rows: HostArray, spare: int, out: int
) -> None:
    for i in range(len(rows)):
        prefetch_span(table + max(rows[min(i + _AHEAD, len(rows) - 1)], 0) * stride, width)
        prefetch_span(out + (i + _AHEAD) * width, width)
        row = rows[i]
        if row >= size:
            raise IndexError("A row is past the end of its table.")
        source = table + row * stride if row >= 0 else spare + width * (row == UNKNOWN)
        copy(out + i * width, source, width)


def pool_vectors(
    table: HostArray,
    rows: HostArray,
    offsets: HostArray,
    weights: HostArray | None,
    divisors: HostArray | None,
    unknown: HostArray,
) -> HostArray:
    """For each bag, the sum of its weighted vectors over its divisor, in float32 or wider."""
    dtype = np.result_type(table.dtype, np.float32)
    out = empty((len(offsets) - 1, table.shape[1]), dtype)
    step = table.strides[0] // table.itemsize
    span = (len(table) - 1) * step + table.shape[1] if len(table) else 0
    if table.itemsize == 2:
        table = table.view(np.uint16 if table.dtype == np.float16 else np.int16)
    # As one flat array, a strided table needs no specialisation of its own.
    flat = np.lib.stride_tricks.as_strided(table, (span,), (table.itemsize,), writeable=False)
    weights, divisors = (_optional(array, dtype) for array in (weights, divisors))
    if len(weights) not in (0, len(rows)) or len(divisors) not in (0, len(out)):
        raise ValueError("Pooling needs a weight for each id and a divisor for each bag.")
    unknown = np.broadcast_to(unknown, out.shape[1:]).astype(dtype)
    _pool(flat, len(table), step, rows, offsets, weights, divisors, unknown, out)
    return out


def _optional(array: HostArray | None, dtype: np.dtype[Any]) -> HostArray:
    return np.empty(0, dtype) if array is None else np.ascontiguousarray(array, dtype)


@kernel
def _pool(
    table: HostArray,
    size: int,
    step: int,
    rows: HostArray,
    offsets: HostArray,
    weights: HostArray,
    divisors: HostArray,
    unknown: HostArray,
    out: HostArray,
) -> None:
    bags, dim = out.shape
    base: Any = np.int64(table.ctypes.data)
    stride, width = step * table.itemsize, dim * table.itemsize
    for bag in range(bags):
        if not 0 <= offsets[bag] <= offsets[bag + 1] <= len(rows):
            raise IndexError("A list's offsets lie outside its values.")
        for k in range(dim):
            out[bag, k] = 0
        for i in range(offsets[bag], offsets[bag + 1]):
            prefetch_span(base + max(rows[min(i + _AHEAD, len(rows) - 1)], 0) * stride, width)
            row, weight = rows[i], weights[i] if len(weights) else out.dtype.type(1)
            if row >= size:
                raise IndexError("A row is past the end of its table.")
            if row >= 0:
                add_scaled(out, bag * dim, table, row * step, dim, weight)
            elif row == UNKNOWN:
                add_scaled(out, bag * dim, unknown, 0, dim, weight)
        if len(divisors):
            divisor = divisors[bag]
            for k in range(dim):
                out[bag, k] /= divisor
