"""The TensorFlow loader on Keras' JAX backend. `sharded/test_keras_on_jax.py` runs these."""

import keras
import pytest

from merlin.loader import Dataset
from merlin.loader.tensorflow import Loader
from tests.loaders.data import ROWS


class Identity(keras.Model):
    def build(self, shapes):
        self.bias = self.add_weight(shape=(), initializer="zeros")

    def call(self, features):
        return features["id"] + 0 * self.bias


def test_keras_on_another_backend(path):
    assert keras.backend.backend() == "jax"
    loader = Loader(Dataset(path, columns=["id", "label"], targets="label"), 4, shuffle=True)
    model, states = Identity(), []
    model.compile("sgd", "mse")
    save = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(loader.state_dict())
    )
    model.fit(loader, epochs=2, verbose=0, callbacks=[save])
    assert (loader.epoch, loader.stats()["rows"]) == (2, 2 * ROWS)
    assert [state["stages"][0][2] for state in states[:5]] == [1, 2, 3, 4, 5]
    model.compile("sgd", "mse", steps_per_execution=2)
    assert model.predict(loader, verbose=0).tolist() == list(range(ROWS))


@pytest.mark.parametrize("name", ["id", "label"])
def test_a_wide_integer_is_refused(name):
    rows, model = {"id": [7, 7, 7], "label": [1, 1, 1]} | {name: [7, 7, 2**32 + 5]}, Identity()
    model.compile("sgd", "mse")
    with pytest.raises(OverflowError, match=f"^Column '{name}' holds 4294967301"):
        model.evaluate(Loader(Dataset(rows, targets="label"), 1), verbose=0)
