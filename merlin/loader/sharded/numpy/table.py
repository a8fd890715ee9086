"""One table of the NumPy engine, as `EmbeddingOperator` reads it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from merlin.loader.kernels.gather import PART_SHIFT, gather_items
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.kernels.route import add_partitions
from merlin.loader.sharded.live_table import LiveTable
from merlin.loader.sharded.routing.bags import FeatureBags
from merlin.loader.sharded.routing.partitions import Partitioner, by_shard
from merlin.loader.tables.table import Bags


@dataclass(frozen=True, eq=False, repr=False)
class ShardedTable(LiveTable):
    """`shards` are the very arrays that training and `load` write to, so it is never stale."""

    shards: Mapping[int, HostArray]

    def gather(self, rows: HostArray, unknown: HostArray) -> HostArray:
        flat = rows.ravel()
        # Zeros and the unknown vector are the two rows of one more shard.
        spare = np.stack([np.zeros_like(unknown), unknown])
        parts = [self.shards.get(shard, spare) for shard in range(self.layout.shards + 1)]
        owners, places = self.layout.locate(np.maximum(flat, 0))
        picks = np.where(
            flat >= 0,
            owners.astype(np.int64) << PART_SHIFT | places,
            (flat == UNKNOWN) + np.int64(self.layout.shards << PART_SHIFT),
        )
        vectors = gather_items(np.array([address(part) for part in parts]), spare, picks)
        return vectors.reshape(*rows.shape, self.dim)

    def pool(self, bags: Bags, unknown: HostArray) -> HostArray:
        count = len(bags.offsets) - 1
        weights = None if bags.weights is None else bags.weights.astype(np.float32)
        starts, stops = bags.offsets[:-1, None].copy(), bags.offsets[1:, None].copy()
        features = {"": FeatureBags(bags.rows, weights, starts, stops, ())}
        routes = Partitioner(self.layout, "sum", features, slices=1).pack(None)
        sums = np.zeros((count, self.dim), np.float32)
        for shard, partitions in by_shard(routes, self.shards):
            add_partitions(self.shards[shard], *partitions, sums[None])
        if unknown.any() and len(places := np.flatnonzero(bags.rows == UNKNOWN)):
            holders = np.searchsorted(bags.offsets, places, "right") - 1
            totals = np.bincount(holders, None if weights is None else weights[places])
            holders = np.unique(holders)
            sums[holders] += totals[holders, None] * unknown
        if bags.divisors is not None:
            sums /= bags.divisors[:, None]
        return sums.reshape(*bags.shape, self.dim)
