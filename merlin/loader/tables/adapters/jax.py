"""Tables in JAX arrays.

Each device's block is looked up by itself. So a sharded table is never collected, and worker
threads start no collective, which could deadlock with those of the training step.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from merlin.loader.arrays.libraries import JAX
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.adapters.framework import FrameworkTable, join_shards, padded, padded_size
from merlin.loader.tables.adapters.numpy import NumpyTable
from merlin.loader.tables.table import Bags, Table, describe, pooled_dtype


def adapt(source: Any) -> Table | None:
    if not JAX.owns(source):
        return None
    describe(source.shape, source.dtype.name)
    grid: dict[int, dict[int, Any]] = {}
    for shard in source.addressable_shards:
        row, column = (axis.start or 0 for axis in shard.index)
        grid.setdefault(row, {}).setdefault(column, shard.data)  # One of its replicas will do.
    bands = [[block for _, block in sorted(grid[row].items())] for row in sorted(grid)]
    if sum(block.size for band in bands for block in band) != source.size:
        raise ValueError(
            "Parts of this table are on other hosts' devices, which a loader cannot reach. Look it "
            "up inside the jitted step, with merlin.loader.sharded.jax.ShardedEmbedding."
        )
    return join_shards([_band_table(band) for band in bands])


def _band_table(blocks: Sequence[Any]) -> Table:
    if len(blocks) == 1 and blocks[0].device.platform == "cpu":
        return NumpyTable(np.asarray(blocks[0]))  # A view, on which our kernels are faster.
    size = len(blocks[0]), sum(block.shape[1] for block in blocks)
    shape, dtype = describe(size, blocks[0].dtype.name)
    return FrameworkTable(_JaxVectors(blocks, dtype), shape, dtype, live=False)


@dataclass(frozen=True, eq=False)
class _JaxVectors:
    """Sizes are rounded up on the device and cut on the host, since each new one compiles."""

    blocks: Sequence[Any]  # Side by side.
    dtype: np.dtype[Any]

    def read(self, rows: HostArray) -> HostArray:
        return self._run(_compiled()[0], len(rows), self.dtype, padded(rows))

    def add(self, bags: Bags) -> HostArray:
        count, dtype = len(bags.offsets) - 1, pooled_dtype(self.dtype)
        size = padded_size(count)
        entries = padded(bags.rows), padded(bags.weights_as(dtype)), padded(bags.owners(), size)
        return self._run(_compiled()[1], count, dtype, *entries, size)

    def _run(self, function: Any, count: int, dtype: np.dtype[Any], *arguments: Any) -> HostArray:
        if not len(self.blocks[0]):
            return np.zeros((count, sum(block.shape[1] for block in self.blocks)), dtype)
        parts = [function(block, *arguments) for block in self.blocks]
        return np.concatenate([np.asarray(part)[:count].astype(dtype) for part in parts], axis=1)


@cache
def _compiled() -> tuple[Any, Any]:
    jax = sys.modules["jax"]

    def read(table: Any, rows: Any) -> Any:
        return table[rows]

    def add(table: Any, rows: Any, weights: Any, owners: Any, size: int) -> Any:
        terms = table[rows].astype(weights.dtype) * weights[:, None]
        return jax.ops.segment_sum(terms, owners, size, indices_are_sorted=True)  # Drops padding.

    return jax.jit(read), jax.jit(add, static_argnums=4)
