"""The NumPy engine: every shard in this process."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from merlin.loader.arrays import to_numpy
from merlin.loader.kernels.memory import HostArray, address, empty
from merlin.loader.kernels.route import add_partitions
from merlin.loader.kernels.update import update_rows
from merlin.loader.sharded import checkpoint, vectors
from merlin.loader.sharded.checkpoint import Checkpoint, Folder, ShardArray
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.engine import SkippedRun
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.numpy.table import ShardedTable
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, initial_values
from merlin.loader.sharded.routing.partitions import Routes, by_shard
from merlin.loader.sharded.routing.router import Features, Inputs, Routed, Weights
from merlin.loader.storage.npy import write_npy

_CACHE_LINE = 64


class ShardedEmbedding:
    """Embedding tables, split into `shards` separate arrays each, with sparse training.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        shards: the number of arrays that each table is split into.
        directory: keeps the shards in memory-mapped files there, so that they can exceed memory.
            The files are working space and go when this object does; `save` keeps the values.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.

    Examples:
        >>> from merlin.loader.sharded import SGD, FeatureConfig, ShardedEmbedding, TableConfig
        >>> video = TableConfig("video", vocabulary_size=10, dim=2, initializer=1)
        >>> tables = ShardedEmbedding([FeatureConfig("watched", video)], SGD(0.5), shards=2)
        >>> routed = tables.preprocess({"watched": [[3, 4]]})
        >>> tables.apply_gradients(routed, {"watched": [[1.0, 2.0]]})
        >>> tables.lookup(routed)["watched"].tolist()
        [[0.75, 0.5]]
    """

    skipped_steps = 0
    """The number of updates that were left out because a gradient was not finite."""
    last_load: dict[str, LoadCounts] | None = None
    """For each table, the ids or rows that the last `load` has `(kept, added, dropped)`."""
    _skipped_run = SkippedRun()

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
        self._placement = Placement(features, optimizer, shards, seed, allow_id_dropping)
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

    def preprocess(
        self, inputs: Mapping[str, Any], weights: Weights = None, *, features: Features = None
    ) -> Routed:
        """Check a batch's ids and sort them by shard. Pure, so any thread may run it ahead.

        Args:
            inputs: each feature's ids, by its name.
            weights: by feature, a weight for each id, or the name of the input that holds them.
            features: the names of the features to route; by default all.
        """
        return self._placement.router.route(inputs, weights, features)

    def lookup(
        self, inputs: Inputs, weights: Weights = None, *, features: Features = None
    ) -> dict[str, HostArray]:
        """The activations of each feature, `(batch, ..., dim)`.

        Args:
            inputs: the result of `preprocess`, or each feature's ids by its name.
            weights: as for `preprocess`, if the ids are not yet routed.
            features: the names of the features to look up; by default all that were routed.
        """
        routed = self._placement.router.ensure_routed(inputs, weights, features)
        activations = {}
        for table in self._placement.tables_of(routed):
            routes = routed.tables[table.name]
            by_slice, by_sample = self._bag_buffer(table, routed)
            by_slice.fill(0)
            for shard, partitions in by_shard(routes, self._shards[table.name]):
                add_partitions(self._shards[table.name][shard][WEIGHTS], *partitions, by_slice)
            for span in routes.spans:
                pooled = np.ascontiguousarray(by_sample[:, span.start : span.stop])
                activations[span.feature] = pooled.reshape(len(pooled), *span.shape, table.dim)
        return self._placement.in_order(activations)

    def apply_gradients(
        self,
        inputs: Inputs,
        gradients: Mapping[str, Any],
        weights: Weights = None,
        *,
        features: Features = None,
    ) -> None:
        """Update the rows that `inputs` looked up, unless a gradient of theirs is not finite.

        Args:
            inputs: the result of `preprocess`, or each feature's ids by its name.
            gradients: by feature, the gradient of the loss with respect to its activations.
            weights: as for `preprocess`, if the ids are not yet routed.
            features: as for `lookup`.
        """
        routed = self._placement.router.ensure_routed(inputs, weights, features)
        updates = {}  # Whatever can fail comes before the first change.
        for table in self._placement.check_gradients(routed, gradients):
            assert table.optimizer
            rule, constants = table.optimizer.formula(self.step)
            by_slice = self._gradient_buffer(table, routed, gradients)
            updates[table.name] = by_slice, rule, tuple(map(float, constants))
        if not all(_is_finite(routed.tables[name], each[0]) for name, each in updates.items()):
            self.skipped_steps += 1
            self._skipped_run = self._skipped_run.after(self.step)
            self._skipped_run.report()
            return
        for name, update in updates.items():
            for shard, partitions in by_shard(routed.tables[name], self._shards[name]):
                update_rows(list(self._shards[name][shard].values()), *partitions, *update)
        self.step += 1

    def table(self, name: str) -> ShardedTable:
        """One table for `EmbeddingOperator`, which then always reads its current weights.

        Args:
            name: the table's name.
        """
        table = self._placement.table(name)
        return ShardedTable(table.layout, table.dim, self._arrays(table, WEIGHTS), ids=table.ids)

    def weights(self, name: str) -> HostArray:
        """A copy of a whole table, `(vocabulary_size, dim)`.

        Args:
            name: the table's name.
        """
        return self._collect(self._placement.table(name), WEIGHTS)

    def slots(self, name: str) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name.

        Args:
            name: the table's name.
        """
        table = self._placement.table(name)
        return {slot: self._collect(table, slot) for slot in table.array_names[1:]}

    def set_weights(self, name: str, values: Any, ids: Any = None) -> None:
        """Overwrite rows of a table, as with pretrained vectors. Their slots stay as they are.

        Args:
            name: the table's name.
            values: a vector for each of `ids`, or else for each row, with or without the
                unknown row.
            ids: the table's ids, or row numbers if it has none. Ids that it lacks are left out.
        """
        table = self._placement.table(name)
        source = vectors.given_weights(table, values, ids)
        for shard, array in self._arrays(table, WEIGHTS).items():
            table.fill(array, WEIGHTS, shard, source)

    def export(self, name: str, path: Folder) -> None:
        """Write a table to Parquet as the columns `id` and `vector`, for `from_file` to serve.

        Args:
            name: the table's name.
            path: a local file, which appears once it is whole.
        """
        table = self._placement.table(name)
        vectors.export(table, path, table.stream(WEIGHTS, self._arrays(table, WEIGHTS)))

    def save(self, folder: Folder, *, keep: int | None = None) -> None:
        """Write the ids, weights, slots and step. Earlier saves last until this one is whole.

        Args:
            folder: where to write. It is made if need be.
            keep: how many of the folder's latest checkpoints stay, this one included. By default
                as many as the last save kept, or else one.
        """
        checkpoint.save(folder, self._placement, self.step, self._pieces(), keep=keep)

    def load(
        self,
        folder: Folder,
        *,
        weights_only: bool = False,
        strict: bool = True,
        step: int | None = None,
    ) -> None:
        """Read a checkpoint of any shard count, layout or engine. Rows are matched by id.

        Args:
            folder: one that any engine has saved to.
            weights_only: start the slots and the step afresh, as for a new optimizer.
            strict: if false, ids, rows and tables that the checkpoint lacks start afresh, and
                those that only it has are dropped. `last_load` has the counts.
            step: which of the folder's checkpoints to read; by default the latest.
        """
        saved = Checkpoint(folder, self._placement, weights_only, strict=strict, step=step)
        for table, array_name, shard, array in self._pieces():
            table.fill(array, array_name, shard, saved.read)
        self.step, self.last_load = saved.step, saved.counts

    def __repr__(self) -> str:
        return self._placement.describe()

    def _pieces(self) -> Iterator[ShardArray]:
        for table in self._placement.tables.values():
            for shard, arrays in self._shards[table.name].items():
                for array_name, array in arrays.items():
                    yield table, array_name, shard, array

    def _arrays(self, table: PlacedTable, array_name: str) -> dict[int, HostArray]:
        return {shard: arrays[array_name] for shard, arrays in self._shards[table.name].items()}

    def _collect(self, table: PlacedTable, array_name: str) -> HostArray:
        return table.collect(array_name, self._arrays(table, array_name).items())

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
        by_slice.reshape(-1)[by_sample.size :] = 0
        for span in routed.tables[table.name].spans:
            target = by_sample[:, span.start : span.stop]
            target[:] = to_numpy(gradients[span.feature]).reshape(target.shape)
        return by_slice


def _is_finite(routes: Routes, gradients: HostArray) -> bool:
    """Whether every gradient that reaches a row is. That of an empty bag reaches none."""
    finite = np.isfinite(gradients)
    if finite.all():
        return True
    by_bag = np.logical_and.reduce(finite, axis=2)
    return all(
        by_bag[source, bags[start : start + count]].all()
        for _, ((_, bags, _), starts, counts) in by_shard(routes, range(routes.counts.shape[1]))
        for source, (start, count) in enumerate(zip(starts, counts, strict=True))
    )


def in_memory(table: PlacedTable, array_name: str, shard: int) -> HostArray:
    """A new shard's array.

    NumPy asks for huge pages, which random rows need, but does not align to cache lines.
    """
    shape = table.shape_of(shard, array_name)
    memory = np.empty(4 * shape[0] * shape[1] + _CACHE_LINE, np.uint8)
    array: HostArray = np.ndarray(shape, np.float32, memory, -address(memory) % _CACHE_LINE)
    table.fill(array, array_name, shard, initial_values)
    return array


class MappedFiles:
    """Makes shards in a private folder inside `directory`, which lasts as long as this object."""

    def __init__(self, directory: Folder) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="shards-", dir=directory)).absolute()
        self._count = 0
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def __call__(self, table: PlacedTable, array_name: str, shard: int) -> HostArray:
        path = self._folder / f"{self._count}.{array_name}.{shard}.npy"
        self._count += 1
        # Written before it is mapped: a full disk under a mapping would kill the process.
        blocks = (values for _, values in initial_values(table, array_name, shard))
        write_npy(path, blocks, "<f4", table.width(array_name))
        return np.asarray(np.load(path, mmap_mode="r+"))


def _remove(folder: Path, creator: int) -> None:
    if os.getpid() == creator:  # A forked worker shares the files, but does not own them.
        shutil.rmtree(folder, ignore_errors=True)
