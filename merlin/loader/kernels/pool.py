"""Reading vectors from a table: one for each id, or a weighted sum for each bag of ids.

Rows are checked here. A row may also be `ABSENT`, which reads zeros, or `UNKNOWN`, which reads
the vector `unknown`. Each row of a table must be contiguous; the table need not be.
"""

from typing import Any

import numpy as np

from merlin.loader.kernels.compiler import (
    copy,
    finish_streaming,
    kernel,
    prefetch_span,
    stand_in,
    stream_line,
)
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray, address, copy_items, empty, row_bytes
from merlin.loader.kernels.vectors import add_scaled, lanes_for, new_sum, store_divided

_AHEAD = 12
_POOL_AHEAD = 24
_STREAMED_BYTES = 4 << 20
"""A result this large leaves the cache before it is used, so it may as well go past it."""


def gather_vectors(table: HostArray, rows: HostArray, unknown: HostArray) -> HostArray:
    """`table[rows]` for 1-D int64 `rows`."""
    out = empty((len(rows), table.shape[1]), table.dtype)
    spare = np.zeros((2, table.shape[1]), table.dtype)
    spare[1] = unknown
    layout = address(table), len(table), table.strides[0], row_bytes(table)
    streamed = out.nbytes >= _STREAMED_BYTES and (address(out) | row_bytes(out)) % 64 == 0
    _gather(*layout, rows, address(spare), address(out), streamed)
    return out


@kernel
def _gather(
    table: int,
    size: int,
    stride: int,
    width: int,
    rows: HostArray,
    spare: int,
    out: int,
    streamed: bool,
) -> None:
    for i in range(len(rows)):
        prefetch_span(table + max(rows[min(i + _AHEAD, len(rows) - 1)], 0) * stride, width)
        row = rows[i]
        if row >= size:
            raise IndexError("A row is past the end of its table.")
        source = table + row * stride if row >= 0 else spare + width * (row == UNKNOWN)
        if streamed:
            for line in range(0, width, 64):
                stream_line(out + i * width + line, source + line)
        else:
            copy(out + i * width, source, width)
    finish_streaming()


@stand_in(_gather)
def _gather_in_numpy(
    table: int, size: int, stride: int, width: int, rows: HostArray, spare: int, out: int
) -> None:
    if (rows >= size).any():
        raise IndexError("A row is past the end of its table.")
    spares = spare + width * (rows == UNKNOWN)
    copy_items(out, np.where(rows >= 0, table + rows * stride, spares), width)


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
    lanes = lanes_for(table.shape[1])
    _pool(flat, len(table), step, rows, offsets, weights, divisors, unknown, out, lanes)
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
    lanes: tuple[int, ...],
) -> None:
    bags, dim = out.shape
    base: Any = np.int64(table.ctypes.data)
    one, last = out.dtype.type(1), len(rows) - 1
    for bag in range(bags):
        if not 0 <= offsets[bag] <= offsets[bag + 1] <= len(rows):
            raise IndexError("A list's offsets lie outside its values.")
        for part in range(0, dim, len(lanes)):
            first = min(part, dim - len(lanes))  # The last part may overlap the one before it.
            place = bag * dim + first
            total = new_sum(lanes, out)
            for i in range(offsets[bag], offsets[bag + 1]):
                later = max(rows[np.uint64(min(i + _POOL_AHEAD, last))], 0) * step + first
                prefetch_span(base + later * table.itemsize, len(lanes) * table.itemsize)
                row, weight = rows[np.uint64(i)], weights[np.uint64(i)] if len(weights) else one
                if row >= size:
                    raise IndexError("A row is past the end of its table.")
                if row >= 0:
                    add_scaled(lanes, total, table, row * step + first, weight)
                elif row == UNKNOWN:
                    add_scaled(lanes, total, unknown, first, weight)
            store_divided(lanes, total, out, place, divisors[bag] if len(divisors) else one)


@stand_in(_pool)
def _pool_in_numpy(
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
    """All bags add their first vector, then their second, and so on: the same order of sums."""
    if offsets[0] < 0 or offsets[-1] > len(rows) or (np.diff(offsets) < 0).any():
        raise IndexError("A list's offsets lie outside its values.")
    if (rows[offsets[0] : offsets[-1]] >= size).any():
        raise IndexError("A row is past the end of its table.")
    strides = step * table.itemsize, table.itemsize
    table = np.lib.stride_tricks.as_strided(table, (size, out.shape[1]), strides)
    out[:], bags, position = 0, np.arange(len(out)), 0
    while len(bags := bags[offsets[bags] + position < offsets[bags + 1]]):
        items, position = offsets[bags] + position, position + 1
        found = rows[items]
        is_known = found >= 0
        for chosen, vectors in (is_known, table[found[is_known]]), (found == UNKNOWN, unknown):
            scale = weights[items[chosen], None] if len(weights) else out.dtype.type(1)
            out[bags[chosen]] += scale * _as_floats(vectors)
    if len(divisors):
        out /= divisors[:, None]


def _as_floats(vectors: HostArray) -> HostArray:
    if vectors.dtype == np.int16:
        return (vectors.astype(np.int32) << 16).view(np.float32)
    return vectors.view(np.float16).astype(np.float32) if vectors.dtype == np.uint16 else vectors
