"""Sorts ids into partitions: one for each pair of a source slice of the batch and a shard."""

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel, prefetch_span
from merlin.loader.kernels.memory import HostArray

COMBINERS = ("sum", "mean", "sqrtn")
_MEAN, _SQRTN = 1, 2
_AHEAD = 12


@inline
def _divide(dividend: int, divisor: int) -> int:
    if (dividend | divisor) >> 32 == 0:  # Several times faster than a 64-bit division.
        return int(np.uint32(np.uint32(dividend) // np.uint32(divisor)))
    return dividend // divisor


@kernel
def deal(ids: HostArray, shards: int, owners: HostArray, rows: HostArray) -> None:
    """The shard and local row of each id, when rows are dealt out in turn."""
    for i in range(len(ids)):
        row = _divide(ids[i], shards)
        owners[i], rows[i] = ids[i] - row * shards, row


@kernel
def cut(ids: HostArray, size: int, shards: int, owners: HostArray, rows: HostArray) -> None:
    """The shard and local row of each id, when `size` rows are cut as `np.array_split` does."""
    short, longer = divmod(size, shards)
    for i in range(len(ids)):
        shard = _divide(ids[i], short + 1)
        if shard >= longer:
            shard = _divide(ids[i] - longer, short)
        owners[i], rows[i] = shard, ids[i] - shard * short - min(shard, longer)


@kernel
def list_ids(
    ids: HostArray,
    weights: HostArray | None,
    bounds: tuple[HostArray, HostArray],
    combiner: int,
    first_bag: int,
    width: int,
    out: tuple[HostArray, HostArray, HostArray],
    ends: HostArray,
) -> None:
    """List the id, bag and share of the bag's result of each id that is not negative.

    Bag `j` of a sample is `ids[starts[sample, j]:stops[sample, j]]`, and gets the number
    `sample * width + first_bag + j`. `ends[sample + 1]` becomes the count after that sample.
    """
    starts, stops = bounds
    kept, bags, shares = out
    ends[0] = count = 0
    for sample in range(starts.shape[0]):
        for j in range(starts.shape[1]):
            first, divisor = count, 0.0
            for i in range(starts[sample, j], stops[sample, j]):
                if ids[i] >= 0:
                    weight = 1.0 if weights is None else weights[i]
                    divisor += weight * weight if combiner == _SQRTN else weight
                    kept[count], shares[count] = ids[i], weight
                    bags[count] = sample * width + first_bag + j
                    count += 1
            if combiner in (_MEAN, _SQRTN):
                divisor = np.sqrt(divisor) if combiner == _SQRTN else divisor
                scale = 1 / divisor if divisor else 0.0
                for i in range(first, count):
                    shares[i] *= scale
        ends[sample + 1] = count


@kernel
def count_partitions(owners: HostArray, bounds: HostArray, counts: HostArray) -> None:
    """Add to `counts[source, shard]`. Slice `source` has the ids between two `bounds`."""
    for source in range(len(counts)):
        for i in range(bounds[source], bounds[source + 1]):
            counts[source, owners[i]] += 1


@kernel
def fill_partitions(
    owners: HostArray,
    bounds: HostArray,
    entries: tuple[HostArray, HostArray, HostArray],
    slice_bags: int,
    cursors: HostArray,
    stops: HostArray,
    out: tuple[HostArray, HostArray, HostArray],
) -> None:
    """Append each (row, bag, weight) at its partition's cursor, unless the partition is full."""
    rows, bags, weights = entries
    out_rows, out_bags, out_weights = out
    for source in range(len(cursors)):
        for i in range(bounds[source], bounds[source + 1]):
            place = cursors[source, owners[i]]
            if place < stops[source, owners[i]]:
                out_rows[place], out_weights[place] = rows[i], weights[i]
                out_bags[place] = bags[i] - source * slice_bags
                cursors[source, owners[i]] = place + 1


@kernel
def add_partitions(
    table: HostArray,
    entries: tuple[HostArray, HostArray, HostArray],
    starts: HostArray,
    counts: HostArray,
    out: HostArray,
) -> None:
    """Add `weight * table[row]` to `out[source, bag]` for what each slice sent to one shard."""
    rows, bags, weights = entries
    base, row_bytes = np.int64(table.ctypes.data), table.strides[0]
    for source in range(len(starts)):
        stop = starts[source] + counts[source]
        for i in range(starts[source], stop):
            prefetch_span(base + rows[min(i + _AHEAD, stop - 1)] * row_bytes, row_bytes)
            row, bag, weight = np.uint64(rows[i]), np.uint64(bags[i]), weights[i]
            for column in range(table.shape[1]):
                out[source, bag, column] += weight * table[row, column]
