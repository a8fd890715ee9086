"""The JAX engine: a shard on each device of a mesh."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from merlin.loader.arrays import Tensor
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import vectors
from merlin.loader.sharded.checkpoint import Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.jax import arrays, exchange, hosts, training
from merlin.loader.sharded.jax.callbacks import SkippedSteps
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, RowValues, initial_values
from merlin.loader.sharded.routing.partitions import Routes
from merlin.loader.sharded.routing.router import Features, Inputs, Routed, Weights

# `dropped` is a leaf, or each new count would be compiled again.
jax.tree_util.register_dataclass(
    Routes, ["rows", "bags", "weights", "counts", "dropped"], ["spans"]
)
jax.tree_util.register_dataclass(Routed, ["tables"], ["num_rows", "slice_rows", "router"])


class State(NamedTuple):
    """The tables' values, as a pytree. `init`, `load` and `apply_gradients` make one.

    Attributes:
        step: the number of updates made so far.
        tables: by table, its weights and slots by name. Each array holds the shards one after
            another, each padded to the height of the largest.

    Examples:
        >>> from merlin.loader.sharded import SGD, FeatureConfig, TableConfig
        >>> from merlin.loader.sharded.jax import ShardedEmbedding
        >>> video = TableConfig("video", vocabulary_size=10, dim=2, initializer=1)
        >>> tables = ShardedEmbedding([FeatureConfig("watched", video)], SGD(0.5))
        >>> state = tables.init()
        >>> int(state.step), list(state.tables["video"])
        (0, ['weights'])
    """

    step: Tensor
    tables: dict[str, dict[str, Tensor]]


class ShardedEmbedding:
    """Embedding tables with a shard on each device of `mesh`. The weights are in a `State`.

    `lookup` and `apply_gradients` are pure, and belong in a jitted step that donates the state.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        mesh: tables and batches are cut over all of its axes. By default, every device.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.

    Examples:
        >>> from merlin.loader.sharded import SGD, FeatureConfig, TableConfig
        >>> from merlin.loader.sharded.jax import ShardedEmbedding
        >>> video = TableConfig("video", vocabulary_size=10, dim=2, initializer=1)
        >>> tables = ShardedEmbedding([FeatureConfig("watched", video)], SGD(0.5))
        >>> routed = tables.preprocess({"watched": [[3, 4]]})
        >>> state = tables.apply_gradients(tables.init(), routed, {"watched": [[1.0, 2.0]]})
        >>> tables.lookup(state, routed)["watched"].tolist()
        [[0.75, 0.5]]
    """

    last_load: dict[str, LoadCounts] | None = None
    """For each table, the ids or rows that the last `load` has `(kept, added, dropped)`."""

    def __init__(
        self,
        features: Iterable[FeatureConfig],
        optimizer: Optimizer | None = None,
        mesh: Any = None,
        *,
        seed: int = 0,
        allow_id_dropping: bool = False,
    ) -> None:
        self.mesh = hosts.checked_mesh(mesh)
        """The devices that hold the shards."""
        self._placement = arrays.place(self.mesh, features, optimizer, seed, allow_id_dropping)

    @property
    def skipped_steps(self) -> int:
        """The number of updates that were left out because a gradient was not finite.

        It waits for the steps that are under way.
        """
        return self._skipped.count

    def init(self) -> State:
        """New tables. The host holds one shard at a time."""
        return self._state(initial_values, 0)

    def preprocess(
        self, inputs: Mapping[str, Any], weights: Weights = None, *, features: Features = None
    ) -> Routed:
        """Check a batch's ids and sort them by shard, on the host. Any thread may run it ahead.

        Args:
            inputs: each feature's ids, by its name.
            weights: by feature, a weight for each id, or the name of the input that holds them.
            features: the names of the features to route; by default all.
        """
        return self._placement.router.route(inputs, weights, features)

    def distribute(self, inputs: Inputs, weights: Weights = None) -> Routed:
        """Put this process's routed ids on its devices, as its part of the global batch.

        A jitted step needs that only if the mesh spans several processes.

        Args:
            inputs: the result of `preprocess`, or each feature's ids by its name.
            weights: as for `preprocess`, if the ids are not yet routed.
        """
        routed = self._placement.router.ensure_routed(inputs, weights)
        return hosts.distribute(self.mesh, routed)

    def lookup(
        self, state: State, inputs: Inputs, weights: Weights = None, *, features: Features = None
    ) -> dict[str, Tensor]:
        """The activations of each feature, `(batch, ..., dim)`, cut by rows over the mesh.

        Args:
            state: from `init`, `load` or `apply_gradients`.
            inputs: the result of `preprocess`. Outside `jit`, plain ids will do too.
            weights: as for `preprocess`, if the ids are not yet routed.
            features: the names of the features to look up; by default all that were routed.
        """
        routed, activations = self._routed(inputs, weights, features), dict[str, Tensor]()
        for table in self._placement.tables_of(routed):
            routes, array = routed.tables[table.name], self._arrays(table, state)[WEIGHTS]
            pooled = exchange.look_up(self.mesh, routed.num_rows, array, routes)
            activations.update(zip([span.feature for span in routes.spans], pooled, strict=True))
        return self._placement.in_order(activations)

    def apply_gradients(
        self,
        state: State,
        inputs: Inputs,
        gradients: Mapping[str, Any],
        weights: Weights = None,
        *,
        features: Features = None,
    ) -> State:
        """The state after one update of the rows that `inputs` looked up.

        If a gradient of theirs is not finite, the state is as it was.

        Args:
            state: the one before the update. Donate it, or the tables are copied.
            inputs: what `lookup` was given.
            gradients: by feature, the gradient of the loss with respect to its activations.
            weights: as for `preprocess`, if the ids are not yet routed.
            features: as for `lookup`.
        """
        routed = self._routed(inputs, weights, features)
        updates = [
            training.Update(
                table,
                self._arrays(table, state),
                [training.gradient_of(routed.tables[table.name], gradients)],
            )
            for table in self._placement.check_gradients(routed, gradients)
        ]
        tables, taken = training.apply(self.mesh, updates, state.step, self._skipped)
        return State(state.step + taken, state.tables | tables)

    def table(self, name: str, state: State | Callable[[], State]) -> StackedTable:
        """One table for `EmbeddingOperator`.

        Args:
            name: the table's name.
            state: the state to read. To follow training, a function that returns the newest.
        """
        table = self._placement.table(name)

        def current() -> Tensor:
            array = self._arrays(table, state() if callable(state) else state)[WEIGHTS]
            if array.is_deleted():
                raise ValueError(
                    f"The state that table {name!r} reads has been donated to a step. Pass a "
                    f"function that returns the newest one: table({name!r}, lambda: state)."
                )
            return array

        return arrays.live(table, current)

    def weights(self, name: str, state: State) -> HostArray:
        """A copy of a whole table on the host, `(vocabulary_size, dim)`.

        Args:
            name: the table's name.
            state: from `init`, `load` or `apply_gradients`.
        """
        return self._collect(self._placement.table(name), WEIGHTS, state)

    def slots(self, name: str, state: State) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name.

        Args:
            name: the table's name.
            state: from `init`, `load` or `apply_gradients`.
        """
        table = self._placement.table(name)
        return {slot: self._collect(table, slot, state) for slot in table.array_names[1:]}

    def set_weights(self, name: str, values: Any, state: State, ids: Any = None) -> State:
        """The state with rows of a table overwritten. Their slots stay as they are.

        Args:
            name: the table's name.
            values: a vector for each of `ids`, or else for each row, with or without the
                unknown row.
            state: from `init`, `load` or `apply_gradients`. The result shares its other arrays.
            ids: the table's ids, or row numbers if it has none. Ids that it lacks are left out.
        """
        table = self._placement.table(name)
        old, source = self._arrays(table, state), vectors.given_weights(table, values, ids)
        new = arrays.filled(self.mesh, table, WEIGHTS, source, old[WEIGHTS])
        return State(state.step, state.tables | {name: old | {WEIGHTS: new}})

    def export(self, name: str, path: Folder, state: State) -> None:
        """Write a table to Parquet as the columns `id` and `vector`, for `from_file` to serve.

        Args:
            name: the table's name.
            path: a local file, which appears once it is whole.
            state: from `init`, `load` or `apply_gradients`.
        """
        table = self._placement.table(name)
        vectors.export(table, path, table.stream(WEIGHTS, self._shards(table, WEIGHTS, state)))

    def save(self, folder: Folder, state: State, *, keep: int | None = None) -> None:
        """Write the ids, weights, slots and step. Earlier saves last until this one is whole.

        Args:
            folder: where to write. All processes must see the same one.
            state: from `init`, `load` or `apply_gradients`.
            keep: how many of the folder's latest checkpoints stay, this one included. By default
                as many as the last save kept, or else one.
        """
        tables = {name: self._arrays(one, state) for name, one in self._placement.tables.items()}
        arrays.save(self.mesh, self._placement, folder, int(state.step), tables, keep)

    def load(
        self,
        folder: Folder,
        *,
        weights_only: bool = False,
        strict: bool = True,
        step: int | None = None,
    ) -> State:
        """The state in a checkpoint of any shard count, layout or engine. Rows are matched by id.

        Args:
            folder: one that any engine has saved to.
            weights_only: start the slots and the step afresh, as for a new optimizer.
            strict: if false, ids, rows and tables that the checkpoint lacks start afresh, and
                those that only it has are dropped. `last_load` has the counts.
            step: which of the folder's checkpoints to read; by default the latest.
        """
        options = {"weights_only": weights_only, "strict": strict, "step": step}
        saved = arrays.open_checkpoint(self.mesh, self._placement, folder, options)
        state, self.last_load = self._state(saved.read, saved.step), saved.counts
        return state

    def __repr__(self) -> str:
        return self._placement.describe()

    @cached_property
    def _skipped(self) -> SkippedSteps:
        return SkippedSteps()

    def _routed(self, inputs: Inputs, weights: Weights, features: Features) -> Routed:
        if not isinstance(inputs, Routed) and arrays.is_traced((inputs, weights)):
            raise TypeError(
                "Ids are routed on the host, so a jitted function cannot take them plain. Pass it "
                "the result of preprocess, or of a loader's Preprocess operator."
            )
        routed = self._placement.router.ensure_routed(inputs, weights, features)
        if any(len(routes.rows) != self.mesh.size for routes in routed.tables.values()):
            raise ValueError(
                "These ids are only one process's part of the batch. Pass them through "
                "distribute(), outside the jitted step."
            )
        return routed

    def _shards(self, table: PlacedTable, array_name: str, state: State) -> dict[int, Tensor]:
        return arrays.all_shards(self.mesh, table, self._arrays(table, state)[array_name])

    def _collect(self, table: PlacedTable, array_name: str, state: State) -> HostArray:
        return table.collect(array_name, self._shards(table, array_name, state).items())

    def _arrays(self, table: PlacedTable, state: State) -> dict[str, Tensor]:
        """The weights and slots, in the optimizer's order. JAX would clamp a misfit silently."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from init() or load(), got a {type(state)}.")
        held = state.tables.get(table.name, {})
        expected = {name: arrays.shape_of(table, name) for name in table.array_names}
        if (found := {name: array.shape for name, array in held.items()}) != expected:
            raise ValueError(
                f"Table {table.name!r} needs the arrays {expected}, but the state has {found}. "
                "Move a state to other tables or another mesh with save and load."
            )
        return {name: held[name] for name in table.array_names}

    def _state(self, source: RowValues, step: int) -> State:
        tables = {
            table.name: {
                name: arrays.filled(self.mesh, table, name, source) for name in table.array_names
            }
            for table in self._placement.tables.values()
        }
        replicated = jax.NamedSharding(self.mesh, jax.sharding.PartitionSpec())
        return State(jax.device_put(np.int32(step), replicated), tables)
