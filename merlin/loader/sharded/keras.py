"""The Keras engine: a layer whose tables are sharded variables, on the TensorFlow backend."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

try:
    import keras
    import tensorflow as tf
except ModuleNotFoundError as error:
    error.add_note("Install TensorFlow and Keras with: pip install 'merlin-loader[tensorflow]'")
    raise

from merlin.loader.arrays import Array
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import checkpoint, keras_config
from merlin.loader.sharded.array_router import ArrayRouter, Entries
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.keras_inputs import routed_tensors
from merlin.loader.sharded.keras_tables import TableVariables
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, Placement
from merlin.loader.sharded.router import Weights
from merlin.loader.sharded.stacked import StackedTable

__all__ = ["DistributedEmbedding"]


class DistributedEmbedding(keras.layers.Layer):  # type: ignore[misc]
    """Embedding tables, split into `shards` variables each, with sparse training.

    A call maps plain or preprocessed ids to a dict of activations. Unless `training=False`, the
    backward pass through it updates the rows that it read, with the tables' own optimizers.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.
    """

    def __init__(
        self,
        features: Iterable[FeatureConfig],
        optimizer: Optimizer | None = None,
        shards: int = 1,
        *,
        seed: int = 0,
        allow_id_dropping: bool = False,
        **layer_options: Any,
    ) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise RuntimeError(
                f"DistributedEmbedding needs Keras' TensorFlow backend, not {backend!r}. Set "
                f"KERAS_BACKEND=tensorflow, or use merlin.loader.sharded.{backend}."
            )
        super().__init__(**{"autocast": False} | layer_options)
        self.supports_jit = False  # Shapes follow the ids, and routing may call back to Python.
        self._optimizer, self._seed, self._allow_id_dropping = optimizer, seed, allow_id_dropping
        self._placement = Placement(
            features,
            optimizer,
            shards=shards,
            slices=shards,
            seed=seed,
            allow_id_dropping=allow_id_dropping,
        )
        router = self._placement.router
        self._placement.router = self._router = ArrayRouter(router.tables, router.slices)
        tables = self._placement.tables.values()
        self._tables = [TableVariables(table, self.add_weight) for table in tables]
        scalar = partial(self.add_weight, shape=(), initializer="zeros", autocast=False)
        self._step = scalar(name="step", dtype="int64", trainable=False)
        # A tape goes back only through what leads to a trainable variable. This one stays 0.
        trains = any(table.optimizer for table in tables)
        self._anchor = scalar(name="anchor", dtype="float32", trainable=trains)
        self.built = True

    @property
    def step(self) -> int:
        """The number of updates made so far."""
        return int(self._step.numpy())

    def preprocess(self, inputs: Mapping[str, Any], weights: Weights = None) -> dict[str, Any]:
        """Check a batch's ids and sort them by shard, into nested dicts of NumPy arrays."""
        return dict(self._router.route(inputs, weights))

    def call(
        self, inputs: Mapping[str, Any], weights: Weights = None, training: bool | None = None
    ) -> dict[str, Array]:
        bags, entries = routed_tensors(self._router, inputs, weights)
        activations: dict[str, Array] = {}
        for variables in self._tables:
            names = self._feature_names(variables)
            pooled = variables.look_up(entries[variables.table.name], [bags[n] for n in names])
            activations.update(zip(names, pooled, strict=True))
        # Under `fit`, `training` is None if the model's own `call` does not take it.
        if training is not False and self.trainable_weights:
            activations |= self._updating_on_backward(activations, entries)
        return {
            feature.name: tf.cast(activations[feature.name], self.compute_dtype)
            for feature in self._placement.features
        }

    def table(self, name: str) -> StackedTable:
        """One table for `EmbeddingOperator`, which then always reads its current weights."""
        variables = self._variables_of(name)
        layout, shards = variables.table.layout, list(variables.arrays[WEIGHTS].values())
        starts = np.cumsum([0, *(len(layout.rows(shard)) for shard in range(layout.shards))])
        return StackedTable(layout, variables.table.dim, starts, shards.copy)

    def table_weights(self, name: str) -> HostArray:
        """A copy of a whole table, `(vocabulary_size, dim)`."""
        return self._variables_of(name).collect(WEIGHTS)

    def table_slots(self, name: str) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name."""
        variables = self._variables_of(name)
        return {slot: variables.collect(slot) for slot in variables.table.array_names[1:]}

    def save_tables(self, folder: Folder) -> None:
        """Write the weights, slots and step as a checkpoint that every engine reads."""
        pieces = (
            (variables.table, array_name, shard, variable.numpy())
            for variables in self._tables
            for array_name, shards in variables.arrays.items()
            for shard, variable in shards.items()
        )
        checkpoint.save(folder, self._placement, self.step, pieces)

    def load_tables(self, folder: Folder, *, weights_only: bool = False) -> None:
        """Read a checkpoint of any shard count, layout or engine.

        `weights_only` starts the slots and the step afresh, as for a new optimizer.
        """
        saved = Checkpoint(folder, self._placement, weights_only)
        for variables in self._tables:
            variables.fill(saved.read)
        self._step.assign(saved.step)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "features": keras_config.write_features(self._placement.features),
            "optimizer": keras_config.write_optimizer(self._optimizer),
            "shards": self._placement.shards,
            "seed": self._seed,
            "allow_id_dropping": self._allow_id_dropping,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        options = dict(config)
        features = keras_config.read_features(options.pop("features"))
        return cls(features, keras_config.read_optimizer(options.pop("optimizer")), **options)

    def save_own_variables(self, store: Any) -> None:
        for key, value in (self._identity() | self._stored()).items():
            store[key] = value

    def load_own_variables(self, store: Any) -> None:
        identity, stored = self._identity(), self._stored()
        if set(store.keys()) != {*identity, *stored} or not all(
            np.array_equal(store[key], value) for key, value in identity.items()
        ):
            raise ValueError(
                f"Layer {self.name!r} was saved with other tables, shards, layouts or optimizers, "
                "or in another order. Move the tables with save_tables and load_tables."
            )
        for key, variable in stored.items():
            variable.assign(store[key])

    def __repr__(self) -> str:
        if not hasattr(self, "_placement"):
            return str(super().__repr__())
        return self._placement.describe(type(self).__name__)

    def _updating_on_backward(
        self, activations: dict[str, Array], entries: dict[str, Entries]
    ) -> dict[str, Array]:
        """The activations of the trained tables, whose gradient is spent on their update."""
        trained = {each: self._feature_names(each) for each in self._tables if each.table.optimizer}
        names = [name for own in trained.values() for name in own]

        def backward(*gradients: Array) -> Array:
            _check_gradients_are_plain(self.dtype_policy)
            by_name = dict(zip(names, map(tf.convert_to_tensor, gradients), strict=True))
            step, updates = tf.identity(self._step.value), []
            for variables, own in trained.items():
                own_gradients = [by_name[name] for name in own]
                updates += variables.update(entries[variables.table.name], own_gradients, step)
            with tf.control_dependencies([*updates, self._step.value.assign(step + 1)]):
                return tf.identity(tf.zeros(()))

        def forward(anchor: Array) -> tuple[list[Array], Any]:
            return [tf.identity(activations[name]) for name in names], backward

        tied = tf.custom_gradient(forward)(tf.identity(self._anchor.value))
        return dict(zip(names, tied, strict=True))

    def _feature_names(self, variables: TableVariables) -> list[str]:
        config = variables.table.config
        return [feature.name for feature in self._placement.features if feature.table is config]

    def _variables_of(self, name: str) -> TableVariables:
        table = self._placement.table(name)
        return next(each for each in self._tables if each.table is table)

    def _stored(self) -> dict[str, Any]:
        return {"step": self._step} | {
            f"{number}.{array_name}.{shard}": variable
            for number, variables in enumerate(self._tables)
            for array_name, shards in variables.arrays.items()
            for shard, variable in shards.items()
        }

    def _identity(self) -> dict[str, HostArray]:
        """Other tables or layouts can have the same shapes, and would load as the wrong rows."""
        tables = self._placement.tables
        held = [one.layout.rows(shard) for one in tables.values() for shard in one.layout.owners]
        return {
            "names": np.frombuffer("\0".join(tables).encode(), np.uint8),
            "layout": np.array([(rows.start, rows.stop, rows.step) for rows in held], np.int64),
        }


keras.saving.register_keras_serializable("merlin.loader")(DistributedEmbedding)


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
