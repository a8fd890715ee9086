"""What each kind of input looks up, on every engine."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from merlin.loader import Batch, ListColumn, ScalarColumn
from merlin.loader.sharded import SGD, ShardedEmbedding
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    padded,
    random_lists,
    tpu_features,
)

POWERS = 2.0 ** np.arange(8)[:, None]  # A sum of these rows spells out its ids.


def spelled(engine, inputs, length=None, weights=None, **options):
    sharded = engine(one_feature(POWERS, length, **options), None, 3)
    inputs = inputs if isinstance(inputs, dict | Batch) else {"ids": inputs}
    return sharded.lookup(sharded.preprocess(inputs, weights))["ids"][..., 0].tolist()


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_weighted_bags_match_a_dense_product(engine, combiner, sharding):
    rng = np.random.default_rng(1)
    table, lists = rng.standard_normal((11, 5)), random_lists(rng, 13, 11)
    weights = [rng.uniform(0.5, 2, len(row)).tolist() for row in lists]
    shares = np.zeros((13, 11))
    for share, row, weight in zip(shares, lists, weights, strict=True):
        divisor = {"sum": 1, "mean": sum(weight), "sqrtn": np.linalg.norm(weight)}[combiner]
        np.add.at(share, row, np.divide(weight, divisor))

    sharded = engine(one_feature(table, combiner=combiner, sharding=sharding), SGD(1.0), 4)
    routed = sharded.preprocess({"ids": lists}, {"ids": weights})
    assert_close(sharded.lookup(routed)["ids"], shares @ table)
    gradient = rng.standard_normal((13, 5)).astype(np.float32)
    sharded.apply_gradients(routed, {"ids": gradient})
    assert_close(sharded.weights("table"), table - shares.T @ gradient)


@pytest.mark.parametrize(
    "inputs",
    [
        [[0, None, 2], None, [1]],
        np.array([[0, -1, 2], [-1, -1, -1], [-1, -1, 1]], np.int8),
        np.asfortranarray([[0, 2], [-1, -1], [1, -1]]),
        ListColumn(np.array([0, 2, 1], np.uint64), [0, 2, 2, 3]),
        ListColumn([0, 99, 2, 1], [0, 3, 3, 4], [True, False, True, True]),
        ScalarColumn([[0, 2], [5, 5], [1, -1]], [True, False, True]),
        {"ids__values": np.array([0, 2, 1]), "ids__offsets": np.array([0, 2, 2, 3]), "other": 1},
        {
            "ids": np.array([[0, 2], [0, 0], [1, 0]]),
            "ids__mask": np.array([[1, 1], [0, 0], [1, 0]]) > 0,
        },
        {"ids": [[0, 2], [7], [1]], "__mask__": np.array([True, False, True])},
        Batch({"ids": [[0, 2], [], [1]], "text": ["a", "b", "c"]}),
    ],
)
def test_absent_ids_are_not_counted(engine, inputs):
    assert spelled(engine, inputs, combiner="mean") == [2.5, 0, 2]


@pytest.mark.parametrize(
    ("inputs", "length", "expected"),
    [
        (np.array([3, -1, 3]), None, [8, 0, 8]),
        (np.array([3, 1]), 2, [[8, 0], [2, 0]]),
        ([[0, 1, 2], [], [3]], 2, [[1, 2], [0, 0], [8, 0]]),
        (np.array([[-1, 1], [2, 3]]), 3, [[0, 2, 0], [4, 8, 0]]),
        ([[[0, 1], [2]], [[], [3]]], None, [[3, 4], [0, 8]]),
        ([[[0, 1], [2], [4]], [], [[3]]], 2, [[3, 4], [0, 0], [8, 0]]),
        (ListColumn([[0, 1], [2, -1], [3, 3]], [0, 2, 3]), 2, [[3, 4], [16, 0]]),
        (np.arange(8).reshape(1, 2, 2, 2), None, [[[3, 12], [48, 192]]]),
        (np.arange(4).reshape(1, 1, 2, 2), 2, [[[3, 12], [0, 0]]]),
        ([[], []], None, [0, 0]),
        ([None, [[0], [1]]], None, [[0, 0], [1, 2]]),
        (np.zeros((2, 0), int), 2, [[0, 0], [0, 0]]),
    ],
)
def test_the_last_axis_is_pooled_and_a_sequence_is_kept(engine, inputs, length, expected):
    assert spelled(engine, inputs, length) == expected


def test_an_empty_batch_changes_nothing(engine):
    sharded = engine(one_feature(), SGD(), 2)
    routed = sharded.preprocess({"ids": np.zeros((0, 3, 2), int)})
    activations = sharded.lookup(routed)
    assert activations["ids"].shape == (0, 3, 4)
    sharded.apply_gradients(routed, activations)
    assert_close(sharded.weights("table"), VIDEO, 0)


def test_a_zero_divisor_gives_zeros(engine):
    weights = {"ids": [[1.0, -1.0], [3.0]]}
    assert spelled(engine, [[0, 1], [2]], weights=weights, combiner="mean") == [0, 4]


def test_a_null_weight_is_zero(engine):
    weights = {"ids": [[None, 2.0], [3.0]]}
    assert spelled(engine, [[0, 1], [2]], weights=weights, combiner="mean") == [2, 4]


def test_weights_may_be_named_and_anything_under_padding(engine):
    inputs = {"ids": padded([[0, 1], [2]]), "time": np.array([[2, 3], [5, np.nan]])}
    assert spelled(engine, inputs, weights={"ids": "time"}) == [8, 20]


def test_threads_route_at_once_and_results_can_be_pickled():
    sharded = ShardedEmbedding(tpu_features(), None, 3)
    with ThreadPoolExecutor(4) as pool:
        for routed in pool.map(sharded.preprocess, [IDS] * 12):
            assert_close(sharded.lookup(pickle.loads(pickle.dumps(routed))), ACTIVATIONS)
