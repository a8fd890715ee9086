"""The JAX and Keras engines behind the NumPy engine's interface."""

import numpy as np
import pytest


def cpu_mesh(devices):
    jax = pytest.importorskip("jax")
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:devices]), ("shards",))


def to_numpy(arrays):
    return {name: np.asarray(array) for name, array in arrays.items()}


class JaxEngine:
    def __init__(self, features, optimizer, shards, **options):
        mesh = cpu_mesh(shards) if isinstance(shards, int) else shards
        from merlin.loader.sharded.jax import ShardedEmbedding

        self.sharded = ShardedEmbedding(features, optimizer, mesh, **options)
        self.state, self.preprocess = self.sharded.init(), self.sharded.preprocess

    @property
    def step(self):
        return int(self.state.step)

    def lookup(self, inputs):
        return to_numpy(self.sharded.lookup(self.state, inputs))

    def apply_gradients(self, inputs, gradients):
        self.state = self.sharded.apply_gradients(self.state, inputs, gradients)

    def weights(self, name):
        return self.sharded.weights(name, self.state)

    def slots(self, name):
        return self.sharded.slots(name, self.state)

    def save(self, folder):
        self.sharded.save(folder, self.state)

    def load(self, folder, **options):
        self.state = self.sharded.load(folder, **options)


class KerasEngine:
    def __init__(self, features, optimizer, shards, **options):
        self.tf = pytest.importorskip("tensorflow")
        from merlin.loader.sharded.keras import DistributedEmbedding

        self.layer = layer = DistributedEmbedding(features, optimizer, shards, **options)
        self.preprocess, self.save, self.load = (
            layer.preprocess,
            layer.save_tables,
            layer.load_tables,
        )
        self.weights, self.slots = layer.table_weights, layer.table_slots

    @property
    def step(self):
        return self.layer.step

    def lookup(self, inputs):
        return to_numpy(self.layer(self._routed(inputs)))

    def apply_gradients(self, inputs, gradients):
        with self.tf.GradientTape() as tape:
            activations = self.layer(self._routed(inputs), training=True)
        given = {
            name: self.tf.constant(gradients[name], a.dtype) for name, a in activations.items()
        }
        tape.gradient(activations, self.layer.trainable_weights, given)

    def _routed(self, inputs):
        """Keras would make a tensor of each number in nested lists."""
        return inputs if "bags" in inputs else self.preprocess(inputs)
