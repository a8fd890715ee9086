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

    @property
    def last_load(self):
        return self.sharded.last_load

    @property
    def skipped_steps(self):
        return self.sharded.skipped_steps

    def lookup(self, inputs, **options):
        return to_numpy(self.sharded.lookup(self.state, inputs, **options))

    def apply_gradients(self, inputs, gradients, **options):
        state = self.sharded.apply_gradients(self.state, inputs, gradients, **options)
        self.state = pytest.importorskip("jax").block_until_ready(state)

    def table(self, name):
        return self.sharded.table(name, lambda: self.state)

    def set_weights(self, name, values, ids=None):
        self.state = self.sharded.set_weights(name, values, self.state, ids)

    def export(self, name, path):
        self.sharded.export(name, path, self.state)

    def weights(self, name):
        return self.sharded.weights(name, self.state)

    def slots(self, name):
        return self.sharded.slots(name, self.state)

    def save(self, folder, **options):
        self.sharded.save(folder, self.state, **options)

    def load(self, folder, **options):
        self.state = self.sharded.load(folder, **options)


class KerasEngine:
    def __init__(self, features, optimizer, shards, **options):
        self.tf = pytest.importorskip("tensorflow")
        from merlin.loader.sharded.keras import DistributedEmbedding

        self.layer = layer = DistributedEmbedding(features, optimizer, shards, **options)
        self.save, self.load, self.export = layer.save_tables, layer.load_tables, layer.export_table
        self.weights, self.slots = layer.table_weights, layer.table_slots
        self.set_weights = layer.set_table_weights

    def __getattr__(self, name):
        return getattr(self.layer, name)

    def lookup(self, inputs, **options):
        return to_numpy(self.layer(self._routed(inputs, options), **options))

    def apply_gradients(self, inputs, gradients, **options):
        with self.tf.GradientTape() as tape:
            activations = self.layer(self._routed(inputs, options), training=True, **options)
        used = {name: each for name, each in activations.items() if name in gradients}
        given = {name: self.tf.constant(gradients[name], a.dtype) for name, a in used.items()}
        tape.gradient(used, self.layer.trainable_weights, given)

    def _routed(self, inputs, options):
        """Keras would make a tensor of each number in nested lists."""
        return inputs if "bags" in inputs else self.preprocess(inputs, **options)
