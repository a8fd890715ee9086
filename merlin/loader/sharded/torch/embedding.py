"""The PyTorch engine: each rank holds one shard, and feeds the tables its own batch."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, distributed

from merlin.loader.errors import UsageWarning
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import checkpoint, vectors
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.engine import warn_of_skipped_step
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, initial_values
from merlin.loader.sharded.routing.router import Features, Inputs, Routed, Weights
from merlin.loader.sharded.torch.gradients import OverflowReport, Pending, by_shard, is_finite
from merlin.loader.sharded.torch.ranks import (
    Exchange,
    Outgoing,
    Ranks,
    Received,
    check_alike,
    check_replicas,
    count_shards,
    settings_of,
)
from merlin.loader.sharded.torch.requests import ShardRuns, add_up, update
from merlin.loader.sharded.torch.shard import Shard, checksum_of

_MANY_LOOKUPS = 100  # More than is usual to accumulate gradients over.
_SAME_VALUES = "they were given different values. Pass the same ones on all ranks."
_SAME_NEW_ROWS = "they loaded different values. Seed the initializers alike, and load again."


class ShardedEmbedding(torch.nn.Module):
    """Embedding tables that are split over ranks. Call it, then `backward()`, then `step()`.

    All ranks must make it, call it, and call `step`, `weights`, `slots`, `set_weights`, `export`,
    `save` and `load` together. If one of these fails on a rank, it raises on all of them.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        group: the ranks. By default the whole job, or this process alone if there is none.
        model_parallel_size: how many consecutive ranks share one copy of the tables. By default
            all. With 2 of 6, ranks 0, 2 and 4 hold shard 0, and ranks 1, 3 and 5 hold shard 1.
        device: where the shard lives. By default the CPU, or under NCCL the current CUDA device.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.

    Examples:
        >>> from merlin.loader.sharded import SGD, FeatureConfig, TableConfig
        >>> from merlin.loader.sharded.torch import ShardedEmbedding
        >>> video = TableConfig("video", vocabulary_size=10, dim=2, initializer=1)
        >>> tables = ShardedEmbedding([FeatureConfig("watched", video)], SGD(0.5))
        >>> tables({"watched": [[3, 4]]})["watched"].sum().backward()
        >>> tables.step()
        >>> tables.weights("video")[3].tolist()
        [0.75, 0.75]
    """

    skipped_steps = 0
    """The number of updates that were left out because a gradient was not finite."""
    last_load: dict[str, LoadCounts] | None = None
    """For each table, the ids or rows that the last `load` has `(kept, added, dropped)`."""
    _may_warn_of_pile = _may_warn_of_skip = True
    _overflow_report: OverflowReport | None = None

    def __init__(
        self,
        features: Iterable[FeatureConfig],
        optimizer: Optimizer | None = None,
        group: distributed.ProcessGroup | None = None,
        model_parallel_size: int | None = None,
        *,
        device: torch.device | str | int | None = None,
        seed: int = 0,
        allow_id_dropping: bool = False,
    ) -> None:
        super().__init__()
        self._ranks = ranks = Ranks(group)
        if device is None:
            device = torch.cuda.current_device() if ranks.needs_cuda else "cpu"
        if torch.device(device).type == "cpu" and not ranks.sends_from_cpu:
            raise ValueError(
                "The tables would be on the CPU, but the group has only NCCL, which cannot send "
                "from there. Leave out device=, or pass group=new_group(backend='gloo')."
            )

        def build() -> tuple[Any, int]:
            shards = count_shards(model_parallel_size, ranks.size)
            placement = Placement(features, optimizer, shards, seed, allow_id_dropping, slices=1)
            self._placement = placement
            self._shard = Shard(placement, ranks.rank % shards, torch.device(device))
            return settings_of(placement), self._shard.fill(initial_values)

        check_alike(ranks.gather("the constructor", build), self._placement.shards)
        first = ranks.rank - self._shard.index
        self._peers = range(first, first + self._placement.shards)
        self._pending: dict[str, Pending] = defaultdict(list)
        self._requires_grad = True
        self.steps = 0
        """The number of updates made so far."""

    def preprocess(
        self, inputs: Mapping[str, Any], weights: Weights = None, *, features: Features = None
    ) -> Routed:
        """Check this rank's ids and sort them by shard. Pure, so any thread may run it ahead.

        Args:
            inputs: each feature's ids, by its name.
            weights: by feature, a weight for each id, or the name of the input that holds them.
            features: the names of the features to route; by default all.
        """
        return self._placement.router.route(inputs, weights, features)

    def forward(
        self, inputs: Inputs, weights: Weights = None, *, features: Features = None
    ) -> dict[str, Tensor]:
        """The activations of each feature, `(batch, ..., dim)`, for this rank's batch.

        Args:
            inputs: the result of `preprocess`, or each feature's ids by its name.
            weights: as for `preprocess`, if the ids are not yet routed.
            features: the names of the features to look up; by default all that were routed. The
                ranks may differ in this.
        """
        tables, device = list(self._placement.tables.values()), self._shard.device
        with self._exchange("a lookup") as asked:
            self._check_pile()
            routed = self._placement.router.ensure_routed(inputs, weights, features)
            # Another rank may ask for a table that this one does not, unless there is none.
            tables = tables if self._ranks.size > 1 else self._placement.tables_of(routed)
            requests = [
                ShardRuns.of(routed.tables[table.name], device)
                if table.name in routed.tables
                else ShardRuns.empty(table.layout, device)
                for table in tables
            ]
            for request in requests:
                for pieces in (request.rows, request.weights, request.lengths):
                    asked.fields.append(dict(zip(self._peers, pieces, strict=True)))
        with self._exchange("a lookup's reply") as answers:
            for i, table in enumerate(tables):
                answers.fields.append(self._answer(table, *asked.received[3 * i : 3 * i + 3]))
        activations: dict[str, Tensor] = {}
        for table, request, answer in zip(tables, requests, answers.received, strict=True):
            if table.name in routed.tables:
                activations |= self._pool(table, routed, request, answer.values)
        return self._placement.in_order(activations)

    def step(self, *, scaler: torch.amp.GradScaler | None = None) -> None:
        """Update the rows whose gradients `backward` has accumulated, and clear those.

        Gradients are averaged over the ranks, as DistributedDataParallel averages dense ones. If
        one is not finite on any rank, no rank changes anything but `skipped_steps`.

        Args:
            scaler: the one that scaled the loss. Call `scaler.update()` afterwards.
        """
        tables, self._may_warn_of_pile = self._placement.trained_tables(), False
        device, ranks = self._shard.device, range(self._ranks.size)
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        # With its number, so that a rank which alone was restored is an error and not a drift.
        with self._exchange(f"step {self.steps}") as sent:
            scale = 1.0 if scaler is None else scaler.get_scale()
            finite = torch.ones(1, dtype=torch.bool, device=device)
            for table in tables:
                assert table.optimizer
                table.optimizer.formula(self.steps)  # A bad rate stops all ranks before a change.
                fields = by_shard(table, self._pending[table.name], scale, device)
                # Every rank that holds a replica of a shard gets its gradients.
                sent.fields.extend({rank: f[rank % len(f)] for rank in ranks} for f in fields)
                for gradient in fields[-1]:
                    finite &= is_finite(gradient)
            sent.fields.append(dict.fromkeys(ranks, finite))
        skips = not sent.received[-1].values.all()
        if scaler is not None:
            self._overflow_report = self._overflow_report or OverflowReport()
            self._overflow_report.send(scaler, skips, device)
        self.zero_grad()
        if skips:
            self.skipped_steps += 1
            if self._may_warn_of_skip and scaler is None:  # A scaler overflows to find its scale.
                self._may_warn_of_skip = False
                warn_of_skipped_step()
            return
        for i, table in enumerate(tables):
            assert table.optimizer
            rows, weights, lengths, gradients = (f.values for f in sent.received[4 * i : 4 * i + 4])
            runs = rows, weights / self._ranks.size, lengths
            arrays = list(self._shard.arrays[table.name].values())
            update(arrays, table.optimizer, self.steps, runs, gradients)
        self.steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that this rank has accumulated since the last `step`.

        Args:
            set_to_none: has no effect, since no gradient is kept.
        """
        self._pending.clear()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the tables for the lookups that follow, or let them train again.

        Args:
            requires_grad: false freezes them.
        """
        self._requires_grad = requires_grad
        return self

    def table(self, name: str) -> StackedTable:
        """One table for `EmbeddingOperator`, which then always reads its current weights.

        The operator cannot ask other ranks, so this rank must hold all of the table's rows.

        Args:
            name: the table's name.
        """
        table, arrays = self._placement.table(name), self._shard.arrays[name]
        if table.layout.owners != [self._shard.index]:
            raise ValueError(
                f"Other ranks hold rows of table {name!r}. Use model_parallel_size=1, or export "
                "the table and read it with EmbeddingOperator.from_file."
            )
        starts, current = np.zeros(table.layout.shards, np.int64), partial(arrays.get, WEIGHTS)
        return StackedTable(table.layout, table.dim, starts, current, ids=table.ids)

    def weights(self, name: str) -> HostArray:
        """A NumPy copy of a whole table, `(vocabulary_size, dim)`, on every rank.

        Args:
            name: the table's name.
        """
        return self._collect(self._table_for("reading the weights of", name), WEIGHTS)

    def slots(self, name: str) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name.

        Args:
            name: the table's name.
        """
        table = self._table_for("reading the slots of", name)
        return {slot: self._collect(table, slot) for slot in table.array_names[1:]}

    def set_weights(self, name: str, values: Any, ids: Any = None) -> None:
        """Overwrite rows of a table, as with pretrained vectors. Their slots stay as they are.

        Args:
            name: the table's name.
            values: a vector for each of `ids`, or else for each row. The unknown row may be left
                out. Every rank passes the same, and takes its own rows.
            ids: the table's ids, or row numbers if it has none. Ids that it lacks are left out.
        """
        with self._exchange(f"setting the weights of {name!r}"):
            table = self._placement.table(name)
            source = vectors.given_weights(table, values, ids)
        if self._ranks.size > self._placement.shards:
            checksum = checksum_of(source(table, WEIGHTS, self._shard.index))
            self._check_replicas("set_weights", checksum, _SAME_VALUES)
        self._shard.write(table, WEIGHTS, source)

    def export(self, name: str, path: Folder) -> None:
        """Write a table to Parquet as the columns `id` and `vector`, without its unknown row.

        Args:
            name: the table's name.
            path: a local file, which rank 0 writes. It appears once it is whole.
        """
        table = self._table_for("exporting", name)
        blocks = self._stream(table, WEIGHTS, receivers=[0])
        with self._exchange(f"exporting {name!r}"):
            try:
                if self._ranks.rank == 0:
                    vectors.export(table, path, blocks)
            finally:
                deque(blocks, maxlen=0)  # Every rank takes part in every block, whatever fails.

    def save(self, folder: Folder, *, keep: int = 1) -> None:
        """Write the ids, weights, slots and step. Earlier saves last until this one is whole.

        Args:
            folder: where to write. All ranks must see the same one.
            keep: how many of the folder's latest checkpoints stay, this one included.
        """

        def together(action: Callable[[], None]) -> None:
            with self._exchange("save"):
                action()

        leader = self._ranks.rank == 0
        pieces = self._shard.pieces() if 0 in self._peers else ()  # The others are replicas.
        checkpoint.save(
            folder, self._placement, self.steps, pieces, keep=keep, leader=leader, together=together
        )

    def load(
        self,
        folder: Folder,
        *,
        weights_only: bool = False,
        strict: bool = True,
        step: int | None = None,
    ) -> None:
        """Read this rank's rows, by id, from a checkpoint of any shard count, layout or engine.

        Args:
            folder: one that any engine has saved to.
            weights_only: start the slots and the step afresh, as for a new optimizer.
            strict: if false, ids, rows and tables that the checkpoint lacks start afresh, and
                those that only it has are dropped. `last_load` has the counts.
            step: which of the folder's checkpoints to read; by default the latest.
        """
        with self._exchange("load"):
            own = [self._shard.index]
            saved = Checkpoint(
                folder, self._placement, weights_only, strict=strict, step=step, shards=own
            )
        with self._exchange(f"loading step {saved.step}"):
            pass  # Ranks that have found different checkpoints raise here, before any change.
        with self._exchange("load"):
            checksum = self._shard.fill(saved.read)
        self.zero_grad()
        self.steps, self.last_load = saved.step, saved.counts
        if self._ranks.size > self._placement.shards:
            self._check_replicas("load", checksum, _SAME_NEW_ROWS)

    def get_extra_state(self) -> dict[str, Any]:
        ids = self._placement.id_digests
        return {"steps": self.steps, "arrays": self._shard.state()} | ({"ids": ids} if ids else {})

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        self._placement.check_ids(state.get("ids", {}), "The state_dict", "save and load")
        self._shard.restore(state.get("arrays", {}))
        self.zero_grad()
        self.steps = state["steps"]

    def __repr__(self) -> str:
        return self._placement.describe()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to` and `cuda` to their device. The tables stay float32."""
        moved = fn(torch.empty(0, dtype=torch.float32, device=self._shard.device))
        if moved.dtype != torch.float32:
            warnings.warn(
                f"Sharded tables and their activations stay float32, and do not become "
                f"{moved.dtype}. Cast the activations, or use torch.autocast.",
                UsageWarning,
                stacklevel=3,
            )
        self._shard.move(moved.device)
        return self

    def _table_for(self, operation: str, name: str) -> PlacedTable:
        """Raises on all ranks unless all have named the same table."""
        with self._exchange(f"{operation} table {name!r}"):
            return self._placement.table(name)

    def _check_replicas(self, operation: str, checksum: int, fault: str) -> None:
        checksums = self._ranks.gather(operation, lambda: checksum)
        check_replicas(checksums, self._placement.shards, fault)

    def _check_pile(self) -> None:
        lookups = max(map(len, self._pending.values()), default=0)
        if self._may_warn_of_pile and lookups >= _MANY_LOOKUPS:
            self._may_warn_of_pile = False
            warnings.warn(
                f"The sharded tables hold the gradients of {lookups} lookups, and step() has never "
                "been called, so they do not learn and memory grows. Call tables.step() after "
                "backward(), or freeze them with tables.requires_grad_(False).",
                UsageWarning,
                stacklevel=2,
            )

    def _answer(
        self, table: PlacedTable, rows: Received, weights: Received, lengths: Received
    ) -> Outgoing:
        own = self._shard.arrays[table.name][WEIGHTS]
        sums = add_up(own, rows.values, weights.values, lengths.values)
        return dict(enumerate(torch.split(sums, lengths.counts)))

    def _pool(
        self, table: PlacedTable, routed: Routed, request: ShardRuns, sums: Tensor
    ) -> dict[str, Tensor]:
        """Add the shards' vectors into their bags, and have autograd report their gradient."""

        def keep(leaf: Tensor) -> None:
            assert leaf.grad is not None
            self._pending[table.name].append((request, leaf.grad.detach()))
            leaf.grad = None

        if table.optimizer and self._requires_grad and torch.is_grad_enabled():
            sums = sums.detach().requires_grad_()
            sums.register_post_accumulate_grad_hook(keep)  # type: ignore[no-untyped-call]
        routes, rows = routed.tables[table.name], routed.num_rows
        bags = sums.new_zeros((rows * routes.width, table.dim))
        bags = bags.index_add_(0, request.bags, sums).view(rows, routes.width, table.dim)
        return {
            span.feature: bags[:, span.start : span.stop]
            .contiguous()
            .view(rows, *span.shape, table.dim)
            for span in routes.spans
        }

    def _collect(self, table: PlacedTable, array_name: str) -> HostArray:
        whole = np.empty((table.layout.size, table.width(array_name)), np.float32)
        for rows, values in self._stream(table, array_name, self._peers):
            whole[rows.start : rows.stop] = values
        return whole

    def _stream(
        self, table: PlacedTable, array_name: str, receivers: Sequence[int]
    ) -> Iterator[tuple[range, HostArray]]:
        """The blocks of an array, which hold its values on those of `receivers` that are peers."""
        index = self._shard.index

        def gather(parts: dict[int, Any]) -> dict[int, Any]:
            pieces = {
                rank: parts[index][: None if rank in receivers else 0] for rank in self._peers
            }
            with self._exchange(f"reading the {array_name} of {table.name!r}") as exchange:
                exchange.fields.append(pieces)
            [got] = exchange.received
            received = torch.split(got.values.cpu(), got.counts)
            return dict(enumerate(received[rank] for rank in self._peers if len(got.values)))

        return table.stream(array_name, {index: self._shard.arrays[table.name][array_name]}, gather)

    def _exchange(self, operation: str) -> AbstractContextManager[Exchange]:
        width = 4 * len(self._placement.tables) + 1
        return self._ranks.exchange(operation, width, self._shard.device)
