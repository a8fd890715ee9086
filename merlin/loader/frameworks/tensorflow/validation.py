"""The callback with which programs written for Merlin validate."""

from typing import Any

import keras

from merlin.loader.loader_base import LoaderBase


class KerasSequenceValidater(keras.callbacks.Callback):  # type: ignore[misc]
    """Evaluates the model after each epoch, and logs the results as `val_loss` and so on.

    It is for code that was written for Merlin: `fit(validation_data=loader)` does the same. List it
    before the callbacks that read those results.

    Args:
        dataloader: The `Loader` of the validation data.

    Examples:
        >>> from merlin.loader import Dataset
        >>> from merlin.loader.tensorflow import KerasSequenceValidater, Loader
        >>> held_out = Dataset({"price": [2.0, 5.0], "click": [1, 0]}, targets="click")
        >>> callbacks = [KerasSequenceValidater(Loader(held_out, 2))]
    """

    def __init__(self, dataloader: LoaderBase) -> None:
        super().__init__()
        self.dataloader = dataloader

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        results = self.model.evaluate(self.dataloader, verbose=0, return_dict=True)
        if logs is not None:
            logs.update({f"val_{name}": value for name, value in results.items()})
