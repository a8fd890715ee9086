"""The layer's tables on TensorFlow: a variable for each shard, updated in the backward pass."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from merlin.loader.arrays import Array, Tensor
from merlin.loader.sharded import checkpoint
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.engine import SkippedRun
from merlin.loader.sharded.keras import graph_routing
from merlin.loader.sharded.keras.graph_routing import Entries, Fault, Items
from merlin.loader.sharded.keras.inputs import bag_shape, is_routed
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.keras.tensorflow_table import TableVariables, bags_per_sample
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, RowValues
from merlin.loader.sharded.routing.array_router import ArrayRouter, LookupMatrix
from merlin.loader.sharded.routing.router import Features, TableRouting, Weights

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
        self._layer, self._router = layer, cast(ArrayRouter, self.placement.router)
        self._tables = {
            name: TableVariables(table, layer.add_weight)
            for name, table in self.placement.tables.items()
        }
        self._step = layer.add_weight(
            name="step", initializer="zeros", dtype="int64", trainable=False, autocast=False
        )
        self.skipped_steps, self._skipped_run = 0, SkippedRun()
        layer.supports_jit = False  # Shapes follow the ids.
        layer.hash_tables = tf.Module()  # A SavedModel keeps only what the model refers to.
        self._graph = _TensorFlowGraph(layer.hash_tables)

    @property
    def step(self) -> int:
        return int(self._step.numpy())

    @step.setter
    def step(self, step: int) -> None:
        self._step.assign(step)

    def check_unconverted(self, inputs: Mapping[str, Any], features: Features) -> None:
        """TensorFlow holds integers of any width."""

    def look_up(
        self, inputs: Mapping[str, Any], weights: Weights, names: Sequence[str], trains: bool
    ) -> dict[str, Tensor]:
        bags, lookups = self._routed(inputs, weights, names)
        activations: dict[str, Tensor] = {}
        for table, lookup in lookups.items():
            own = self._features_of(table, names)
            pooled = self._tables[table].look_up(lookup, [bags[name] for name in own])
            activations.update(zip(own, pooled, strict=True))
        trained = {name: one for name, one in lookups.items() if self._tables[name].table.optimizer}
        if trains and trained and not is_exporting():
            activations |= self._updating_on_backward(activations, trained)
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
                return bags, {name: _matrix(each, layouts[name]) for name, each in tables.items()}
            inputs = self._router.route(inputs, weights, names)
        bags, lookups = inputs["bags"], {}
        for name, parts in inputs[self._router.key].items():
            lookup = LookupMatrix(*map(tf.cast, LookupMatrix(**parts), _MATRIX_TYPES))
            routed = self._features_of(name, bags)
            kept = [each in names for each in routed]
            if any(kept) and not all(kept):
                widths = [bags_per_sample(bags[each]) for each in routed]
                lookup = _narrowed(
                    lookup, tf.repeat(kept, widths), self.placement.table(name).layout
                )
            if any(kept):
                lookups[name] = lookup
        return bags, lookups

    def _updating_on_backward(
        self, activations: dict[str, Tensor], lookups: dict[str, LookupMatrix]
    ) -> dict[str, Tensor]:
        """The activations of the trained tables, whose gradient is spent on their update."""
        features = {table: self._features_of(table, activations) for table in lookups}
        names = [name for own in features.values() for name in own]

        def backward(*gradients: Tensor) -> Tensor:
            if is_exporting():  # A function that was traced earlier is saved with its gradient.
                return tf.zeros(())
            _check_gradients_are_plain(self._layer.dtype_policy)
            by_name = dict(zip(names, map(tf.convert_to_tensor, gradients), strict=True))
            work = [
                (table := self._tables[name], lookups[name], table.by_bag(map(by_name.get, own)))
                for name, own in features.items()
            ]
            finite = tf.reduce_all([table.is_finite(lookup, own) for table, lookup, own in work])
            step = tf.identity(self._step.value)
            updates = [
                op for table, lookup, own in work for op in table.update(lookup, own, step, finite)
            ]
            skip = partial(tf.py_function, self._count_skipped_step, [step], tf.int64)
            taken = tf.cond(
                finite, lambda: tf.constant(1, tf.int64), lambda: tf.reshape(skip(), [])
            )
            with tf.control_dependencies([*updates, self._step.value.assign(step + taken)]):
                return tf.identity(tf.zeros(()))

        def forward(anchor: Tensor) -> tuple[list[Tensor], Any]:
            return [tf.identity(activations[name]) for name in names], backward

        tied = tf.custom_gradient(forward)(tf.identity(self._layer.anchor.value))
        return dict(zip(names, tied, strict=True))

    def _count_skipped_step(self, step: Tensor) -> int:
        self.skipped_steps += 1
        self._skipped_run = self._skipped_run.after(int(step))
        self._skipped_run.report()
        return 0


class _TensorFlowGraph:
    """See `Graph`. A table's ids are put in a hash table when a graph first needs them."""

    integer = "int64"

    def __init__(self, hash_tables: Any) -> None:
        self._hash_tables = hash_tables

    def unpack(self, value: Any) -> Items | tuple[Tensor, list[Tensor]]:
        if isinstance(value, tf.RaggedTensor):
            return value.flat_values, list(value.nested_row_splits)
        if isinstance(value, tf.SparseTensor):
            sizes = tf.unstack(tf.cast(value.dense_shape, tf.int32), value.shape.rank)
            sizes = [known or size for known, size in zip(value.shape, sizes, strict=True)]
            value = tf.sparse.reorder(value)
            places = tf.unstack(tf.cast(value.indices, tf.int32), len(sizes), 1)
            return Items(value.values, places, sizes, [tf.size(value.values)])
        if not tf.is_tensor(value):
            raise TypeError(f"In a graph, ids and weights must be tensors, got {value!r}.")
        return value, []

    def search(self, table: TableRouting, ids: Tensor) -> Tensor:
        assert table.ids is not None
        if not len(table.ids):
            return tf.fill(tf.shape(ids), np.int64(-1))
        if not hasattr(self._hash_tables, name := f"ids_{table.ids.digest}"):
            own: Any = table.ids.values
            keys = (
                own.to_numpy(zero_copy_only=False) if table.ids.are_strings else own.view(np.int64)
            )
            with tf.init_scope():
                rows = tf.lookup.KeyValueTensorInitializer(keys, np.arange(len(keys)))
                setattr(self._hash_tables, name, tf.lookup.StaticHashTable(rows, -1))
        return getattr(self._hash_tables, name).lookup(ids)

    def checked(self, weights: Tensor, faults: Sequence[Fault]) -> Tensor:
        for found, before, example, after in faults:
            message = tf.strings.join(
                [before, "" if example is None else tf.as_string(example), after]
            )
            # This fails with the message as it is. An Assert would escape its quotes and accents.
            weights += tf.strings.to_number(tf.where(found, message, "0"))
        return weights


def _matrix(entries: Entries, layout: Layout) -> LookupMatrix:
    used = tf.where(entries.keys >= 0)[:, 0]
    keys, bags, weights = (tf.gather(each, used) for each in entries)
    distinct, places = tf.unique(keys)
    shards = tf.cast(distinct // layout.height, tf.int32)
    numbers = tf.dynamic_partition(tf.range(tf.size(distinct)), shards, layout.shards)
    order = tf.concat(numbers, 0)
    indices = tf.stack([bags, tf.gather(tf.math.invert_permutation(order), places)], axis=1)
    sizes = tf.stack([tf.size(each, tf.int64) for each in numbers])
    rows = tf.gather(distinct % layout.height, order)
    return LookupMatrix(rows, sizes, tf.cast(indices, tf.int64), weights)


def _narrowed(lookup: LookupMatrix, kept: Tensor, layout: Layout) -> LookupMatrix:
    """With only those of each sample's bags that `kept` marks, and only the rows that they read."""
    bags, counts = tf.cast(lookup.indices[:, 0], tf.int32), tf.cast(kept, tf.int32)
    samples, places = bags // tf.size(kept), bags % tf.size(kept)
    bags = samples * tf.reduce_sum(counts) + tf.gather(tf.cumsum(counts, exclusive=True), places)
    starts = tf.repeat(np.arange(layout.shards) * layout.height, lookup.sizes)
    keys = tf.gather(starts + lookup.rows, lookup.indices[:, 1])
    return _matrix(
        Entries(tf.where(tf.gather(kept, places), keys, -1), bags, lookup.weights), layout
    )


def _check_gradients_are_plain(policy: Any) -> None:
    """The update comes before Keras' optimizer would unscale a gradient, or add up replicas'."""
    if "mixed_float16" in (policy.name, keras.config.dtype_policy().name):
        raise ValueError(
            "DistributedEmbedding cannot train under mixed_float16, which scales the loss. Use "
            "mixed_bfloat16 or float32."
        )
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise ValueError(
            "DistributedEmbedding cannot train on several replicas. For several devices, use "
            "merlin.loader.sharded.jax or merlin.loader.sharded.torch."
        )
