"""The wrappers that programs written for Merlin put around their loaders."""

import numpy as np
import pytest

from merlin.loader import Dataset
from tests.loaders.data import ROWS, ids

pytestmark = pytest.mark.heavy


def only_step(steps):
    (step,) = steps
    return step


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"collate_fn": None},
        {"collate_fn": only_step},
        {"batch_size": 1, "collate_fn": only_step},
        {"batch_size": None, "collate_fn": lambda step: step},
    ],
)
def test_dl_data_loader_gives_the_loaders_batches(torch_loader, data, options):
    from merlin.loader.torch import DLDataLoader

    loader = torch_loader(data, 4)
    wrapped = DLDataLoader(loader, **options)
    assert (len(wrapped), wrapped.device.type) == (len(loader), "cpu")
    assert ids(wrapped) == ids(wrapped) == list(range(ROWS))


def test_the_validater_logs_the_held_out_error_after_each_epoch(tf_loader):
    import keras

    from merlin.loader.tensorflow import KerasSequenceValidater

    x = np.linspace(0, 1, 10, dtype="float32")[:, None]
    train, held_out = (Dataset({"x": x, "y": slope * x}, targets="y") for slope in (2, 3))
    inputs = {"x": keras.Input((1,), name="x")}
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs["x"]))
    model.compile("sgd", "mse", metrics=["mae"])
    callbacks = [KerasSequenceValidater(tf_loader(held_out, 4))]
    history = model.fit(tf_loader(train, 4), epochs=2, callbacks=callbacks, verbose=0).history
    errors = model({"x": x}).numpy() - 3 * x
    assert history["val_loss"][0] > history["val_loss"][1] == pytest.approx((errors**2).mean())
    assert history["val_mae"][1] == pytest.approx(abs(errors).mean())
