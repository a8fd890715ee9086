"""The PyTorch engine: each rank holds one shard, and feeds the tables its own batch."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from merlin.loader.arguments import check_choice
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import checkpoint, vectors
from merlin.loader.sharded.checkpoint import Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, Placement, initial_values
from merlin.loader.sharded.routing.router import Features, Inputs, Routed, Weights
from merlin.loader.sharded.torch.group import ShardGroup, pool
from merlin.loader.sharded.torch.module import ShardModule
from merlin.loader.sharded.torch.ranks import Ranks, check_alike, count_shards, settings_of
from merlin.loader.sharded.torch.shard import Shard, checksum_of

_SAME_VALUES = "they were given different values. Pass the same ones on all ranks."
_SAME_NEW_ROWS = "they loaded different values. Seed the initializers alike, and load again."


class ShardedEmbedding(ShardModule):
    """Embedding tables that are split over ranks.

    They step with the PyTorch optimizer that is given their `parameters()`, and follow its scaler,
    clipping and `zero_grad`. The update itself is that of their own `optimizer`.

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
        file_per_rank: let a rank pickle its own rows, because every rank keeps a file of its own.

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

    last_load: dict[str, LoadCounts] | None = None
    """For each table, the ids or rows that the last `load` has `(kept, added, dropped)`."""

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
        file_per_rank: bool = False,
    ) -> None:
        ranks = Ranks(group)
        if device is None:
            device = torch.cuda.current_device() if ranks.needs_cuda else "cpu"
        if torch.device(device).type == "cpu" and not ranks.sends_from_cpu:
            raise ValueError(
                "The tables would be on the CPU, but the group has only NCCL, which cannot send "
                "from there. Leave out device=, or pass group=new_group(backend='gloo')."
            )

        built: list[ShardGroup] = []

        def build() -> tuple[Any, int]:
            check_choice("file_per_rank", file_per_rank, (False, True))
            shards = count_shards(model_parallel_size, ranks.size)
            placement = Placement(features, optimizer, shards, seed, allow_id_dropping, slices=1)
            shard = Shard(placement, ranks.rank % shards, torch.device(device))
            built.append(ShardGroup(placement, ranks, shard))
            return settings_of(placement), shard.fill(initial_values)

        check_alike(ranks.gather("the constructor", build), built[0].placement.shards)
        super().__init__(built[0], file_per_rank)

    @property
    def steps(self) -> int:
        """The number of updates made so far."""
        return self._training.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._training.steps = steps

    @property
    def skipped_steps(self) -> int:
        """The number of updates that were left out because a gradient was not finite."""
        return self._training.skipped_steps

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
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise RuntimeError(
                "Sharded tables cannot be traced, since the trace would give the example's vectors "
                "for any ids. Look them up outside the traced model, and pass it the activations."
            )
        routed, found = self._group.look_up(inputs, weights, features, self._training.refusal())
        activations: dict[str, Tensor] = {}
        for name, (runs, sums) in found.items():
            table = self._placement.tables[name]
            activations |= pool(table, routed, runs, self._training.watched(table, runs, sums))
        return self._placement.in_order(activations)

    def step(self, *, scaler: torch.amp.GradScaler | None = None) -> None:
        """Update the rows whose gradients `backward` has accumulated, and clear those.

        An optimizer that has the tables' `parameters()` does this, and then the call does nothing.
        Gradients are averaged over the ranks, as DistributedDataParallel averages dense ones. If
        one is not finite on any rank, no rank changes anything but `skipped_steps`.

        Args:
            scaler: the one that scaled the loss. Only a rank that has had no loss needs it.
        """
        self._training.step(scaler)

    def table(self, name: str) -> StackedTable:
        """One table for `EmbeddingOperator`, which then always reads its current weights.

        The operator cannot ask other ranks, so this rank must hold all of the table's rows.

        Args:
            name: the table's name.
        """
        table, arrays = self._placement.table(name), self._group.shard.arrays[name]
        if table.layout.owners != [self._group.shard.index]:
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
        return self._group.collect(self._group.table_for("reading the weights of", name), WEIGHTS)

    def slots(self, name: str) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name.

        Args:
            name: the table's name.
        """
        table = self._group.table_for("reading the slots of", name)
        return {slot: self._group.collect(table, slot) for slot in table.array_names[1:]}

    def set_weights(self, name: str, values: Any, ids: Any = None) -> None:
        """Overwrite rows of a table, as with pretrained vectors. Their slots stay as they are.

        Args:
            name: the table's name.
            values: a vector for each of `ids`, or else for each row. The unknown row may be left
                out. Every rank passes the same, and takes its own rows.
            ids: the table's ids, or row numbers if it has none. Ids that it lacks are left out.
        """
        with self._group.exchange(f"setting the weights of {name!r}"):
            table = self._placement.table(name)
            source = vectors.given_weights(table, values, ids)
        if self._group.has_replicas:
            checksum = checksum_of(source(table, WEIGHTS, self._group.shard.index))
            self._group.check_replicas("set_weights", checksum, _SAME_VALUES)
        self._group.shard.write(table, WEIGHTS, source)

    def export(self, name: str, path: Folder) -> None:
        """Write a table to Parquet as the columns `id` and `vector`, for `from_file` to serve.

        Args:
            name: the table's name.
            path: a local file, which rank 0 writes. It appears once it is whole.
        """
        table = self._group.table_for("exporting", name)
        blocks = self._group.stream(table, WEIGHTS, receivers=[0])
        with self._group.exchange(f"exporting {name!r}"):
            try:
                if self._group.ranks.rank == 0:
                    vectors.export(table, path, blocks)
            finally:
                deque(blocks, maxlen=0)  # Every rank takes part in every block, whatever fails.

    def save(self, folder: Folder, *, keep: int | None = None) -> None:
        """Write the ids, weights, slots and step. Earlier saves last until this one is whole.

        Args:
            folder: where to write. All ranks must see the same one.
            keep: how many of the folder's latest checkpoints stay, this one included. By default
                as many as the last save kept, or else one.
        """
        group = self._group
        pieces = group.shard.pieces() if 0 in group.peers else ()  # The others are replicas.
        means = {"leader": group.ranks.rank == 0, **self._as_one("save")}
        checkpoint.save(folder, self._placement, self.steps, pieces, keep=keep, **means)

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
        saved = checkpoint.open_together(
            folder,
            self._placement,
            weights_only=weights_only,
            strict=strict,
            step=step,
            shards=[self._group.shard.index],
            **self._as_one("load", replaces=True),
        )
        with self._group.exchange("load", replaces=True):
            checksum = self._group.shard.fill(saved.read)
        self.zero_grad()
        self.steps, self.last_load, self._group.restored_to = saved.step, saved.counts, None
        if self._group.has_replicas:
            self._group.check_replicas("load", checksum, _SAME_NEW_ROWS)

    def __repr__(self) -> str:
        return self._placement.describe()

    def _as_one(self, operation: str, replaces: bool = False) -> dict[str, Any]:
        """The `together` and `gather` with which the ranks share a checkpoint."""

        def together(action: Callable[[], None]) -> None:
            with self._group.exchange(operation, replaces=replaces):
                action()

        def gather(text: str) -> list[str]:
            return self._group.ranks.gather(operation, lambda: text)

        return {"together": together, "gather": gather}
