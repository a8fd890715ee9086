"""A table in contiguous row shards, which are never put together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.device import DeviceTable
from merlin.loader.tables.joining import concatenate, total
from merlin.loader.tables.table import Bags, Table


def join_shards(shards: Sequence[Table]) -> Table:
    if len({(shard.shape[1], shard.dtype) for shard in shards}) != 1:
        found = ", ".join(f"{shard.dtype} {shard.shape}" for shard in shards)
        raise ValueError(f"Row shards must have one type and one width, got {found or 'no shard'}.")
    if len(shards) == 1:
        return shards[0]
    shape = sum(shard.shape[0] for shard in shards), shards[0].shape[1]
    live = any(shard.live for shard in shards)
    return DeviceTable(_Shards(shards), shape, shards[0].dtype, live)


class _Shards:
    def __init__(self, shards: Sequence[Table]) -> None:
        self._shards = shards
        self._unused = np.zeros(shards[0].shape[1], shards[0].dtype)  # No row is unknown here.

    def read(self, rows: HostArray) -> Array:
        parts, places, count = [], np.empty_like(rows), 0
        for shard, first, owned in self._owners(rows):
            local = rows[owned] - first
            parts.append(shard.gather(local, self._unused))
            places[owned] = np.arange(count, count + len(local))
            count += len(local)
        return arrays.take(concatenate(parts), places)

    def add(self, bags: Bags) -> Array:
        parts = []
        for shard, first, owned in self._owners(bags.rows):
            local = bags.only(owned)
            parts.append(shard.pool(replace(local, rows=local.rows - first), self._unused))
        return total(parts)

    def _owners(self, rows: HostArray) -> Iterator[tuple[Table, int, HostArray]]:
        """Each shard, its first row, and which of `rows` it has."""
        first = 0
        for shard in self._shards:
            yield shard, first, (rows >= first) & (rows < first + shard.shape[0])
            first += shard.shape[0]
