"""Routed ids as plain dicts of arrays, which are all that `tf.data` and Keras can carry.

    {"bags":    {feature: (batch, ..., 0)},       empty: only the shape of the activations
     "dropped": {table: ()},
     key:       {table: LookupMatrix._asdict()}}

A `padded` router, for JAX, gives the `rows`, `bags` and `weights` of `Routes` in place of a matrix.
The key is a digest of the router, so ids that were routed for other tables are found out when a
model is traced.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routing.partitions import Routes
from merlin.loader.sharded.routing.router import Features, Keep, Router, Weights

KEY_PREFIX = "routed_for_"


class LookupMatrix(NamedTuple):
    """One table's lookup as a sparse matrix, from the distinct rows of a batch to its bags.

    `rows` are each shard's own row numbers, shard after shard, and `sizes` counts them by shard.
    `indices` is `(entries, 2)`: a bag, and a place in `rows`. `weights` is parallel to it.
    """

    rows: Array
    sizes: Array
    indices: Array
    weights: Array


@dataclass(frozen=True)
class ArrayRouter(Router):
    @cached_property
    def key(self) -> str:
        layouts = [(each.name, each.layout, each.combiner, each.features) for each in self.tables]
        digests = "".join(each.ids_digest or "" for each in self.tables)
        form = f"padded for {self.slices}" if self.padded else ""
        return KEY_PREFIX + hashlib.sha256(f"{layouts}{digests}{form}".encode()).hexdigest()[:12]

    def route(
        self,
        inputs: Mapping[str, Any],
        weights: Weights = None,
        features: Features = None,
        keep: Keep = None,
    ) -> Any:
        routed = super().route(inputs, weights, features, keep)
        bags = {
            span.feature: np.empty((routed.num_rows, *span.shape, 0), np.float32)
            for routes in routed.tables.values()
            for span in routes.spans
        }
        tables = {
            each.name: self._buffers(routed.tables[each.name], each.layout, routed.slice_rows)
            for each in self.tables
            if each.name in routed.tables
        }
        dropped = {name: np.array(count, np.int64) for name, count in routed.dropped.items()}
        return {"bags": bags, "dropped": dropped, self.key: tables}

    def _buffers(self, routes: Routes, layout: Layout, slice_rows: int) -> dict[str, Array]:
        if self.padded:
            return {"rows": routes.rows, "bags": routes.bags, "weights": routes.weights}
        return _matrix(routes, layout, slice_rows)._asdict()


def _matrix(routes: Routes, layout: Layout, slice_rows: int) -> LookupMatrix:
    rows, bags, weights, counts = routes.rows, routes.bags, routes.weights, routes.counts
    if rows.ndim > 1:
        used = np.arange(rows.shape[-1]) < counts[..., None]
        rows, bags, weights = rows[used], bags[used], weights[used]
    slices, shards = (np.repeat(axis.ravel(), counts.ravel()) for axis in np.indices(counts.shape))
    distinct, places = np.unique(shards * layout.height + rows, return_inverse=True)
    owners, rows = np.divmod(distinct, layout.height)
    indices = np.stack([slices * slice_rows * routes.width + bags, places], axis=1)
    return LookupMatrix(rows, np.bincount(owners, minlength=layout.shards), indices, weights)
