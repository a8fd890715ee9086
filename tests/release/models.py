"""The models with sharded tables that are pinned, and a training step for each."""

import numpy as np

from merlin.loader import sharded
from tests.release.graphs import ROWS, VECTORS, halved, rounded

INPUTS = {name: ROWS[name] for name in ("seen", "item", "age", "code")}
OPTIMIZER = sharded.Adagrad(0.5)


def features(rate=halved):
    """Every optimizer, layout and combiner."""
    table = sharded.TableConfig
    video = table("video", 6, 2, initializer=VECTORS, sharding="mod", max_ids_per_partition=16)
    people = table("people", 68, 1, combiner="sum", sharding="div", optimizer=sharded.Adam(0.1))
    codes = table("codes", 100, 1, combiner="sqrtn", optimizer=sharded.FTRL(0.5, l1=0.01))
    items = table("items", 6, 1, initializer=1, sharding="table", optimizer=sharded.SGD(rate))
    return [
        sharded.FeatureConfig("seen", video),
        sharded.FeatureConfig("item", items, max_sequence_length=2),
        sharded.FeatureConfig("age", people),
        sharded.FeatureConfig("code", codes),
    ]


def numpy_step(tables):
    activations = tables.lookup(INPUTS)
    tables.apply_gradients(INPUTS, activations)
    return rounded(activations)


def torch_model():
    import torch

    from merlin.loader.sharded.torch import ShardedEmbedding

    tables = ShardedEmbedding(features(), OPTIMIZER)
    return torch.nn.ModuleDict({"tables": tables, "head": torch.nn.Linear(2, 1)})


def torch_backward(model):
    activations = model["tables"](INPUTS)
    activations["score"] = model["head"](activations["seen"])
    sum(each.square().sum() for each in activations.values()).backward()
    return rounded({name: each.detach() for name, each in activations.items()})


def torch_step(model):
    activations = torch_backward(model)
    model["tables"].step()
    return activations


def keras_model():
    import keras

    from merlin.loader.sharded.keras import DistributedEmbedding

    rate = keras.optimizers.schedules.InverseTimeDecay(0.5, 1, 1)
    inputs = {
        name: keras.Input(ids.shape[1:], dtype="int64", name=name)
        for name, ids in _dense_inputs().items()
    }
    outputs = DistributedEmbedding(features(rate), OPTIMIZER, 3, name="tables")(inputs)
    return keras.Model(inputs, outputs | {"score": keras.layers.Dense(1)(outputs["seen"])})


def keras_step(model):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        activations = model(_dense_inputs(), training=True)
        loss = sum(tf.reduce_sum(each**2) for each in activations.values())
    tape.gradient(loss, model.trainable_weights)
    return rounded(dict(activations))


def _dense_inputs():
    seen = [ids + [-1] * (3 - len(ids)) for ids in INPUTS["seen"]]
    return {name: np.array(ids) for name, ids in (INPUTS | {"seen": seen}).items()}


def two_steps(step, model):
    """The first shows the weights. The second shows the slots, the step and the optimizers."""
    return [step(model), step(model)]
