"""The PyTorch engine: each rank holds one shard, and feeds the tables its own batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, distributed

from merlin.loader.arguments import check_integer
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import checkpoint
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, initial_values
from merlin.loader.sharded.routed import Routed
from merlin.loader.sharded.router import Weights
from merlin.loader.sharded.torch.ranks import Exchange, Field, Ranks, Received
from merlin.loader.sharded.torch.requests import Request, add_up, update
from merlin.loader.sharded.torch.shard import Shard


class ShardedEmbedding(torch.nn.Module):
    """Embedding tables that are split over ranks. Call it, then `backward()`, then `step()`.

    All ranks must make it, call it, and call `step`, `weights`, `slots`, `save` and `load`
    together. If one of these fails on a rank, it raises on all of them.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        group: the ranks. By default the whole job, or this process alone if there is none.
        model_parallel_size: how many consecutive ranks share one copy of the tables. By default
            all. With 2 of 6, ranks 0, 2 and 4 hold shard 0, and ranks 1, 3 and 5 hold shard 1.
        device: where the shard lives. By default the CPU, or under NCCL the current CUDA device.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.
    """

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

        def build() -> tuple[Any, int]:
            shards = _count_shards(model_parallel_size, ranks.size)
            self._placement = placement = Placement(
                features,
                optimizer,
                shards=shards,
                slices=1,
                seed=seed,
                allow_id_dropping=allow_id_dropping,
            )
            self._shard = Shard(placement, ranks.rank % shards, torch.device(device))
            tables = [(one.dim, _settings(one.optimizer)) for one in placement.tables.values()]
            return (placement.router, tables, seed), self._shard.fill(initial_values)

        _check_alike(ranks.gather("the constructor", build), self._placement.shards)
        first = ranks.rank - self._shard.index
        self._peers = range(first, first + self._placement.shards)
        self._pending: dict[str, list[tuple[Request, Tensor]]] = defaultdict(list)
        self._requires_grad = True
        self.steps = 0
        """The number of updates made so far."""

    def preprocess(self, inputs: Mapping[str, Any], weights: Weights = None) -> Routed:
        """Check this rank's ids and sort them by shard. Pure, so any thread may run it ahead."""
        return self._placement.router.route(inputs, weights)

    def forward(
        self, inputs: Routed | Mapping[str, Any], weights: Weights = None
    ) -> dict[str, Tensor]:
        """The activations of each feature, `(batch, ..., dim)`, for this rank's batch."""
        tables = list(self._placement.tables.values())
        with self._exchange("a lookup") as asked:
            routed = self._placement.router.ensure_routed(inputs, weights)
            requests = [Request.of(routed.tables[one.name], self._shard.device) for one in tables]
            for request in requests:
                for pieces in (request.rows, request.weights, request.lengths):
                    asked.fields.append(dict(zip(self._peers, pieces, strict=True)))
        with self._exchange("a lookup's reply") as answers:
            for i, table in enumerate(tables):
                answers.fields.append(self._answer(table, *asked.received[3 * i : 3 * i + 3]))
        activations: dict[str, Tensor] = {}
        for table, request, vectors in zip(tables, requests, answers.received, strict=True):
            activations |= self._pool(table, routed, request, vectors.values)
        return {feature.name: activations[feature.name] for feature in self._placement.features}

    def step(self) -> None:
        """Update the rows whose gradients `backward` has accumulated, and clear those.

        Gradients are averaged over the ranks, as DistributedDataParallel averages dense ones.
        """
        tables = [table for table in self._placement.tables.values() if table.optimizer]
        if not tables:
            raise ValueError("No table has an optimizer. Pass one, such as optimizer=Adagrad(0.1).")
        # With its number, so that a rank which alone was restored is an error and not a drift.
        with self._exchange(f"step {self.steps}") as sent:
            for table in tables:
                sent.fields.extend(self._gradients(table))
        for i, table in enumerate(tables):
            assert table.optimizer
            rows, weights, lengths, gradients = (f.values for f in sent.received[4 * i : 4 * i + 4])
            runs = rows, weights / self._ranks.size, lengths
            arrays = list(self._shard.arrays[table.name].values())
            update(arrays, table.optimizer, self.steps, runs, gradients)
        self.zero_grad()
        self.steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that this rank has accumulated since the last `step`."""
        self._pending.clear()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the tables for the lookups that follow, or let them train again."""
        self._requires_grad = requires_grad
        return self

    def weights(self, name: str) -> HostArray:
        """A NumPy copy of a whole table, `(vocabulary_size, dim)`, on every rank."""
        return self._collect(self._placement.table(name), WEIGHTS)

    def slots(self, name: str) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name."""
        table = self._placement.table(name)
        return {slot: self._collect(table, slot) for slot in table.array_names[1:]}

    def save(self, folder: Folder) -> None:
        """Write the weights, slots and step to a folder that all ranks share."""

        def together(action: Callable[[], None]) -> None:
            with self._exchange("save"):
                action()

        leader = self._ranks.rank == 0
        pieces = self._shard.pieces() if 0 in self._peers else ()  # The others are replicas.
        checkpoint.save(
            folder, self._placement, self.steps, pieces, leader=leader, together=together
        )

    def load(self, folder: Folder, *, weights_only: bool = False) -> None:
        """Read this rank's rows from a checkpoint of any shard count, layout or engine.

        `weights_only` starts the slots and the step afresh, as for a new optimizer.
        """
        with self._exchange("load"):
            saved = Checkpoint(folder, self._placement, weights_only)
        with self._exchange("load"):
            self._shard.fill(saved.read)
        self.zero_grad()
        self.steps = saved.step

    def get_extra_state(self) -> dict[str, Any]:
        return {"steps": self.steps, "arrays": self._shard.state()}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        self._shard.restore(state.get("arrays", {}))
        self.zero_grad()
        self.steps = state["steps"]

    def __repr__(self) -> str:
        return self._placement.describe()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to` and `cuda` to their device. The tables stay float32."""
        self._shard.move(fn(torch.empty(0, device=self._shard.device)).device)
        return self

    def _answer(
        self, table: PlacedTable, rows: Received, weights: Received, lengths: Received
    ) -> Field:
        own = self._shard.arrays[table.name][WEIGHTS]
        vectors = add_up(own, rows.values, weights.values, lengths.values)
        return dict(enumerate(torch.split(vectors, lengths.counts)))

    def _pool(
        self, table: PlacedTable, routed: Routed, request: Request, vectors: Tensor
    ) -> dict[str, Tensor]:
        """Add the shards' vectors into their bags, and have autograd report their gradient."""

        def keep(leaf: Tensor) -> None:
            assert leaf.grad is not None
            self._pending[table.name].append((request, leaf.grad.detach()))
            leaf.grad = None

        if table.optimizer and self._requires_grad and torch.is_grad_enabled():
            vectors = vectors.detach().requires_grad_()
            vectors.register_post_accumulate_grad_hook(keep)  # type: ignore[no-untyped-call]
        routes, rows = routed.tables[table.name], routed.num_rows
        bags = vectors.new_zeros((rows * routes.width, table.dim))
        bags = bags.index_add_(0, request.bags, vectors).view(rows, routes.width, table.dim)
        return {
            span.feature: bags[:, span.start : span.stop]
            .contiguous()
            .view(rows, *span.shape, table.dim)
            for span in routes.spans
        }

    def _gradients(self, table: PlacedTable) -> list[Field]:
        """The runs and their gradients, for every rank that holds a replica of their shard.

        They travel here and not in `backward`, so that a rank whose loss leaves a table out keeps
        nobody waiting, and nothing interleaves with the dense part's all-reduce.
        """
        assert table.optimizer
        table.optimizer.formula(self.steps)  # A bad learning rate stops all ranks before a change.
        shards, device = self._placement.shards, self._shard.device
        pending = self._pending[table.name] or [
            (Request.empty(table.layout, device), self._shard.arrays[table.name][WEIGHTS][:0])
        ]
        lookups = [
            (one.rows, one.weights, one.lengths, torch.split(gradient, [*map(len, one.lengths)]))
            for one, gradient in pending
        ]
        fields = (_join_by_shard(field) for field in zip(*lookups, strict=True))
        return [{rank: f[rank % shards] for rank in range(self._ranks.size)} for f in fields]

    def _collect(self, table: PlacedTable, array_name: str) -> HostArray:
        whole = np.empty((table.layout.size, table.dim), np.float32)
        own = self._shard.arrays[table.name][array_name]
        for block in table.blocks(range(table.layout.height)):
            with self._exchange(f"reading the {array_name} of {table.name!r}") as exchange:
                exchange.fields.append(dict.fromkeys(self._peers, own[block]))
            [got] = exchange.received
            parts = torch.split(got.values.cpu(), got.counts)
            for shard, rank in enumerate(self._peers):
                rows = table.layout.rows(shard)[block]
                whole[rows.start : rows.stop : rows.step] = parts[rank].numpy()
        return whole

    def _exchange(self, operation: str) -> AbstractContextManager[Exchange]:
        return self._ranks.exchange(operation, 4 * len(self._placement.tables), self._shard.device)


def _join_by_shard(lookups: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    return lookups[0] if len(lookups) == 1 else [*map(torch.cat, zip(*lookups, strict=True))]


def _count_shards(model_parallel_size: int | None, ranks: int) -> int:
    if model_parallel_size is None:
        return ranks
    shards = check_integer("model_parallel_size", model_parallel_size, 1)
    if ranks % shards:
        raise ValueError(
            f"model_parallel_size must divide the number of ranks, {ranks}; got {shards}."
        )
    return shards


def _settings(optimizer: Optimizer | None) -> tuple[str, list[Any]]:
    """All that ranks can compare of an optimizer: a schedule is only known to be one."""
    values = vars(optimizer).values() if optimizer else ()
    return type(optimizer).__name__, [None if callable(each) else float(each) for each in values]


def _check_alike(built: list[tuple[Any, int]], shards: int) -> None:
    """Given each rank's arguments and the checksum of its initial values."""
    for rank, (arguments, _) in enumerate(built):
        if arguments != built[0][0]:
            raise ValueError(
                f"Ranks 0 and {rank} describe different tables. Give all ranks the same features, "
                "in the same order, and the same optimizer, model_parallel_size and seed."
            )
    for rank, (_, checksum) in enumerate(built):
        if checksum != built[rank % shards][1]:
            raise ValueError(
                f"Ranks {rank % shards} and {rank} hold the same rows, but their initial values "
                "differ. Seed the tables' initializers alike on all ranks."
            )
