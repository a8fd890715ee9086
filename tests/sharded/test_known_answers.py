"""The figures of TensorFlow's TPUEmbedding case and of NVIDIA's HugeCTR case, on every engine."""

import numpy as np
import pytest

from merlin.loader import ListColumn
from merlin.loader.sharded import SGD, Adagrad, Adam
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    USER,
    VIDEO,
    assert_close,
    one_feature,
    padded,
    tpu_features,
    train,
)

OPTIMIZERS = {"sgd": SGD(0.1), "adagrad": Adagrad(0.1), "adam": Adam(0.1, bias_correction=False)}
FORMS = {
    "lists": IDS,
    "dense": {name: padded(lists) for name, lists in IDS.items()},
    "columns": {
        name: ListColumn(np.concatenate(lists), np.cumsum([0, *map(len, lists)]))
        for name, lists in IDS.items()
    },
}


def assert_stepped(sharded, optimizer, name, table, first_rows):
    """The table and slots are those after one step with this gradient for its first rows."""
    gradient = np.zeros(table.shape)
    gradient[: len(first_rows)] = first_rows
    if optimizer == "sgd":
        slots, change = {}, gradient
    elif optimizer == "adagrad":
        slots = {"accumulators": 0.1 + gradient**2}
        change = gradient / np.sqrt(slots["accumulators"])
    else:
        slots = {"momenta": 0.1 * gradient, "velocities": 0.001 * gradient**2}
        change = slots["momenta"] / (np.sqrt(slots["velocities"]) + 1e-7)
    assert_close(sharded.weights(name), table - 0.1 * change)
    assert_close(sharded.slots(name), slots)


def test_tpu_activations_without_training(engine, shards, sharding):
    sharded = engine(tpu_features(sharding), None, shards)
    for inputs in FORMS.values():
        assert_close(sharded.lookup(inputs), ACTIVATIONS)
        assert_close(sharded.lookup(sharded.preprocess(inputs)), ACTIVATIONS)
    assert_close(sharded.weights("video"), VIDEO, 0)
    assert_close(sharded.weights("user"), USER, 0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_tpu_tables_and_slots_after_a_step(engine, shards, sharding, optimizer):
    for inputs in FORMS.values():
        sharded = engine(tpu_features(sharding), OPTIMIZERS[optimizer], shards)
        assert train(sharded, inputs) == pytest.approx(335)
        assert_stepped(sharded, optimizer, "video", VIDEO, [[8, 13, 18, 23], [12, 17, 22, 27]])
        assert_stepped(sharded, optimizer, "user", USER, [[2 / 3, 1]] * 3 + [[6, 7]])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_tpu_sequences_give_padding_no_gradient(engine, shards, sharding, optimizer):
    ids = FORMS["dense"]
    expected = {
        name: table[ids[name]] * (ids[name] >= 0)[..., None]
        for name, table in zip(IDS, (VIDEO, VIDEO, USER), strict=True)
    }
    for inputs in (IDS, ids):
        sharded = engine(tpu_features(sharding, (2, 2, 3)), OPTIMIZERS[optimizer], shards)
        routed = sharded.preprocess(inputs)
        assert_close(sharded.lookup(routed), expected)
        sharded.apply_gradients(routed, {name: np.ones_like(a) for name, a in expected.items()})
        assert_stepped(sharded, optimizer, "video", VIDEO, np.full((2, 4), 6))
        assert_stepped(sharded, optimizer, "user", USER, np.full((4, 2), 2))


def test_hugectr_slots_before_and_after_a_step(engine, shards, sharding):
    keys = np.array([padded([[0], [1], last], 2) for last in ([2, 6], [], [6], [2])])
    sharded = engine(one_feature(VIDEO + 1, sharding=sharding), Adam(0.1, 0.9, 0.99, 1e-3), shards)
    routed = sharded.preprocess({"ids": keys})
    last = [[34, 36, 38, 40], [0, 0, 0, 0], [25, 26, 27, 28], [9, 10, 11, 12]]
    assert_close(sharded.lookup(routed), {"ids": [[[1, 2, 3, 4], [5, 6, 7, 8], x] for x in last]})

    sharded.apply_gradients(routed, {"ids": np.ones((4, 3, 4), np.float32)})
    assert_close(sharded.lookup(routed)["ids"][0, :, 0], [0.90024936, 4.9002495, 33.800995], 1e-6)
