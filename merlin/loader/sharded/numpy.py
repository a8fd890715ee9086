"""The NumPy engine: every shard in this process."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from merlin.loader.arrays import to_numpy
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.kernels.route import add_partitions
from merlin.loader.kernels.update import update_rows
from merlin.loader.sharded import checkpoint
from merlin.loader.sharded.checkpoint import Checkpoint, Folder, Piece
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.partitions import by_shard
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement
from merlin.loader.sharded.routed import Routed
from merlin.loader.sharded.router import Weights
from merlin.loader.sharded.storage import MappedFiles, in_memory
from merlin.loader.sharded.table import ShardedTable

Inputs = Routed | Mapping[str, Any]


class ShardedEmbedding:
    """Embedding tables, split into `shards` separate arrays each, with sparse training.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        directory: keeps the shards in memory-mapped files there, so that they can exceed memory.
            The files are working space and go when this object does; `save` keeps the values.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.
    """

    def __init__(
        self,
        features: Iterable[FeatureConfig],
        optimizer: Optimizer | None = None,
        shards: int = 1,
        *,
        directory: Folder | None = None,
        seed: int = 0,
        allow_id_dropping: bool = False,
    ) -> None:
        # As many slices as shards, as on a mesh, so that a capacity means the same there.
        self._placement = Placement(
            features,
            optimizer,
            shards=shards,
            slices=shards,
            seed=seed,
            allow_id_dropping=allow_id_dropping,
        )
        self._allocate = in_memory if directory is None else MappedFiles(directory)
        self._shards = {
            table.name: {
                shard: {name: self._allocate(table, name, shard) for name in table.array_names}
                for shard in table.layout.owners
            }
            for table in self._placement.tables.values()
        }
        self.step = 0
        """The number of updates made so far."""

    def preprocess(self, inputs: Mapping[str, Any], weights: Weights = None) -> Routed:
        """Check a batch's ids and sort them by shard. Pure, so any thread may run it ahead."""
        return self._placement.router.route(inputs, weights)

    def lookup(self, inputs: Inputs, weights: Weights = None) -> dict[str, HostArray]:
        """The activations of each feature, `(batch, ..., dim)`, from routed or plain inputs."""
        routed = self._placement.router.ensure_routed(inputs, weights)
        activations = {}
        for table in self._placement.tables.values():
            routes = routed.tables[table.name]
            by_slice, by_sample = self._bag_buffer(table, routed)
            by_slice.fill(0)
            for shard, partitions in by_shard(routes, self._shards[table.name]):
                add_partitions(self._shards[table.name][shard][WEIGHTS], *partitions, by_slice)
            for span in routes.spans:
                pooled = np.ascontiguousarray(by_sample[:, span.start : span.stop])
                activations[span.feature] = pooled.reshape(len(pooled), *span.shape, table.dim)
        return {feature.name: activations[feature.name] for feature in self._placement.features}

    def apply_gradients(
        self, inputs: Inputs, gradients: Mapping[str, Any], weights: Weights = None
    ) -> None:
        """Update the rows that `inputs` looked up, given the gradient of each activation."""
        routed = self._placement.router.ensure_routed(inputs, weights)
        updates = {}  # Whatever can fail comes before the first change.
        for table in self._placement.trained_tables(routed, gradients):
            assert table.optimizer
            rule, constants = table.optimizer.formula(self.step)
            by_slice = self._gradient_buffer(table, routed, gradients)
            updates[table.name] = by_slice, rule, tuple(map(float, constants))
        for name, update in updates.items():
            for shard, partitions in by_shard(routed.tables[name], self._shards[name]):
                update_rows(list(self._shards[name][shard].values()), *partitions, *update)
        self.step += 1

    def table(self, name: str) -> ShardedTable:
        """One table for `EmbeddingOperator`, which then always reads its current weights."""
        table = self._placement.table(name)
        shards = {shard: arrays[WEIGHTS] for shard, arrays in self._shards[name].items()}
        return ShardedTable(table.layout, table.dim, shards)

    def weights(self, name: str) -> HostArray:
        """A copy of a whole table, `(vocabulary_size, dim)`."""
        return self._collect(self._placement.table(name), WEIGHTS)

    def slots(self, name: str) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name."""
        table = self._placement.table(name)
        return {slot: self._collect(table, slot) for slot in table.array_names[1:]}

    def save(self, folder: Folder) -> None:
        """Write the weights, slots and step. The previous save lasts until this one is whole."""
        checkpoint.save(folder, self._placement, self.step, self._pieces())

    def load(self, folder: Folder, *, weights_only: bool = False) -> None:
        """Read a checkpoint of any shard count, layout or engine.

        `weights_only` starts the slots and the step afresh, as for a new optimizer.
        """
        saved = Checkpoint(folder, self._placement, weights_only)
        for table, array_name, shard, array in self._pieces():
            table.fill(array, array_name, shard, saved.read)
        self.step = saved.step

    def __repr__(self) -> str:
        return self._placement.describe()

    def _pieces(self) -> Iterator[Piece]:
        for table in self._placement.tables.values():
            for shard, arrays in self._shards[table.name].items():
                for array_name, array in arrays.items():
                    yield table, array_name, shard, array

    def _collect(self, table: PlacedTable, array_name: str) -> HostArray:
        shards = self._shards[table.name]
        return table.collect((shard, arrays[array_name]) for shard, arrays in shards.items())

    def _bag_buffer(self, table: PlacedTable, routed: Routed) -> tuple[HostArray, HostArray]:
        """A vector for each bag, seen as `(slices, bags, dim)` and as `(batch, width, dim)`."""
        slices, width = self._placement.router.slices, routed.tables[table.name].width
        buffer = empty((slices, routed.slice_rows * width, table.dim), np.float32)
        by_sample = buffer.reshape(slices * routed.slice_rows, width, table.dim)
        return buffer, by_sample[: routed.num_rows]

    def _gradient_buffer(
        self, table: PlacedTable, routed: Routed, gradients: Mapping[str, Any]
    ) -> HostArray:
        by_slice, by_sample = self._bag_buffer(table, routed)
        for span in routed.tables[table.name].spans:
            target = by_sample[:, span.start : span.stop]
            target[:] = to_numpy(gradients[span.feature]).reshape(target.shape)
        return by_slice
