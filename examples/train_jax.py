"""Trains a click model in JAX, with each batch split over this machine's devices.

`Padding` and `pad_last` give every batch the same shapes, so the step compiles once.
Run it with `python examples/train_jax.py`.
"""

import tempfile

import jax
import jax.numpy as jnp
from clicks import ITEMS, write_clicks
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from merlin.loader import Dataset
from merlin.loader.jax import Loader
from merlin.loader.ops import Padding

LEARNING_RATE = 20.0


def predict(weights, features):
    history = weights["history"][features["history"]].sum(axis=1, where=features["history__mask"])
    price = weights["price"] * features["price"] / 10  # In every row, so it needs smaller steps.
    return weights["item"][features["item"]] + history + price


def loss(weights, features, click):
    logits = predict(weights, features)
    return jnp.mean(jax.nn.softplus(logits) - click * logits, where=features["__mask__"])


@jax.jit
def train_step(weights, features, click):
    value, gradients = jax.value_and_grad(loss)(weights, features, click)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), value


@jax.jit
def count_right(weights, features, click):
    return jnp.sum((predict(weights, features) > 0) == click, where=features["__mask__"])


def main(folder):
    mesh = Mesh(jax.local_devices(), ("data",))
    options = {
        "batch_size": 512 // mesh.size * mesh.size,
        "transforms": [Padding(5, mask=True)],
        "pad_last": True,
        "device": NamedSharding(mesh, PartitionSpec("data")),
    }
    train, test = Dataset(folder, targets="click").split([0.9, 0.1])
    loader = Loader(train, shuffle=True, **options)
    weights = {"item": jnp.zeros(ITEMS), "history": jnp.zeros(ITEMS), "price": jnp.zeros(())}
    weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))

    for epoch in range(3):
        for features, click in loader:
            # Many steps queued at once can deadlock the collectives of JAX's CPU backend.
            weights, value = jax.block_until_ready(train_step(weights, features, click))
        print(f"epoch {epoch}: loss {value:.3f}")

    right = sum(int(count_right(weights, *step)) for step in Loader(test, **options))
    print(f"accuracy {right / test.num_rows:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(folder)
        main(folder)
