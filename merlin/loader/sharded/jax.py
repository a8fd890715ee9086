"""The JAX engine: a shard on each device of a mesh. Importing it makes routed ids a pytree."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

try:
    import jax
except ModuleNotFoundError as error:
    error.add_note("Install JAX with: pip install 'merlin-loader[jax]'")
    raise

from merlin.loader.arrays import Array
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import checkpoint, jax_exchange, jax_hosts
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.numpy import Inputs
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, Source, initial_values
from merlin.loader.sharded.routed import Routed, Routes
from merlin.loader.sharded.router import Weights
from merlin.loader.sharded.stacked import StackedTable

__all__ = ["ShardedEmbedding", "State"]

# `dropped` is a leaf, or each new count would be compiled again.
jax.tree_util.register_dataclass(
    Routes, ["rows", "bags", "weights", "counts", "dropped"], ["spans"]
)
jax.tree_util.register_dataclass(Routed, ["tables"], ["num_rows", "slice_rows", "router"])


class State(NamedTuple):
    """The number of updates so far, and each table's weights and slots by name.

    An array is the shards one after another, each padded to the height of the largest.
    """

    step: Array
    tables: dict[str, dict[str, Array]]


class ShardedEmbedding:
    """Embedding tables with a shard on each device of `mesh`. The weights are in a `State`.

    `lookup` and `apply_gradients` are pure, and belong in a jitted step that donates the state.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        mesh: tables and batches are cut over all of its axes. By default, every device.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.
    """

    def __init__(
        self,
        features: Iterable[FeatureConfig],
        optimizer: Optimizer | None = None,
        mesh: Any = None,
        *,
        seed: int = 0,
        allow_id_dropping: bool = False,
    ) -> None:
        self.mesh = jax_hosts.checked_mesh(mesh)
        self._placement = Placement(
            _row_wise(features),
            optimizer,
            shards=self.mesh.size,
            slices=len(self.mesh.local_devices),
            seed=seed,
            allow_id_dropping=allow_id_dropping,
            padded=True,
        )
        for table in self._placement.tables.values():
            if table.optimizer and callable(schedule := table.optimizer.learning_rate):
                # A traced rate cannot be checked, so check the first, where a warm-up gives 0.
                replace(table.optimizer, learning_rate=float(schedule(jax.numpy.int32(0))))
            if table.layout.height >= 2**31:
                raise ValueError(
                    f"Table {table.name!r} would have 2**31 rows or more on each device. Use a "
                    "larger mesh, or split the table."
                )
            if self.mesh.is_multi_process and table.config.max_ids_per_partition is None:
                raise ValueError(
                    f"Table {table.name!r} needs max_ids_per_partition, so that the buffers of all "
                    "processes have one shape."
                )

    def init(self) -> State:
        """New tables. The host holds one shard at a time."""
        return self._state(initial_values, 0)

    def preprocess(self, inputs: Mapping[str, Any], weights: Weights = None) -> Routed:
        """Check a batch's ids and sort them by shard, on the host. Any thread may run it ahead."""
        return self._placement.router.route(inputs, weights)

    def distribute(self, inputs: Inputs, weights: Weights = None) -> Routed:
        """Put this process's routed ids on its devices, as its part of the global batch.

        A jitted step needs that only if the mesh spans several processes.
        """
        routed = self._placement.router.ensure_routed(inputs, weights)
        return jax_hosts.distribute(self.mesh, routed)

    def lookup(self, state: State, inputs: Inputs, weights: Weights = None) -> dict[str, Array]:
        """The activations of each feature, `(batch, ..., dim)`, cut by rows over the mesh."""
        routed, activations = self._routed(inputs, weights), dict[str, Array]()
        for table in self._placement.tables.values():
            routes, array = routed.tables[table.name], self._arrays(table, state)[WEIGHTS]
            pooled = jax_exchange.look_up(self.mesh, routed.num_rows, array, routes)
            activations.update(zip([span.feature for span in routes.spans], pooled, strict=True))
        return {feature.name: activations[feature.name] for feature in self._placement.features}

    def apply_gradients(
        self, state: State, inputs: Inputs, gradients: Mapping[str, Any], weights: Weights = None
    ) -> State:
        """The state after one update of the rows looked up, given each activation's gradient."""
        routed, tables = self._routed(inputs, weights), dict(state.tables)
        for table in self._placement.trained_tables(routed, gradients):
            assert table.optimizer
            arrays, routes = self._arrays(table, state), routed.tables[table.name]
            rule, constants = table.optimizer.formula(state.step)
            updated = jax_exchange.update(
                self.mesh,
                rule,
                [jax.numpy.asarray(each, np.float32) for each in constants],
                list(arrays.values()),
                routes,
                [jax.numpy.asarray(gradients[span.feature]) for span in routes.spans],
            )
            tables[table.name] = dict(zip(arrays, updated, strict=True))
        return State(state.step + 1, tables)

    def table(self, name: str, state: State | Callable[[], State]) -> StackedTable:
        """One table for `EmbeddingOperator`. To follow training, pass `lambda: state`."""
        table = self._placement.table(name)

        def current() -> Array:
            array = self._arrays(table, state() if callable(state) else state)[WEIGHTS]
            if array.is_deleted():
                raise ValueError(
                    f"The state that table {name!r} reads has been donated to a step. Pass a "
                    f"function that returns the newest one: table({name!r}, lambda: state)."
                )
            return array

        starts = np.arange(self.mesh.size) * table.layout.height
        return StackedTable(table.layout, table.dim, starts, current)

    def weights(self, name: str, state: State) -> HostArray:
        """A copy of a whole table on the host, `(vocabulary_size, dim)`."""
        return self._collect(self._placement.table(name), WEIGHTS, state)

    def slots(self, name: str, state: State) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name."""
        table = self._placement.table(name)
        return {slot: self._collect(table, slot, state) for slot in table.array_names[1:]}

    def save(self, folder: Folder, state: State) -> None:
        """Write the weights, slots and step. The previous save lasts until this one is whole."""
        pieces = (
            (table, array_name, shard, block)
            for table in self._placement.tables.values()
            for array_name, array in self._arrays(table, state).items()
            for shard, block in jax_hosts.local_shards(self.mesh, array)
        )
        checkpoint.save(
            folder,
            self._placement,
            int(state.step),
            pieces,
            leader=0 in jax_hosts.local_devices(self.mesh),
            together=partial(jax_hosts.together, self.mesh),
        )

    def load(self, folder: Folder, *, weights_only: bool = False) -> State:
        """The state in a checkpoint of any shard count, layout or engine.

        `weights_only` starts the slots and the step afresh, as for a new optimizer.
        """
        saved = Checkpoint(folder, self._placement, weights_only)
        return self._state(saved.read, saved.step)

    def __repr__(self) -> str:
        return self._placement.describe()

    def _routed(self, inputs: Inputs, weights: Weights) -> Routed:
        if not isinstance(inputs, Routed) and any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((inputs, weights))
        ):
            raise TypeError(
                "Ids are routed on the host, so a jitted function cannot take them plain. Pass it "
                "the result of preprocess, or of a loader's Preprocess operator."
            )
        routed = self._placement.router.ensure_routed(inputs, weights)
        if any(len(routes.rows) != self.mesh.size for routes in routed.tables.values()):
            raise ValueError(
                "These ids are only one process's part of the batch. Pass them through "
                "distribute(), outside the jitted step."
            )
        return routed

    def _collect(self, table: PlacedTable, array_name: str, state: State) -> HostArray:
        if self.mesh.is_multi_process:
            raise ValueError(
                f"Other processes hold parts of table {table.name!r}. Save it, and load that "
                "checkpoint in one process."
            )
        array = self._arrays(table, state)[array_name]
        return table.collect(jax_hosts.local_shards(self.mesh, array))

    def _arrays(self, table: PlacedTable, state: State) -> dict[str, Array]:
        """The weights and slots, in the optimizer's order. JAX would clamp a misfit silently."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from init() or load(), got a {type(state)}.")
        arrays = state.tables.get(table.name, {})
        expected = dict.fromkeys(table.array_names, self._shape(table))
        if (found := {name: array.shape for name, array in arrays.items()}) != expected:
            raise ValueError(
                f"Table {table.name!r} needs the arrays {expected}, but the state has {found}. "
                "Move a state to other tables or another mesh with save and load."
            )
        return {name: arrays[name] for name in table.array_names}

    def _shape(self, table: PlacedTable) -> tuple[int, int]:
        return self.mesh.size * table.layout.height, table.dim

    def _state(self, source: Source, step: int) -> State:
        def block(table: PlacedTable, array_name: str, shard: int, device: Any) -> Array:
            values = np.zeros((table.layout.height, table.dim), np.float32)
            table.fill(values, array_name, shard, source)
            # A CPU device may alias the host's memory, which a step could then not reuse.
            return jax.device_put(values, device).copy().block_until_ready()

        def array(table: PlacedTable, array_name: str) -> Array:
            devices = jax_hosts.local_devices(self.mesh)
            blocks = [block(table, array_name, *each) for each in devices.items()]
            sharding = jax_exchange.by_rows(self.mesh)
            return jax.make_array_from_single_device_arrays(self._shape(table), sharding, blocks)

        tables = {
            table.name: {name: array(table, name) for name in table.array_names}
            for table in self._placement.tables.values()
        }
        replicated = jax.NamedSharding(self.mesh, jax.sharding.PartitionSpec())
        return State(jax.device_put(np.int32(step), replicated), tables)


def _row_wise(features: Iterable[FeatureConfig]) -> list[FeatureConfig]:
    """An array's blocks are equal, so a table kept whole would take its size on every device."""
    placement = Placement(features, None, shards=1, slices=1)
    tables = {
        name: replace(table.config, sharding="div" if table.config.sharding == "div" else "mod")
        for name, table in placement.tables.items()
    }
    return [replace(each, table=tables[each.table.name]) for each in placement.features]
