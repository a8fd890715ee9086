"""Trains with whichever backend Keras has, and prints how far the loader went."""

import json
import sys

import keras

from merlin.loader import Dataset
from merlin.loader.tensorflow import Loader


class Identity(keras.Model):
    def build(self, shapes):
        self.bias = self.add_weight(shape=(), initializer="zeros")

    def call(self, features):
        return features["id"] + 0 * self.bias


loader = Loader(Dataset(sys.argv[1], columns=["id", "label"], targets="label"), 4, shuffle=True)
model = Identity()
model.compile("sgd", "mse")
model.fit(loader, epochs=2, verbose=0)
predicted = model.predict(loader, verbose=0).tolist()
print(json.dumps({"epoch": loader.epoch, "rows": loader.stats()["rows"], "predicted": predicted}))
