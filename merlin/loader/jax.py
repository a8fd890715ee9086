"""The JAX loader. Importing it makes columns and `Batch` pytrees."""

from dataclasses import replace
from typing import Any

from merlin.loader.extras import install_command

try:
    import jax
except ModuleNotFoundError as error:
    error.add_note(f"Install JAX with: {install_command('jax')}")
    raise

from merlin.loader.frameworks.jax import pytrees
from merlin.loader.frameworks.jax.keras import JaxElements, KerasAdapter, raw_id_columns
from merlin.loader.frameworks.jax.tensors import JaxTensors, check_sharding, device_holding
from merlin.loader.loader_base import has_one_size
from merlin.loader.pipeline.transfer import StepByStepTransfer
from merlin.loader.program import Program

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
            Slurm, MPI and `TF_CONFIG` too. A job of several processes must give it.
        global_rank: This process's rank.
        drop_last: Drop the rows that do not fill a batch on every rank.
        transforms: A list of operators, a graph, or a fitted `Workflow`.
        device: A `jax.Device`, a name such as `"cuda:1"` or a `Sharding`. By default JAX's
            default device, or the data's GPU.
        seed: Decides the order of every epoch, and the draws of random operators.
        max_tokens: A column of lists and the most items of it in a batch, as `{"item": 16384}`.
            `batch_size` is then the most rows.
        training: If False, the graph runs as it does in serving, and still gives the targets.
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

    def keras_elements(self, class_weight: Any = None) -> JaxElements:
        """For Keras to call from `fit`, `evaluate` and `predict`."""
        return JaxElements(self, self._runtime, self._maps, self._epochs, class_weight)

    def _tensor_factory(self, program: Program) -> JaxTensors:
        if isinstance(self.device, jax.sharding.Sharding):
            ranks = 1 if self.device.is_fully_addressable else self.global_size
            rows, whole_batches = ranks * self.batch_size, has_one_size(self)
            check_sharding(self.device, program.output_schema, rows, whole_batches)
        device = device_holding(self._target) if self._follows_data else self.device
        return replace(JaxTensors.on(device), raw_ids=raw_id_columns(program))

    def _device_transfer(self, tensors: JaxTensors) -> StepByStepTransfer | None:
        return StepByStepTransfer(tensors) if tensors.is_one_gpu or self._follows_data else None
