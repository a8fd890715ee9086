"""The Keras engine: a layer whose tables are sharded variables, on TensorFlow or JAX."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, cast

import keras

from merlin.loader.arrays import Tensor
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import vectors
from merlin.loader.sharded.checkpoint import Folder
from merlin.loader.sharded.configs import FeatureConfig
from merlin.loader.sharded.keras import saving
from merlin.loader.sharded.keras.inputs import bag_shape, checked_features, is_placeholder
from merlin.loader.sharded.keras.optimizers import Anchor
from merlin.loader.sharded.keras.tables import Tables
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.placement import WEIGHTS, Placement
from merlin.loader.sharded.routing.array_router import ArrayRouter
from merlin.loader.sharded.routing.router import Features, Weights


class DistributedEmbedding(keras.layers.Layer):  # type: ignore[misc]
    """Embedding tables, split into shards, with sparse training on TensorFlow or JAX.

    A call maps plain or preprocessed ids to a dict of activations. Unless `training=False`, the
    backward pass updates the rows that its calls read, once, with the tables' own optimizers.

    Args:
        features: what is looked up. Features may share a table.
        optimizer: for the tables that name none. A table with no optimizer is frozen.
        shards: on TensorFlow, the number of variables that each table is split into. On JAX, the
            most devices that it is split over; 1 stands for all of them.
        seed: decides the default initial values.
        allow_id_dropping: drop, rather than refuse, ids beyond a table's `max_ids_per_partition`.
        **layer_options: those of any Keras layer, such as `name`.

    Examples:
        >>> import tensorflow as tf
        >>> from merlin.loader.sharded import SGD, FeatureConfig, TableConfig
        >>> from merlin.loader.sharded.keras import DistributedEmbedding
        >>> video = TableConfig("video", vocabulary_size=10, dim=2, initializer=1)
        >>> layer = DistributedEmbedding([FeatureConfig("watched", video)], SGD(0.5), shards=2)
        >>> with tf.GradientTape() as tape:
        ...     loss = tf.reduce_sum(layer({"watched": tf.constant([[3, 4]])})["watched"])
        >>> _ = tape.gradient(loss, layer.trainable_weights)
        >>> layer.table_weights("video")[3].tolist()
        [0.75, 0.75]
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
        make_tables = _tables_for(keras.backend.backend())
        super().__init__(**{"autocast": False} | layer_options)
        self._optimizer, self._seed, self._allow_id_dropping = optimizer, seed, allow_id_dropping
        # Keras' files have this layout on every backend and any devices, so they load on all.
        self._stored = stored = Placement(features, optimizer, shards)
        self._tables = make_tables(
            self, stored.features, optimizer, shards, seed, allow_id_dropping
        )
        self._placement = self._tables.placement
        self._router = cast(ArrayRouter, self._placement.router)
        # A tape goes back only through what leads to a trainable variable. This one stays 0. JAX
        # needs none, but has it so that the saved slots of Keras' optimizer fit both backends.
        with keras.name_scope(self.name):
            self.anchor = Anchor(any(table.optimizer for table in stored.tables.values()))
        self.trainable = layer_options.get("trainable", True)  # Passed on to the new variables.
        self.built = True

    @property
    def step(self) -> int:
        """The number of updates made so far."""
        return self._tables.step

    @property
    def skipped_steps(self) -> int:
        """The number of updates that were left out because a gradient was not finite."""
        return self._tables.skipped_steps

    @property
    def last_load(self) -> dict[str, LoadCounts] | None:
        """For each table, the ids or rows that `load_tables` last `(kept, added, dropped)`."""
        return self._tables.last_load

    def preprocess(
        self, inputs: Mapping[str, Any], weights: Weights = None, *, features: Features = None
    ) -> dict[str, Any]:
        """Check a batch's ids and sort them by shard, into nested dicts of NumPy arrays.

        Its entry "dropped" counts, by table, the ids that `allow_id_dropping` dropped.

        Args:
            inputs: each feature's ids, by its name.
            weights: by feature, a weight for each id, or the name of the input that holds them.
            features: the names of the features to route; by default all.
        """
        return dict(self._router.route(inputs, weights, features))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Only here are the inputs as the caller gave them: `call` gets Keras' tensors."""
        if isinstance(kwargs.get("features"), Iterator):  # Keras may call more than once.
            kwargs["features"] = list(kwargs["features"])
        if isinstance(inputs := args[0] if args else kwargs.get("inputs"), Mapping):
            self._tables.check_unconverted(inputs)
        return super().__call__(*args, **kwargs)

    def call(
        self,
        inputs: Mapping[str, Any],
        weights: Weights = None,
        training: bool | None = None,
        *,
        features: Features = None,
    ) -> dict[str, Tensor]:
        """The activations of each feature, `(batch, ..., dim)`.

        Args:
            inputs: the result of `preprocess`, or a tensor of ids for each feature.
            weights: for plain ids: by feature, a tensor of weights or the name of an input.
            training: if false, the backward pass leaves the tables as they are.
            features: the names of the features to look up; by default all that were routed.
        """
        names = checked_features(self._router, inputs, weights, features)
        chosen = [feature for feature in self._placement.features if feature.name in names]
        if is_placeholder(inputs):
            shapes = {
                f.name: (*keras.ops.shape(inputs["bags"][f.name])[:-1], f.table.dim) for f in chosen
            }
            return {
                name: keras.ops.zeros(shape, self.compute_dtype) for name, shape in shapes.items()
            }
        # Under `fit`, `training` is None if the model's own `call` does not take it.
        trains = training is not False and bool(self.trainable_weights)
        activations = self._tables.look_up(inputs, weights, names, trains)
        return {f.name: keras.ops.cast(activations[f.name], self.compute_dtype) for f in chosen}

    def compute_output_spec(
        self,
        inputs: Mapping[str, Any],
        weights: Weights = None,
        training: bool | None = None,
        *,
        features: Features = None,
    ) -> dict[str, Any]:
        names = checked_features(self._router, inputs, weights, features)
        return {
            each.name: keras.KerasTensor(
                (None, *bag_shape(inputs, each.name, each.max_sequence_length), each.table.dim),
                self.compute_dtype,
            )
            for each in self._placement.features
            if each.name in names
        }

    def table(self, name: str) -> StackedTable:
        """One table for `EmbeddingOperator`, which then always reads its current weights.

        Args:
            name: the table's name.
        """
        return self._tables.live(self._placement.table(name))

    def table_weights(self, name: str) -> HostArray:
        """A copy of a whole table, `(vocabulary_size, dim)`.

        Args:
            name: the table's name.
        """
        return self._collect(name, WEIGHTS)

    def table_slots(self, name: str) -> dict[str, HostArray]:
        """A copy of each of the optimizer's arrays for a table, by name.

        Args:
            name: the table's name.
        """
        return {
            slot: self._collect(name, slot) for slot in self._placement.table(name).array_names[1:]
        }

    def set_table_weights(self, name: str, values: Any, ids: Any = None) -> None:
        """Overwrite rows of a table, as with pretrained vectors. Their slots stay as they are.

        Args:
            name: the table's name.
            values: a vector for each of `ids`, or else for each row, with or without the
                unknown row.
            ids: the table's ids, or row numbers if it has none. Ids that it lacks are left out.
        """
        table = self._placement.table(name)
        self._tables.fill(table, WEIGHTS, vectors.given_weights(table, values, ids), partly=True)

    def export_table(self, name: str, path: Folder) -> None:
        """Write a table to Parquet as the columns `id` and `vector`, for `from_file` to serve.

        Args:
            name: the table's name.
            path: a local file, which appears once it is whole.
        """
        table = self._placement.table(name)
        vectors.export(table, path, table.stream(WEIGHTS, self._tables.shards(table, WEIGHTS)))

    def save_tables(self, folder: Folder, *, keep: int | None = None) -> None:
        """Write the ids, weights, slots and step as a checkpoint that every engine reads.

        Args:
            folder: where to write. It is made if need be.
            keep: how many of the folder's latest checkpoints stay, this one included. By default
                as many as the last save kept, or else one.
        """
        self._tables.save(folder, keep)

    def load_tables(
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
        options = {"weights_only": weights_only, "strict": strict, "step": step}
        saved = self._tables.open_checkpoint(folder, options)
        for table in self._placement.tables.values():
            for array_name in table.array_names:
                self._tables.fill(table, array_name, saved.read)
        self._tables.step, self._tables.last_load = saved.step, saved.counts

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "features": saving.write_features(self._stored.features),
            "optimizer": saving.write_optimizer(self._optimizer),
            "shards": self._stored.shards,
            "seed": self._seed,
            "allow_id_dropping": self._allow_id_dropping,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        options = dict(config)
        features = saving.read_features(options.pop("features"))
        return cls(features, saving.read_optimizer(options.pop("optimizer")), **options)

    def save_own_variables(self, store: Any) -> None:
        saving.write_variables(store, self._stored, self._tables)

    def load_own_variables(self, store: Any) -> None:
        saving.read_variables(store, self._stored, self._tables, f"Layer {self.name!r}")

    def __repr__(self) -> str:
        if not hasattr(self, "_placement"):
            return str(super().__repr__())
        return self._placement.describe(type(self).__name__)

    def _collect(self, name: str, array_name: str) -> HostArray:
        table = self._placement.table(name)
        return table.collect(array_name, self._tables.shards(table, array_name).items())


keras.saving.register_keras_serializable("merlin.loader")(DistributedEmbedding)


def _tables_for(backend: str) -> Callable[..., Tables]:
    """Imported late, since only the backend in use need be installed."""
    if backend == "tensorflow":
        from merlin.loader.sharded.keras.on_tensorflow import TensorFlowTables

        return TensorFlowTables
    if backend == "jax":
        from merlin.loader.sharded.keras.on_jax import JaxTables

        return JaxTables
    raise RuntimeError(
        f"DistributedEmbedding needs Keras' TensorFlow or JAX backend, not {backend!r}. Set "
        f"KERAS_BACKEND to one of those, or use merlin.loader.sharded.{backend}."
    )
