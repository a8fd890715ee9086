"""The TensorFlow and Keras loader."""

from typing import Any

try:
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Install TensorFlow with: pip install 'merlin-loader[tensorflow]'")
    raise

from merlin.loader.frameworks.keras_adapter import KerasAdapter
from merlin.loader.frameworks.tf_data import Elements
from merlin.loader.frameworks.tf_tensors import TensorFlowTensors, wait_for_devices
from merlin.loader.pipeline.delivery import OneByOne
from merlin.loader.pipeline.layout import Layout
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import target_names

__all__ = ["Loader"]


class Loader(KerasAdapter):
    """A `LoaderBase` whose features are a dict of TensorFlow tensors.

    Keras' `fit`, `evaluate` and `predict` take it as it is.
    """

    def to_tf_dataset(self) -> Any:
        """A `tf.data.Dataset` that makes one pass of this loader each time it is iterated.

        Elements are `(features,)`, `(features, targets)` or, with weights from `map` or
        `pad_last`, `(features, targets, weights)`. Lists are `RaggedTensor`s.
        """
        return Elements(self, ragged=True).counted_dataset()

    def _layout(self, schema: Schema) -> Layout:
        return Layout(tuple(target_names(schema)), TensorFlowTensors.on(self._target), self._lists)

    def _courier(self, layout: Layout) -> OneByOne | None:
        on_gpu = "GPU" in (TensorFlowTensors.on(self._target).device or "")
        return OneByOne(layout.tensors, wait_for_devices) if on_gpu or self._follows_data else None
