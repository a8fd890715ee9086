"""The layer's tables on JAX: each array is one variable, with a shard on each device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from merlin.loader.arrays import Array, Tensor
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.jax import arrays, exchange, hosts, training, unsorted
from merlin.loader.sharded.jax.callbacks import SkippedSteps, tell_host
from merlin.loader.sharded.keras import graph_routing
from merlin.loader.sharded.keras.graph_routing import Fault, Items
from merlin.loader.sharded.keras.inputs import is_routed
from merlin.loader.sharded.keras.jax_ids import NarrowingCheck, check_table_fits
from merlin.loader.sharded.keras.jax_variables import Overwritten
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, RowValues, initial_values
from merlin.loader.sharded.routing.array_router import ArrayRouter
from merlin.loader.sharded.routing.partitions import FeatureSpan, Routes, side_by_side
from merlin.loader.sharded.routing.router import Features, TableRouting, Weights

_HALF = 2**16

Values = tuple[Tensor, arrays.TableArrays]
"""The counter, and the arrays of the tables that have an optimizer."""


class JaxTables:
    """See `Tables`.

    Only floats have gradients, so the step is kept in two halves, in the counter
    `[1, step // 2**16, step % 2**16]`. The 1 shows if JAX has added up several new values.
    """

    last_load: dict[str, LoadCounts] | None = None

    def __init__(
        self,
        layer: Any,
        features: Sequence[FeatureConfig],
        optimizer: Optimizer | None,
        shards: int,
        seed: int,
        allow_id_dropping: bool,
    ) -> None:
        self._mesh = mesh = _mesh_of(shards)
        self.placement = arrays.place(
            mesh, features, optimizer, seed, allow_id_dropping, ArrayRouter
        )
        self._router, self._graph = cast(ArrayRouter, self.placement.router), _JaxGraph(mesh)
        self._narrowing = NarrowingCheck(self._router)
        self._skipped, tables = SkippedSteps(), self.placement.tables.values()
        with keras.name_scope(layer.name):
            self._variables = {
                table.name: {name: self._variable(table, name) for name in table.array_names}
                for table in tables
            }
            whole, trains = jax.NamedSharding(mesh, jax.P()), any(one.optimizer for one in tables)
            self._counter = Overwritten("step", (3,), whole, partial(_counter, 0), trains)
        self._counter.check = self._checked_counter
        layer.arrays = [*jax.tree.leaves(self._variables), self._counter]
        layer.trainable = layer.trainable  # Passes a false one on to the new variables.

    @property
    def step(self) -> int:
        return int(_step(np.asarray(self._counter.current())))

    @step.setter
    def step(self, step: int) -> None:
        self._counter.assign(_counter(step))

    @property
    def skipped_steps(self) -> int:
        return self._skipped.count

    def check_unconverted(self, inputs: Mapping[str, Any], features: Features) -> None:
        self._narrowing.check(inputs, features)

    def look_up(
        self, inputs: Mapping[str, Any], weights: Weights, names: Sequence[str], trains: bool
    ) -> dict[str, Tensor]:
        method, num_rows, routes = self._routed(inputs, weights, names)
        activations: dict[str, Tensor] = {}
        for name, own in routes.items():
            array = jax.lax.stop_gradient(self._variables[name][WEIGHTS].current())
            pooled = method.look_up(self._mesh, num_rows, array, own)
            activations.update(zip([span.feature for span in own.spans], pooled, strict=True))
        if trains and arrays.is_traced(self._counter.current()) and not is_exporting():
            return self._updating_on_backward(activations, routes, method)
        return activations

    def shards(self, table: PlacedTable, array_name: str) -> Mapping[int, Array]:
        array = self._variables[table.name][array_name].current()
        return arrays.all_shards(self._mesh, table, array)

    def fill(
        self, table: PlacedTable, array_name: str, source: RowValues, *, partly: bool = False
    ) -> None:
        variable = self._variables[table.name][array_name]
        old = variable.current()
        variable.assign(
            arrays.filled(self._mesh, table, array_name, source, old if partly else None)
        )

    def live(self, table: PlacedTable) -> StackedTable:
        return arrays.live(table, self._variables[table.name][WEIGHTS].current)

    def save(self, folder: Folder, keep: int | None) -> None:
        values = jax.tree.map(Overwritten.current, self._variables)
        arrays.save(self._mesh, self.placement, folder, self.step, values, keep)

    def open_checkpoint(self, folder: Folder, options: Mapping[str, Any]) -> Checkpoint:
        return arrays.open_checkpoint(self._mesh, self.placement, folder, options)

    def _variable(self, table: PlacedTable, array_name: str) -> Overwritten:
        return Overwritten(
            f"{table.name.replace('/', '_')}_{array_name}",
            arrays.shape_of(table, array_name),
            exchange.by_rows(self._mesh),
            partial(arrays.filled, self._mesh, table, array_name, initial_values),
            trainable=table.optimizer is not None,
        )

    def _routed(
        self, inputs: Mapping[str, Any], weights: Weights, names: Sequence[str]
    ) -> tuple[ModuleType, int, dict[str, Routes]]:
        """The module that works on these routes, the rows of the batch, and the routes by table."""
        tables = self._router.tables_reading(names)
        if not is_routed(inputs):
            for table in tables:
                check_table_fits(table)
            if arrays.is_traced((inputs, weights)):
                return self._routed_in_graph(tables, inputs, weights, names)
            inputs = self._router.route(inputs, weights, names)
        bags, routes = inputs["bags"], {}
        num_rows = bags[names[0]].shape[0]
        for table in tables:
            buffers = inputs[self._router.key][table.name]
            every = Routes(**buffers, counts=None, spans=_spans(table, bags))
            routes[table.name] = every.only(names, table.layout, -(-num_rows // self._mesh.size))
        return exchange, num_rows, routes

    def _routed_in_graph(
        self,
        tables: list[TableRouting],
        inputs: Mapping[str, Any],
        weights: Weights,
        names: Sequence[str],
    ) -> tuple[ModuleType, int, dict[str, Routes]]:
        bags, entries = graph_routing.route(self._graph, self._router, inputs, weights, names)
        num_rows, routes = bags[names[0]].shape[0], {}
        for table in tables:
            (keys, own, shares), spans = entries[table.name], _spans(table, bags)
            rows = jnp.where(keys < 0, self._mesh.size * table.layout.height, keys)
            own = jnp.where(keys < 0, num_rows * spans[-1].stop, own)
            routes[table.name] = Routes(rows, own, shares, None, spans)
        return unsorted, num_rows, routes

    def _updating_on_backward(
        self, activations: dict[str, Tensor], routes: dict[str, Routes], method: ModuleType
    ) -> dict[str, Tensor]:
        """The activations, whose gradient becomes the new values of the variables.

        The variables pass through too, and a later call reads them from this one. So the backward
        pass hands their new values from call to call, where it would otherwise add them up.
        """
        trained = {t.name: self._variables[t.name] for t in self.placement.trained_tables()}
        variables = self._counter, trained

        def forward(*arguments: Any) -> Any:
            values, routes, activations = custom_vjp_primal_tree_values(arguments)
            return (values, activations), (values, routes)

        def backward(kept: Any, received: Any) -> Any:
            (values, routes), (newer, gradients) = kept, received
            values = values if isinstance(newer[0], SymbolicZero) else newer
            values = self._updated(values, routes, gradients, method)
            jax.tree.map(Overwritten.expect, variables, values)
            return values, None, None

        tie = jax.custom_vjp(lambda values, routes, activations: (values, activations))
        tie.defvjp(forward, backward, symbolic_zeros=True)
        values, tied = tie(jax.tree.map(Overwritten.current, variables), routes, activations)
        jax.tree.map(Overwritten.assign, variables, values)
        return dict(tied)

    def _updated(
        self,
        values: Values,
        routes: dict[str, Routes],
        gradients: dict[str, Any],
        method: ModuleType,
    ) -> Values:
        (counter, tables), zeros = values, {}
        updates = [
            training.Update(table, {n: tables[table.name][n] for n in table.array_names}, own)
            for table in self.placement.trained_tables()
            if (own := routes.get(table.name))
        ]
        names = [span.feature for update in updates for span in update.routes.spans]
        for name in names:
            if isinstance(gradient := gradients[name], SymbolicZero):
                zeros[name] = jnp.zeros(gradient.shape, gradient.dtype)
        if len(zeros) == len(names):  # The loss does not reach this call.
            return values
        step = _step(counter)
        new, taken = training.apply(
            self._mesh, updates, gradients | zeros, step, self._skipped, method
        )
        return _counter(step + taken), tables | new

    def _checked_counter(self, counter: Tensor) -> Tensor:
        message = (
            "The gradients of several stateless calls of a DistributedEmbedding were added up, or "
            "were scaled. On JAX they are its new tables: make all its calls in one stateless_call."
        )
        return self._graph.checked(counter, [Fault((counter[0] != 0) & (counter[0] != 1), message)])


@dataclass(frozen=True)
class _JaxGraph:
    """See `Graph`."""

    mesh: Any

    @property
    def integer(self) -> str:
        return str(jax.dtypes.canonicalize_dtype(np.int64))

    def unpack(self, value: Any) -> Items | tuple[Tensor, list[Tensor]]:
        if not isinstance(value, jax.Array):
            raise TypeError(
                f"In a compiled step, ids and weights must be dense arrays or flat lists, got "
                f"{value!r}. Route others with Preprocess."
            )
        return value, []

    def search(self, table: TableRouting, ids: Tensor) -> Tensor:
        assert table.ids is not None
        own = table.ids.values.astype(ids.dtype)
        if not len(own):
            return jnp.full_like(ids, -1)
        order = np.argsort(own).astype(ids.dtype)
        known = jnp.asarray(own[order])
        places = jnp.searchsorted(known, ids).clip(max=len(own) - 1)
        return jnp.where(known[places] == ids, jnp.asarray(order)[places], -1)

    def checked(self, weights: Tensor, faults: Sequence[Fault]) -> Tensor:
        if not faults:
            return weights
        found = jnp.array([each.found for each in faults])
        if is_exporting():  # An exported program cannot raise.
            return jnp.where(found.any(), jnp.nan, weights)
        examples = jnp.array([0 if each.example is None else each.example for each in faults])
        refusal = _Refusal(
            tuple(f.before + ("" if f.example is None else "\0") + f.after for f in faults)
        )
        details = jnp.array([found.argmax(), examples[found.argmax()]])
        return weights + tell_host(self.mesh, refusal, found.any(), details)


@dataclass(frozen=True)
class _Refusal:
    """Equal ones share their compiled code. A null character stands for a message's example."""

    messages: tuple[str, ...]

    def __call__(self, details: HostArray, device: int) -> None:
        number, example = details
        raise ValueError(self.messages[number].replace("\0", str(example)))


def _mesh_of(shards: int) -> Any:
    """A compiled step has one set of devices, so a distribution decides them if there is one."""
    if distribution := keras.distribution.distribution():
        return hosts.checked_mesh(distribution.device_mesh.backend_mesh)
    devices = jax.devices()[: shards if shards > 1 else None]
    return hosts.checked_mesh(jax.sharding.Mesh(np.array(devices), ("shards",)))


def _spans(table: TableRouting, bags: Mapping[str, Tensor]) -> tuple[FeatureSpan, ...]:
    return side_by_side(
        {name: bags[name].shape[1:-1] for name, _ in table.features if name in bags}
    )


def _counter(step: Any) -> Tensor:
    return jnp.array([1, step // _HALF, step % _HALF], jnp.float32)


def _step(counter: Tensor) -> Tensor:
    return counter[1].astype(np.int32) * _HALF + counter[2].astype(np.int32)
