"""One rank's shard among those of its peers: lookups, and whole arrays that pass between them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement
from merlin.loader.sharded.routing.router import Features, Inputs, Routed, Weights
from merlin.loader.sharded.torch.ranks import Exchange, Outgoing, Ranks, Received, check_replicas
from merlin.loader.sharded.torch.requests import ShardRuns, add_up
from merlin.loader.sharded.torch.shard import Shard


class ShardGroup:
    """`peers` are the ranks that hold one copy of the tables together with this one."""

    def __init__(self, placement: Placement, ranks: Ranks, shard: Shard) -> None:
        self.placement, self.ranks, self.shard = placement, ranks, shard
        first = ranks.rank - shard.index
        self.peers = range(first, first + placement.shards)
        self.restored_to: int | None = None
        """The step that this rank was restored to by itself, until all ranks have compared it."""

    @property
    def has_replicas(self) -> bool:
        return self.ranks.size > self.placement.shards

    @property
    def lacks_rows(self) -> bool:
        own = [self.shard.index]
        return any(table.layout.owners != own for table in self.placement.tables.values())

    @contextmanager
    def exchange(self, operation: str, *, replaces: bool = False) -> Iterator[Exchange]:
        """`Ranks.exchange`. All must have been restored alike, unless it `replaces` the rows."""
        compares = self.restored_to is not None and not replaces
        operation += f" (restored to step {self.restored_to})" if compares else ""
        width = 4 * len(self.placement.tables) + 1
        with self.ranks.exchange(operation, width, self.shard.device) as exchange:
            yield exchange
        if compares:
            self.restored_to = None

    def table_for(self, operation: str, name: str) -> PlacedTable:
        """Raises on all ranks unless all have named the same table."""
        with self.exchange(f"{operation} table {name!r}"):
            return self.placement.table(name)

    def check_replicas(self, operation: str, checksum: int, fault: str) -> None:
        checksums = self.ranks.gather(operation, lambda: checksum)
        check_replicas(checksums, self.placement.shards, fault)

    def look_up(
        self, inputs: Inputs, weights: Weights, features: Features, refusal: Exception | None
    ) -> tuple[Routed, dict[str, tuple[ShardRuns, Tensor]]]:
        """For each table that is read, this rank's runs and the sum of each.

        A `refusal` on any rank is raised on all of them instead.
        """
        tables, device = list(self.placement.tables.values()), self.shard.device
        with self.exchange("a lookup") as asked:
            if refusal:
                raise refusal
            routed = self.placement.router.ensure_routed(inputs, weights, features)
            # Another rank may ask for a table that this one does not, unless there is none.
            tables = tables if self.ranks.size > 1 else self.placement.tables_of(routed)
            requests = [
                ShardRuns.of(routed.tables[table.name], device)
                if table.name in routed.tables
                else ShardRuns.empty(table.layout, device)
                for table in tables
            ]
            for request in requests:
                for pieces in (request.rows, request.weights, request.lengths):
                    asked.fields.append(dict(zip(self.peers, pieces, strict=True)))
        with self.exchange("a lookup's reply") as answers:
            for i, table in enumerate(tables):
                answers.fields.append(self._answer(table, *asked.received[3 * i : 3 * i + 3]))
        return routed, {
            table.name: (request, answer.values)
            for table, request, answer in zip(tables, requests, answers.received, strict=True)
            if table.name in routed.tables
        }

    def collect(self, table: PlacedTable, array_name: str) -> HostArray:
        whole = np.empty((table.layout.size, table.width(array_name)), np.float32)
        for rows, values in self.stream(table, array_name, self.peers):
            whole[rows.start : rows.stop] = values
        return whole

    def stream(
        self, table: PlacedTable, array_name: str, receivers: Sequence[int]
    ) -> Iterator[tuple[range, HostArray]]:
        """The blocks of an array, which hold its values on those of `receivers` that are peers."""
        index = self.shard.index

        def gather(parts: dict[int, Any]) -> Mapping[int, Any]:
            pieces = {rank: parts[index][: None if rank in receivers else 0] for rank in self.peers}
            with self.exchange(f"reading the {array_name} of {table.name!r}") as exchange:
                exchange.fields.append(pieces)
            [got] = exchange.received
            received = torch.split(got.values.cpu(), got.counts)
            return dict(enumerate(received[rank] for rank in self.peers if len(got.values)))

        return table.stream(array_name, {index: self.shard.arrays[table.name][array_name]}, gather)

    def _answer(
        self, table: PlacedTable, rows: Received, weights: Received, lengths: Received
    ) -> Outgoing:
        own = self.shard.arrays[table.name][WEIGHTS]
        sums = add_up(own, rows.values, weights.values, lengths.values)
        return dict(enumerate(torch.split(sums, lengths.counts)))


def pool(table: PlacedTable, routed: Routed, runs: ShardRuns, sums: Tensor) -> dict[str, Tensor]:
    """The activations of a table's features: the shards' vectors, added into their bags."""
    routes, rows = routed.tables[table.name], routed.num_rows
    bags = sums.new_zeros((rows * routes.width, table.dim))
    bags = bags.index_add_(0, runs.bags, sums).view(rows, routes.width, table.dim)
    return {
        span.feature: bags[:, span.start : span.stop]
        .contiguous()
        .view(rows, *span.shape, table.dim)
        for span in routes.spans
    }
