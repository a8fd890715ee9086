"""The TensorFlow and Keras loader."""

from typing import Any

try:
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Install TensorFlow with: pip install 'merlin-loader[tensorflow]'")
    raise

from merlin.loader.frameworks.keras_adapter import KerasAdapter
from merlin.loader.frameworks.tf_data import Elements
from merlin.loader.frameworks.tf_tensors import TensorFlowTensors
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
        return Layout(tuple(target_names(schema)), TensorFlowTensors.on(self.device), self._lists)
