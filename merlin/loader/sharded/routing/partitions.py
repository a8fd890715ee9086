"""Packs one table's ids into partitions, one for each slice and shard, and finds them again."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.kernels import route
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routing.bags import FeatureBags

Entries = tuple[HostArray, HostArray, HostArray]
"""Rows, bags and weights."""

_MOST_ENTRIES = 2**31 - 1


@dataclass(frozen=True)
class FeatureSpan:
    """A feature's bags among those of one sample, and the shape that they take."""

    feature: str
    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


def side_by_side(shapes: Mapping[str, tuple[int, ...]]) -> tuple[FeatureSpan, ...]:
    spans = list[FeatureSpan]()
    for name, shape in shapes.items():
        spans.append(FeatureSpan(name, spans[-1].stop if spans else 0, shape))
    return tuple(spans)


@dataclass(frozen=True, eq=False)
class Routes:
    """What each source slice of the batch asks of each shard of one table.

    A sample has `width` bags, those of the table's features side by side, and slice `s` has the
    samples from `s * slice_rows` on. An entry means

        pooled[s, bags[i]] += weights[i] * shard[rows[i]]

    where `pooled` is `(slices, slice_rows * width, dim)`. The combiner's divisor is already in
    the weight. `counts` is `(slices, shards)`, and the partitions follow each other in that order.

    The three buffers are 1-D and packed, or with a capacity `(slices, shards, capacity)`. Unused
    places then have weight 0, and a row and a bag one past the end of the largest shard and of a
    slice. The bags [0, 3] [5] on one slice and two "mod" shards of 3 rows, with `mean`:

        packed        rows 0   1   2          counts 1 2
                      bags 0   0   1
                   weights 0.5 0.5 1

        capacity 2    rows 0   3 | 1   2
                      bags 0   2 | 0   1
                   weights 0.5 0 | 0.5 1
    """

    rows: Array
    bags: Array
    weights: Array
    counts: Array
    spans: tuple[FeatureSpan, ...]
    dropped: int = 0

    @property
    def width(self) -> int:
        return self.spans[-1].stop

    def only(self, features: Container[str], layout: Layout, slice_rows: int) -> "Routes":
        """As if only these of the table's features had been routed. The buffers may be traced."""
        spans, moved = list[FeatureSpan](), np.full(self.width + 1, -1, np.int32)
        for span in self.spans:
            if span.feature in features:
                spans.append(replace(span, start=spans[-1].stop if spans else 0))
                moved[span.start : span.stop] = range(spans[-1].start, spans[-1].stop)
        if len(spans) == len(self.spans):
            return self
        xp = np if isinstance(self.bags, np.ndarray) else self.bags.__array_namespace__()
        samples, places = xp.divmod(self.bags, max(1, self.width))
        places, width = xp.asarray(moved)[places], spans[-1].stop
        kept = (places >= 0) & (self.bags < slice_rows * self.width)
        entries = self.rows, samples * width + places, self.weights
        if kept.ndim == 1:
            ends = np.append(0, kept.cumsum())[np.append(0, self.counts.cumsum())]
            counts = np.diff(ends).reshape(self.counts.shape)
            rows, bags, weights = (buffer[kept] for buffer in entries)
        else:
            size = kept.shape[-1]  # The entries that are kept move to the front, in their order.
            order, counts = xp.argsort(xp.arange(size) + size * ~kept), kept.sum(axis=-1)
            rows, bags, weights = (
                xp.take_along_axis(xp.where(kept, buffer, unused), order, -1)
                for buffer, unused in zip(
                    entries, (layout.height, slice_rows * width, 0), strict=True
                )
            )
        return Routes(rows, bags, weights, counts.astype(np.int32), tuple(spans), self.dropped)


class Partitioner:
    """One table's entries, located and counted, but still in the batch's order."""

    def __init__(
        self, layout: Layout, combiner: str, features: Mapping[str, FeatureBags], slices: int
    ) -> None:
        self.layout = layout
        self.spans = side_by_side({name: bags.shape for name, bags in features.items()})
        self.num_rows = num_rows = len(next(iter(features.values())).starts)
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
        return Routes(rows, bags, weights, counts.astype(np.int32), self.spans, dropped)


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
