"""Lets Keras take a loader as its input.

Keras' `PyDataset` is for data with random access: Keras shuffles its indices, guesses its shapes
and cannot say when a pass begins. A data adapter hands over a whole `tf.data.Dataset` instead.
"""

from typing import Any

import keras

from merlin.loader.frameworks.keras.calls import current_call
from merlin.loader.frameworks.keras.elements import KerasInput
from merlin.loader.frameworks.tensorflow.data import TensorElements


class _MissingAdapter:
    """Keras refuses an input that it does not know with a message that holds `str` of it."""

    def __str__(self) -> str:
        return (
            f"{self!r}, which Keras {keras.__version__} cannot take as it is, because its data "
            "adapters have moved. Pass loader.to_tf_dataset() instead, or upgrade merlin-loader."
        )


try:  # These are private to Keras. Without them, all but `fit(loader)` and its like still works.
    from keras.src.trainers.data_adapters.data_adapter import DataAdapter
    from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
except ImportError:
    DataAdapter = _MissingAdapter


class KerasAdapter(KerasInput, DataAdapter):  # type: ignore[misc]
    """The methods that Keras calls."""

    def keras_elements(self, class_weight: Any = None) -> TensorElements:
        raise NotImplementedError

    def get_tf_dataset(self) -> Any:
        return _keras_dataset(self, self.keras_elements())

    def get_numpy_iterator(self) -> Any:
        return TFDatasetAdapter(self.get_tf_dataset()).get_numpy_iterator()

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        from merlin.loader.frameworks.jax import keras as on_jax  # Only this backend has JAX.

        elements = self.keras_elements()
        arrays = TFDatasetAdapter(_keras_dataset(self, elements)).get_jax_iterator()
        return on_jax.stacked(on_jax.checked(arrays, elements.runtime.config.program), super_batch)

    def get_torch_dataloader(self) -> Any:
        return TFDatasetAdapter(self.get_tf_dataset()).get_torch_dataloader()


def _keras_dataset(loader: KerasAdapter, elements: TensorElements) -> Any:
    """The `tf.data.Dataset` that suits the call of Keras' that is under way."""
    call = current_call()
    if call is None:
        raise RuntimeError(
            f"The loader cannot tell whether Keras {keras.__version__} is training, evaluating "
            "or predicting. Pass loader.to_tf_dataset() instead, made with shuffle=False and "
            "without pad_last if it is for predict()."
        )
    dataset = elements.dataset(elements.for_call(call))
    if call.replicas > 1:
        _refuse_flat_lists(dataset.element_spec[0])
    if elements.may_read_ahead and not call.endless:  # It would pass the end of Keras' epoch.
        dataset = dataset.prefetch(1)
    call.check_class_weight(loader.pad_last)
    return TFDatasetAdapter(dataset, call.class_weight).get_tf_dataset()


def _refuse_flat_lists(features: Any) -> None:
    for key in features if isinstance(features, dict) else ():
        if key.endswith("__offsets"):
            raise ValueError(
                "A distribution strategy would cut the values and offsets of "
                f"{key.removesuffix('__offsets')!r} at different rows. Add Padding to transforms=."
            )
