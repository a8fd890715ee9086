"""A table whose shards lie one after another in a framework's arrays, for `EmbeddingOperator`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.layouts import Layout
from merlin.loader.tables import as_table
from merlin.loader.tables.table import Bags


@dataclass(frozen=True, eq=False, repr=False)
class StackedTable:
    """`current()` is a row-sharded array or a list of shards. Shard `s` begins at `starts[s]`."""

    layout: Layout
    dim: int
    starts: HostArray
    current: Callable[[], Any]

    dtype = np.dtype(np.float32)
    live = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.size, self.dim

    def gather(self, rows: HostArray, unknown: HostArray) -> Array:
        return as_table(self.current()).gather(self._stacked(rows), unknown)

    def pool(self, bags: Bags, unknown: HostArray) -> Array:
        return as_table(self.current()).pool(replace(bags, rows=self._stacked(bags.rows)), unknown)

    def _stacked(self, rows: HostArray) -> HostArray:
        owners, places = self.layout.locate(np.maximum(rows.ravel(), 0))
        return np.where(rows >= 0, (self.starts[owners] + places).reshape(rows.shape), rows)

    def __repr__(self) -> str:
        return f"StackedTable({self.layout.size} x {self.dim}, shards={self.layout.shards})"
