"""Runs under `MirroredStrategy` on two logical CPUs, and prints what the replicas saw."""

import json
import sys

import tensorflow as tf

from merlin.loader import Dataset
from merlin.loader.tensorflow import Loader
from tests.loaders.keras_models import Recorder

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
data = Dataset(sys.argv[1], targets="label")
dense = Dataset(sys.argv[1], columns=["id", "label"], targets="label")
results = {"rows": [], "device": Loader(data, 4, device="CPU:1").peek()[1].device}

for step in strategy.experimental_distribute_dataset(Loader(data, 4).to_tf_dataset()):
    replicas = [features for features, _ in strategy.experimental_local_results(step)]
    results.setdefault("first_sizes", [len(features["id"]) for features in replicas])
    for features in replicas:
        rows = features["id"].numpy().tolist()
        results["rows"] += zip(rows, features["history"].to_list(), strict=True)


def fit(source):
    with strategy.scope():
        model = Recorder()
    model.fit(source, epochs=2, shuffle=False)
    return model


results["fit_data_set"] = fit(Loader(dense, 4, shuffle=True).to_tf_dataset()).log.rows["train"]
loader = Loader(dense, 4, shuffle=True, drop_last=True)
model = fit(loader)
results["fit_loader"] = [sorted(rows) for rows in model.log.rows["train"]]
results["epoch"] = loader.epoch
results["predicted"] = model.predict(Loader(dense, 4), verbose=0).ravel().tolist()
results["real_rows"] = sum(map(bool, fit(Loader(dense, 10, pad_last=True)).log.weights["train"][0]))
try:
    model.fit(Loader(data, 4))
except ValueError as error:
    results["flat"] = str(error)
print(json.dumps(results))
