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
states = []
save = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: states.append(loader.state_dict())
)
model.fit(loader, epochs=2, verbose=0, callbacks=[save])
results = {"epoch": loader.epoch, "rows": loader.stats()["rows"], "wide": []}
results["steps"] = [state["stages"][0][2] for state in states[:5]]
model.compile("sgd", "mse", steps_per_execution=2)
results["predicted"] = model.predict(loader, verbose=0).tolist()
for name in ("id", "label"):
    rows = {"id": [7, 7, 7], "label": [1, 1, 1]} | {name: [7, 7, 2**32 + 5]}
    model = Identity()  # Keras cannot use one again that failed within a call.
    model.compile("sgd", "mse")
    try:
        model.evaluate(Loader(Dataset(rows, targets="label"), 1), verbose=0)
    except OverflowError as error:
        results["wide"].append(str(error))
print(json.dumps(results))
