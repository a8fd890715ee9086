"""The layer's tables on TensorFlow: a variable for each shard, updated in the backward pass."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from merlin.loader.arrays import Array, Tensor
from merlin.loader.sharded import checkpoint
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.keras import graph_routing
from merlin.loader.sharded.keras.inputs import bag_shape, is_routed, may_hold_filler
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.keras.tensorflow_graph import TensorFlowGraph, as_matrix, narrowed
from merlin.loader.sharded.keras.tensorflow_step import Updates
from merlin.loader.sharded.keras.tensorflow_table import TableVariables, bags_per_sample
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, RowValues
from merlin.loader.sharded.routing.array_router import ArrayRouter, LookupMatrix
from merlin.loader.sharded.routing.router import Weights

_MATRIX_TYPES = LookupMatrix(rows=tf.int64, sizes=tf.int64, indices=tf.int64, weights=tf.float32)


class TensorFlowTables:
    """See `Tables`."""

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
        self.placement = Placement(
            features, optimizer, shards, seed, allow_id_dropping, router_type=ArrayRouter
        )
        self._router = cast(ArrayRouter, self.placement.router)
        self._tables = {
            name: TableVariables(table, layer.add_weight)
            for name, table in self.placement.tables.items()
        }
        self._step = layer.add_weight(
            name="step", initializer="zeros", dtype="int64", trainable=False, autocast=False
        )
        self._updates = Updates(layer, self._tables, self._step)
        layer.supports_jit = False  # Shapes follow the ids.
        layer.hash_tables = tf.Module()  # A SavedModel keeps only what the model refers to.
        self._graph = TensorFlowGraph(layer.hash_tables)

    @property
    def step(self) -> int:
        return int(self._step.numpy())

    @step.setter
    def step(self, step: int) -> None:
        self._step.assign(step)

    @property
    def skipped_steps(self) -> int:
        return self._updates.skipped_steps

    def check_unconverted(self, inputs: Mapping[str, Any]) -> None:
        """TensorFlow holds integers of any width."""

    def look_up(
        self, inputs: Mapping[str, Any], weights: Weights, names: Sequence[str], trains: bool
    ) -> dict[str, Tensor]:
        bags, lookups = self._routed(inputs, weights, names)
        pooled = {}
        for table, lookup in lookups.items():
            own = self._features_of(table, names)
            vectors = self._tables[table].look_up(lookup, [bags[name] for name in own])
            pooled[table] = dict(zip(own, vectors, strict=True))
        activations = {name: each for own in pooled.values() for name, each in own.items()}
        trained = {name: own for name, own in pooled.items() if self._tables[name].table.optimizer}
        if trains and trained and not is_exporting():
            activations |= self._updates.tie(trained, lookups, may_hold_filler(inputs))
        return activations

    def shards(self, table: PlacedTable, array_name: str) -> Mapping[int, Array]:
        variables = self._tables[table.name].arrays[array_name]
        return {shard: variable.value for shard, variable in variables.items()}

    def fill(
        self, table: PlacedTable, array_name: str, source: RowValues, *, partly: bool = False
    ) -> None:
        for shard, variable in self._tables[table.name].arrays[array_name].items():
            values = np.array(variable) if partly else np.empty(variable.shape, np.float32)
            table.fill(values, array_name, shard, source)
            variable.assign(values)

    def live(self, table: PlacedTable) -> StackedTable:
        layout, shards = table.layout, list(self._tables[table.name].arrays[WEIGHTS].values())
        starts = np.cumsum([0, *(len(layout.rows(shard)) for shard in range(layout.shards))])
        return StackedTable(layout, table.dim, starts, shards.copy, ids=table.ids)

    def save(self, folder: Folder, keep: int | None) -> None:
        pieces = (
            (variables.table, array_name, shard, variable.numpy())
            for variables in self._tables.values()
            for array_name, shards in variables.arrays.items()
            for shard, variable in shards.items()
        )
        checkpoint.save(folder, self.placement, self.step, pieces, keep=keep)

    def open_checkpoint(self, folder: Folder, options: Mapping[str, Any]) -> Checkpoint:
        return Checkpoint(folder, self.placement, **options)

    def _features_of(self, table: str, among: Container[str]) -> list[str]:
        features = self.placement.features
        return [each.name for each in features if each.table.name == table and each.name in among]

    def _routed(
        self, inputs: Mapping[str, Any], weights: Weights, names: Sequence[str]
    ) -> tuple[Mapping[str, Tensor], dict[str, LookupMatrix]]:
        """For each feature an empty tensor with its bags' shape, and for each table its matrix."""
        if not is_routed(inputs):
            if not tf.executing_eagerly():
                bags, tables = graph_routing.route(
                    self._graph, self._router, inputs, weights, names
                )
                for each in self.placement.features:
                    if each.name in bags:  # A ragged tensor may know sizes that its offsets do not.
                        known = bag_shape(inputs, each.name, each.max_sequence_length)
                        bags[each.name].set_shape([None, *known, 0])
                layouts = {name: table.layout for name, table in self.placement.tables.items()}
                return bags, {name: as_matrix(each, layouts[name]) for name, each in tables.items()}
            inputs = self._router.route(inputs, weights, names)
        bags, lookups = inputs["bags"], {}
        for name, parts in inputs[self._router.key].items():
            lookup = LookupMatrix(*map(tf.cast, LookupMatrix(**parts), _MATRIX_TYPES))
            routed = self._features_of(name, bags)
            kept = [each in names for each in routed]
            if any(kept) and not all(kept):
                widths = [bags_per_sample(bags[each]) for each in routed]
                lookup = narrowed(
                    lookup, tf.repeat(kept, widths), self.placement.table(name).layout
                )
            if any(kept):
                lookups[name] = lookup
        return bags, lookups
