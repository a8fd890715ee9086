"""A sharded table as `EmbeddingOperator` reads it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.columns.backends import HOST
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.ids import TableIds
from merlin.loader.sharded.layouts import Layout
from merlin.loader.tables import as_table
from merlin.loader.tables.table import Bags


@dataclass(frozen=True, eq=False, repr=False)
class LiveTable:
    """What every engine's table tells the operator. It is read anew for each batch."""

    layout: Layout
    dim: int
    ids: TableIds | None = field(default=None, kw_only=True)

    dtype = np.dtype(np.float32)
    backend = HOST
    live = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.size, self.dim

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape[0]} x {self.dim}, shards={self.layout.shards})"


@dataclass(frozen=True, eq=False, repr=False)
class StackedTable(LiveTable):
    """Shards that lie one after another in a framework's arrays. Shard `s` begins at `starts[s]`.

    `current()` gives them, as one array that is sharded by rows or as a list.
    """

    starts: HostArray
    current: Callable[[], Any]

    def gather(self, rows: HostArray, unknown: HostArray) -> Array:
        return as_table(self.current()).gather(self._stacked(rows), unknown)

    def pool(self, bags: Bags, unknown: HostArray) -> Array:
        return as_table(self.current()).pool(replace(bags, rows=self._stacked(bags.rows)), unknown)

    def _stacked(self, rows: HostArray) -> HostArray:
        owners, places = self.layout.locate(np.maximum(rows.ravel(), 0))
        return np.where(rows >= 0, (self.starts[owners] + places).reshape(rows.shape), rows)
