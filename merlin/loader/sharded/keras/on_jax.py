"""The layer's tables on JAX: each array is one variable, with a shard on each device."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from merlin.loader.arrays import Array, Tensor
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.jax import arrays, exchange, hosts, training, unsorted
from merlin.loader.sharded.jax.callbacks import SkippedSteps
from merlin.loader.sharded.keras import graph_routing
from merlin.loader.sharded.keras.graph_routing import Fault
from merlin.loader.sharded.keras.inputs import is_routed, may_hold_filler
from merlin.loader.sharded.keras.jax_graph import JaxGraph
from merlin.loader.sharded.keras.jax_ids import check_call, check_table_fits, guard_models
from merlin.loader.sharded.keras.jax_variables import Overwritten
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, RowValues, initial_values
from merlin.loader.sharded.routing.array_router import ArrayRouter
from merlin.loader.sharded.routing.partitions import FeatureSpan, Routes, side_by_side
from merlin.loader.sharded.routing.router import TableRouting, Weights

_HALF = 2**16

Values = tuple[Tensor, arrays.TableArrays]
"""The counter, and the arrays of the tables that have an optimizer."""

_Found = dict[str, list[tuple[ModuleType, exchange.Gradient]]]
"""By table, the gradients of a step's calls so far, each with the module that works on it."""


class _Call(NamedTuple):
    method: ModuleType
    routes: dict[str, Routes]
    may_hold_filler: bool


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
        self._router, self._graph = cast(ArrayRouter, self.placement.router), JaxGraph(mesh)
        self._node: Callable[[], Tensor] = lambda: None
        self._gradients: _Found = {}  # Those that are left with `_node`.
        guard_models()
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

    @property
    def step(self) -> int:
        return int(_step(np.asarray(self._counter.current())))

    @step.setter
    def step(self, step: int) -> None:
        self._counter.assign(_counter(step))

    @property
    def skipped_steps(self) -> int:
        return self._skipped.count

    def check_unconverted(self, inputs: Mapping[str, Any]) -> None:
        check_call(self._router, inputs)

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
            return self._updating_on_backward(
                activations, _Call(method, routes, may_hold_filler(inputs))
            )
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
        self, activations: dict[str, Tensor], call: _Call
    ) -> dict[str, Tensor]:
        """The activations, whose gradient becomes a part of the variables' new values.

        The first call of a step passes the counter through a node on which all calls depend. The
        backward pass comes to that last, and makes one update from what the calls have left there.
        """
        if self._node() is not self._counter.current():
            self._begin_step()
        found = self._gradients

        def forward(*arguments: Any) -> Any:
            counter, routes, activations = custom_vjp_primal_tree_values(arguments)
            return activations, (counter, routes)

        def backward(kept: Any, gradients: dict[str, Any]) -> Any:
            counter, routes = kept
            for name, gradient in self._by_table(call._replace(routes=routes), gradients).items():
                found[name].append((call.method, gradient))
            return counter, None, None  # Any value that is not a symbolic zero leads to the node.

        tie = jax.custom_vjp(lambda counter, routes, activations: activations)
        tie.defvjp(forward, backward, symbolic_zeros=True)
        return dict(tie(self._counter.current(), call.routes, activations))

    def _begin_step(self) -> None:
        trained = {t.name: self._variables[t.name] for t in self.placement.trained_tables()}
        variables = self._counter, trained
        found = self._gradients = defaultdict(list)

        def forward(values: Any) -> tuple[Tensor, Values]:
            values = custom_vjp_primal_tree_values(values)
            return values[0], values

        def backward(values: Values, _: Any) -> tuple[Values]:
            values = self._updated(values, found)
            found.clear()
            jax.tree.map(Overwritten.expect, variables, values)
            return (values,)

        node = jax.custom_vjp(lambda values: values[0])
        node.defvjp(forward, backward, symbolic_zeros=True)
        self._counter.assign(node(jax.tree.map(Overwritten.current, variables)))
        self._node = weakref.ref(self._counter.current())

    def _by_table(self, call: _Call, gradients: dict[str, Any]) -> dict[str, exchange.Gradient]:
        tables = [one for one in self.placement.trained_tables() if one.name in call.routes]
        names = [span.feature for table in tables for span in call.routes[table.name].spans]
        unused = [name for name in names if isinstance(gradients[name], SymbolicZero)]
        if len(unused) == len(names):  # The loss does not reach this call.
            return {}
        gradients = gradients | {name: jnp.zeros(gradients[name].shape) for name in unused}
        routes = dict(call.routes)
        if call.may_hold_filler and len(gradients[names[0]]):
            own = (gradients[name] for name in names)
            has_loss = reduce(jnp.logical_or, (one.any(range(1, one.ndim)) for one in own))
            for table in tables:
                height = table.layout.height
                routes[table.name] = call.method.only(
                    self._mesh, routes[table.name], has_loss, height
                )
        return {table.name: training.gradient_of(routes[table.name], gradients) for table in tables}

    def _updated(self, values: Values, found: _Found) -> Values:
        (counter, tables), updates = values, []
        for name, own in found.items():
            table, (methods, lookups) = self.placement.table(name), zip(*own, strict=True)
            if len(set(methods)) > 1:
                raise ValueError(
                    f"One step reads table {name!r} with both plain and routed ids. Route all its "
                    "features with Preprocess, or none."
                )
            held = {array_name: tables[name][array_name] for array_name in table.array_names}
            updates.append(training.Update(table, held, lookups, methods[0]))
        if not updates:
            return values
        new, taken = training.apply(self._mesh, updates, step := _step(counter), self._skipped)
        return _counter(step + taken), tables | new

    def _checked_counter(self, counter: Tensor) -> Tensor:
        message = (
            "The gradients of several stateless calls of a DistributedEmbedding were added up, or "
            "were scaled. On JAX they are its new tables: make all its calls in one stateless_call."
        )
        return self._graph.checked(counter, [Fault((counter[0] != 0) & (counter[0] != 1), message)])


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
