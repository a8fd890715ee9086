"""The TensorFlow and Keras loader."""

from typing import Any

from merlin.loader.extras import install_command

try:
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note(f"Install TensorFlow with: {install_command('tensorflow')}")
    raise

from merlin.loader.frameworks.tensorflow.data import TensorElements
from merlin.loader.frameworks.tensorflow.keras import KerasAdapter
from merlin.loader.frameworks.tensorflow.tensors import (
    TensorFlowTensors,
    device_holding,
    wait_for_devices,
)
from merlin.loader.frameworks.tensorflow.validation import KerasSequenceValidater
from merlin.loader.pipeline.transfer import StepByStepTransfer
from merlin.loader.program import Program

__all__ = ["KerasSequenceValidater", "Loader"]


class Loader(KerasAdapter):
    """A `LoaderBase` whose features are a dict of TensorFlow tensors.

    Keras' `fit`, `evaluate` and `predict` take it as it is.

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
        device: A name such as `"GPU:0"`, a GPU's number or a logical device. By default the
            CPU, or the data's GPU.
        seed: Decides the order of every epoch, and the draws of random operators.
        max_tokens: A column of lists and the most items of it in a batch, as `{"item": 16384}`.
            `batch_size` is then the most rows.
        training: If False, the graph runs as it does in serving, and still gives the targets.
        pad_last: Fill short batches, and add the feature `__mask__`, true for real rows.
        lists: `"flat"` gives a ragged column as `name__values` and `name__offsets`, `"columns"` as
            a `ListColumn`, and `"native"` as a `tf.RaggedTensor`.
        buffer_size: How much data is mixed at once, in bytes or as text such as `"1GB"`. Memory
            stays near three times this.
        num_threads: Worker threads; by default this rank's share of the cores.
        progress: Show a progress bar on rank 0.

    Examples:
        >>> from merlin.loader import Dataset
        >>> from merlin.loader.tensorflow import Loader
        >>> clicks = Dataset({"item": [3, 1, 4], "click": [1, 0, 1]}, targets="click")
        >>> features, click = next(Loader(clicks, batch_size=2))
        >>> features["item"]
        <tf.Tensor: shape=(2,), dtype=int64, numpy=array([3, 1])>
    """

    def to_tf_dataset(self) -> Any:
        """A `tf.data.Dataset` that makes one pass of this loader each time it is iterated.

        Elements are `(features,)`, `(features, targets)` or, with weights from `map` or
        `pad_last`, `(features, targets, weights)`. Lists are `RaggedTensor`s.

        Examples:
            >>> from merlin.loader.tensorflow import Loader
            >>> dataset = Loader({"history": [[1, 2], [], [3]]}, 2).to_tf_dataset()
            >>> [features["history"].to_list() for (features,) in dataset]
            [[[1, 2], []], [[3]]]
        """
        elements = TensorElements(self, self._runtime, self._maps, self._epochs, ragged=True)
        return elements.counted_dataset()

    def keras_elements(self, class_weight: Any = None) -> TensorElements:
        """For Keras to call from `fit`, `evaluate` and `predict`. Use `to_tf_dataset` yourself."""
        return TensorElements(self, self._runtime, self._maps, self._epochs, ragged=False)

    def _tensor_factory(self, program: Program) -> TensorFlowTensors:
        device = device_holding(self._target) if self._follows_data else self.device
        return TensorFlowTensors.on(device)

    def _device_transfer(self, tensors: TensorFlowTensors) -> StepByStepTransfer | None:
        is_needed = "GPU" in (tensors.device or "") or self._follows_data
        return StepByStepTransfer(tensors, wait_for_devices) if is_needed else None
