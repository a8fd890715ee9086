"""Packs one table's ids into partitions, and finds them there again."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from merlin.loader.kernels import route
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.sharded.bags import FeatureBags
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routed import Routes, Span

Entries = tuple[HostArray, HostArray, HostArray]
"""Rows, bags and weights."""

_MOST_ENTRIES = 2**31 - 1


class Requests:
    """One table's entries, located and counted, but still in the batch's order."""

    def __init__(
        self, layout: Layout, combiner: str, features: Mapping[str, FeatureBags], slices: int
    ) -> None:
        self.layout, self.spans = layout, list[Span]()
        for name, bags in features.items():
            self.spans.append(Span(name, self.spans[-1].stop if self.spans else 0, bags.shape))
        self.num_rows = num_rows = len(bags.starts)
        width, self.slice_rows = self.spans[-1].stop, -(-num_rows // slices)
        self.slice_bags = self.slice_rows * width
        most = max(slices * self.slice_bags, sum(len(bags.ids) for bags in features.values()))
        if most > _MOST_ENTRIES:
            raise ValueError(
                f"Features {list(features)} have over 2**31 ids or bags. Split the batch."
            )
        self.counts = np.zeros((slices, layout.shards), np.int64)
        self.parts = []
        first_rows = np.minimum(np.arange(slices + 1) * self.slice_rows, num_rows)
        code = route.COMBINERS.index(combiner)
        for span, bags in zip(self.spans, features.values(), strict=True):
            out, ends = _buffers(len(bags.ids), np.int64), empty((num_rows + 1,), np.int64)
            bounds = bags.starts, bags.stops
            route.list_ids(bags.ids, bags.weights, bounds, code, span.start, width, out, ends)
            owners, rows = layout.locate(out[0][: ends[-1]])
            route.count_partitions(owners, ends[first_rows], self.counts)
            self.parts.append((owners, ends[first_rows], (rows, out[1], out[2])))

    @property
    def largest(self) -> int:
        return int(self.counts.max())

    def pack(self, capacity: int | None) -> Routes:
        counts = self.counts if capacity is None else np.minimum(self.counts, capacity)
        size = int(counts.sum()) if capacity is None else counts.size * capacity
        rows, bags, weights = out = _buffers(size, self.layout.row_dtype)
        if capacity is not None:
            rows[:], bags[:], weights[:] = self.layout.height, self.slice_bags, 0
            rows, bags, weights = (buffer.reshape(*counts.shape, capacity) for buffer in out)
        cursors = _starts(counts, rows)
        stops = cursors + counts
        for owners, bounds, entries in self.parts:
            route.fill_partitions(owners, bounds, entries, self.slice_bags, cursors, stops, out)
        dropped = int(self.counts.sum() - counts.sum())
        return Routes(rows, bags, weights, counts.astype(np.int32), tuple(self.spans), dropped)


def by_shard(
    routes: Routes, shards: Iterable[int]
) -> Iterator[tuple[int, tuple[Entries, HostArray, HostArray]]]:
    """For each shard: all entries, and the start and size of the partition from each slice."""
    entries = routes.rows.ravel(), routes.bags.ravel(), routes.weights.ravel()
    starts, counts = _starts(routes.counts, routes.rows).T.copy(), routes.counts.T.copy()
    return ((shard, (entries, starts[shard], counts[shard])) for shard in shards)


def _starts(counts: HostArray, buffer: HostArray) -> HostArray:
    """Where each partition starts in the flattened `buffer`, packed or not."""
    sizes = counts if buffer.ndim == 1 else np.full(counts.shape, buffer.shape[-1])
    starts: HostArray = sizes.cumsum(dtype=np.int64).reshape(sizes.shape) - sizes
    return starts


def _buffers(size: int, row_dtype: type[np.integer]) -> Entries:
    return empty((size,), row_dtype), empty((size,), np.int32), empty((size,), np.float32)
