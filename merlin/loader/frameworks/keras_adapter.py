"""Lets Keras take a loader as its input.

Keras' `PyDataset` is for data with random access: Keras shuffles its indices, guesses its shapes
and cannot say when a pass begins. A data adapter hands over a whole `tf.data.Dataset` instead.
"""

from collections.abc import Iterator
from typing import Any

import keras

try:
    from keras.src.trainers.data_adapters.data_adapter import DataAdapter
    from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
except ImportError as error:
    error.add_note(
        f"The TensorFlow loader needs Keras 3's data adapters, which Keras {keras.__version__} "
        "does not have there. Upgrade merlin-loader, or install 'keras==3.16.*'."
    )
    raise

from merlin.loader.frameworks.keras_calls import current_call
from merlin.loader.frameworks.tf_data import Elements
from merlin.loader.loader_base import LoaderBase


class KerasAdapter(LoaderBase, DataAdapter):  # type: ignore[misc]
    """The methods here are for Keras to call."""

    batch_size = 0  # Hides the adapter's read-only property.
    _probing = False

    @property
    def num_batches(self) -> int | None:
        if not len(self):
            raise ValueError(f"Keras needs at least one batch, but {self!r} has none.")
        call = current_call()
        return None if call and call.endless else len(self)

    def on_epoch_begin(self) -> None:
        call = current_call()
        self._probing = bool(call and call.probing)

    def get_tf_dataset(self) -> Any:
        call, elements = current_call(), Elements(self, ragged=False)
        if call is None:
            raise RuntimeError(
                f"The loader cannot tell whether Keras {keras.__version__} is training, evaluating "
                "or predicting. Pass loader.to_tf_dataset() instead, made with shuffle=False and "
                "without pad_last if it is for predict()."
            )

        def generate() -> Iterator[Any]:
            if call.probing or self._probing:
                return elements.samples()
            if call.predicting:
                return elements.in_order()
            if not call.training:
                return elements.aside()
            return elements.endless() if call.endless else elements.one_pass()

        dataset = elements.dataset(generate)
        if call.replicas > 1:
            _refuse_flat_lists(dataset.element_spec[0])
        # Reading ahead would make live vectors stale, or pass the end of one of Keras' epochs.
        if not (call.endless or self._live.job.program.defers):
            dataset = dataset.prefetch(1)
        if call.class_weight and self.pad_last:
            raise ValueError(
                "Keras cannot combine class_weight with the weights that pad_last gives. Return "
                "the classes' weights from loader.map() as a third item."
            )
        return TFDatasetAdapter(dataset, call.class_weight).get_tf_dataset()

    def get_numpy_iterator(self) -> Any:
        return TFDatasetAdapter(self.get_tf_dataset()).get_numpy_iterator()

    def get_jax_iterator(self, *args: Any, **kwargs: Any) -> Any:
        return TFDatasetAdapter(self.get_tf_dataset()).get_jax_iterator(*args, **kwargs)

    def get_torch_dataloader(self) -> Any:
        return TFDatasetAdapter(self.get_tf_dataset()).get_torch_dataloader()


def _refuse_flat_lists(features: Any) -> None:
    for key in features if isinstance(features, dict) else ():
        if key.endswith("__offsets"):
            raise ValueError(
                "A distribution strategy would cut the values and offsets of "
                f"{key.removesuffix('__offsets')!r} at different rows. Add Padding to transforms=."
            )
