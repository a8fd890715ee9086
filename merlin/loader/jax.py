"""The JAX loader. Importing it makes columns and `Batch` pytrees."""

from dataclasses import replace
from typing import Any

try:
    import jax
except ModuleNotFoundError as error:
    error.add_note("Install JAX with: pip install 'merlin-loader[jax]'")
    raise

from merlin.loader.frameworks.jax import pytrees
from merlin.loader.frameworks.jax.keras import JaxElements, KerasAdapter, raw_id_columns
from merlin.loader.frameworks.jax.tensors import JaxTensors, check_sharding
from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.pipeline.transfer import StepByStepTransfer
from merlin.loader.schema import Schema

__all__ = ["Loader"]

pytrees.register()


class Loader(KerasAdapter):
    """A `LoaderBase` whose features are a dict of `jax.Array`s. Strings stay NumPy arrays.

    On Keras' JAX backend, `fit`, `evaluate` and `predict` take it as it is.

    Args:
        dataset: A `Dataset`, or anything that `Dataset` accepts.
        batch_size: Rows per step on this rank.
        shuffle: Give the rows in a new order each epoch.
        seed_fn: Called once an epoch for its seed, in place of `seed`. Must agree across ranks.
        parts_per_chunk: The fewest row groups to mix at once, whatever `buffer_size` says.
        global_size: The number of ranks; `"auto"` to ask the framework; or `"launcher"` to ask
            Slurm, MPI and `TF_CONFIG` too.
        global_rank: This process's rank.
        drop_last: Drop the rows that do not fill a batch on every rank.
        transforms: A list of operators to run over all columns, or a graph.
        device: A `jax.Device`, a name such as `"cuda:1"` or a `Sharding`. By default JAX's
            default device, or the data's GPU.
        seed: Decides the order of every epoch, and the draws of random operators.
        pad_last: Fill short batches, and add the feature `__mask__`, true for real rows.
        lists: `"flat"` gives a ragged column as `name__values` and `name__offsets`, `"columns"` as
            a `ListColumn`, and `"native"` as one too, since JAX has no ragged type.
        buffer_size: How much data is mixed at once, in bytes or as text such as `"1GB"`. Memory
            stays near three times this.
        num_threads: Worker threads; by default this rank's share of the cores.
        progress: Show a progress bar on rank 0.

    Examples:
        >>> from merlin.loader import Dataset
        >>> from merlin.loader.jax import Loader
        >>> clicks = Dataset({"item": [3, 1, 4], "click": [1, 0, 1]}, targets="click")
        >>> features, click = next(Loader(clicks, batch_size=2))
        >>> features["item"].tolist()
        [3, 1]
    """

    _raw_ids = frozenset[str]()

    def keras_elements(self, class_weight: Any) -> JaxElements:
        """For Keras to call from `fit`, `evaluate` and `predict`."""
        return JaxElements(self, self._runtime, self._maps, self._epochs, class_weight)

    def _configure(self, schema: Schema) -> LoaderConfig:
        """Which columns hold raw ids is known only once the graph is bound."""
        config = super()._configure(schema)
        self._raw_ids = raw_id_columns(config.program)
        batch_format = replace(config.format, tensors=self._tensors())
        return replace(
            config, format=batch_format, transfer=self._transfer(config.program.uses_device)
        )

    def _tensors(self) -> JaxTensors:
        return replace(JaxTensors.on(self._target), raw_ids=self._raw_ids)

    def _tensor_factory(self, schema: Schema) -> JaxTensors:
        if isinstance(self.device, jax.sharding.Sharding):
            ranks = 1 if self.device.is_fully_addressable else self.global_size
            whole_batches = self.pad_last or self.drop_last
            check_sharding(self.device, schema, ranks * self.batch_size, whole_batches)
        return self._tensors()

    def _device_transfer(self) -> StepByStepTransfer | None:
        tensors = self._tensors()
        return StepByStepTransfer(tensors) if tensors.is_one_gpu or self._follows_data else None
