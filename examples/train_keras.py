"""Trains a click model in Keras, which takes the loaders as they are.

Run it with `python examples/train_keras.py`.
"""

import tempfile

import keras
from clicks import ITEMS, write_clicks
from keras import layers, ops

from merlin.loader import Dataset
from merlin.loader.ops import Padding
from merlin.loader.tensorflow import Loader

HISTORY = 5


def click_model():
    inputs = {
        "item": keras.Input((), dtype="int32", name="item"),
        "price": keras.Input((), name="price"),
        "history": keras.Input((HISTORY,), dtype="int32", name="history"),
    }
    item = layers.Embedding(ITEMS, 8)(inputs["item"])
    history = ops.sum(layers.Embedding(ITEMS, 8)(inputs["history"]), axis=1)
    joined = layers.Concatenate()([item, history, ops.expand_dims(inputs["price"], 1)])
    return keras.Model(inputs, layers.Dense(1, activation="sigmoid")(joined))


def main(folder):
    train, test = Dataset(folder, targets="click").split([0.9, 0.1])
    train_loader = Loader(train, batch_size=512, shuffle=True, transforms=[Padding(HISTORY)])
    test_loader = Loader(test, batch_size=512, transforms=[Padding(HISTORY)])
    keras.utils.set_random_seed(0)
    model = click_model()
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])

    model.fit(train_loader, epochs=3, validation_data=test_loader, verbose=2)

    _, accuracy = model.evaluate(test_loader, verbose=0)
    print(f"accuracy {accuracy:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(folder)
        main(folder)
