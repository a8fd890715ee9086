"""Inputs that several test files share, and lookups worked out the slow way."""

from functools import partial

import numpy as np

from merlin.loader.sharded import FeatureConfig, TableConfig

VIDEO = np.arange(32, dtype=np.float32).reshape(8, 4)
USER = np.arange(32, dtype=np.float32).reshape(16, 2)
IDS = {
    "watched": [[0], [0, 1], [0, 1], [1]],
    "favorited": [[0, 1], [1], [0], [0, 1]],
    "friends": [[3], [0, 1, 2], [3], [0, 1, 2]],
}
ACTIVATIONS = {
    "watched": [[0, 1, 2, 3], [4, 6, 8, 10], [4, 6, 8, 10], [4, 5, 6, 7]],
    "favorited": [[4, 6, 8, 10], [4, 5, 6, 7], [0, 1, 2, 3], [4, 6, 8, 10]],
    "friends": [[6, 7], [2, 3], [6, 7], [2, 3]],
}


def tpu_features(sharding="mod", lengths=(None, None, None), **options):
    """The tables and features with which TensorFlow checks its TPUEmbedding."""
    video = TableConfig(
        "video", 8, 4, combiner="sum", initializer=VIDEO, sharding=sharding, **options
    )
    user = TableConfig(
        "user", 16, 2, combiner="mean", initializer=USER, sharding=sharding, **options
    )
    return list(map(partial(FeatureConfig, keep="first"), IDS, (video, video, user), lengths))


def one_feature(table=VIDEO, length=None, **options):
    """The feature "ids", on a table named "table"."""
    options = {"combiner": "sum", "sharding": "mod"} | options
    return [
        FeatureConfig(
            "ids",
            TableConfig("table", *table.shape, initializer=table, **options),
            length,
            keep="first",
        )
    ]


def with_ids(ids, length=None, **options):
    """As `one_feature`, on a table of 4 columns that has these ids."""
    options = {"combiner": "sum", "sharding": "mod"} | options
    return [
        FeatureConfig("ids", TableConfig("table", dim=4, ids=ids, **options), length, keep="first")
    ]


def padded(lists, width=None, fill=-1):
    width = width or max(map(len, lists))
    return np.array([row + [fill] * (width - len(row)) for row in lists])


def random_lists(rng, rows, size, longest=5):
    return [rng.integers(0, size, count).tolist() for count in rng.integers(0, longest + 1, rows)]


def train(sharded, inputs, weights=None):
    """One step on the sum over features of the batch's mean squared norm. Returns that loss."""
    routed = sharded.preprocess(inputs, weights)
    activations = sharded.lookup(routed)
    sharded.apply_gradients(routed, {name: 2 * a / len(a) for name, a in activations.items()})
    return sum((a**2).sum() / len(a) for a in activations.values())


def state(sharded, tables=("video", "user")):
    arrays = {name: {"weights": sharded.weights(name), **sharded.slots(name)} for name in tables}
    return {"step": sharded.step, **arrays}


def assert_close(actual, expected, tolerance=1e-5):
    """Compare arrays, or mappings of them, shapes included."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            assert_close(actual[name], expected[name], tolerance)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(
            actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False
        )
