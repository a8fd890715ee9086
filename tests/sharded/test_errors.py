import numpy as np
import pytest

from merlin.loader.sharded import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    FeatureConfig,
    ShardedEmbedding,
    TableConfig,
)
from tests.sharded.cases import ACTIVATIONS, IDS, assert_close, one_feature, state, tpu_features

TABLE = TableConfig("t", 3, 2)


@pytest.mark.parametrize(
    ("friends", "weights", "message"),
    [
        ([[16], [], [], []], None, r"\[16\] are out of range"),
        (np.array([0, 0, 0, 2**32 + 1]), None, "out of range"),
        (np.array([0, 0, 0, 2**64 - 1], np.uint64), None, "out of range"),
        ([0.5, 1, 2, 3], None, "must be integers"),
        (["a", "b", "c", "d"], None, "must be integers"),
        ([[1], [2]], None, "has 2"),
        ([[[1]], [[1], [2]], [], []], None, "same number of slots"),
        (IDS["friends"], [[1, 1, 1], [1], [1], [1, 1, 1]], "list lengths"),
        (IDS["friends"], np.ones(4), "list lengths"),
        ([1, 2, 3, 4], np.ones(3), "list lengths"),
        ([1, 2, 3, 4], [1, np.nan, 1, 1], "NaN or infinite"),
        ([1, 2, 3, 4], "time", "no 'time'"),
    ],
)
def test_bad_inputs_name_the_feature(engine, friends, weights, message):
    sharded = engine(tpu_features(), None, 2)
    with pytest.raises((TypeError, ValueError), match=f"'friends'.*{message}"):
        sharded.preprocess(IDS | {"friends": friends}, {"friends": weights})


@pytest.mark.parametrize(
    "change",
    [
        {"friends": np.ones((4, 3))},
        {"friends": np.ones((1, 2))},
        {"friends": None},
        {"fiends": np.ones((4, 2))},
    ],
)
def test_bad_gradients_are_refused_before_any_change(change):
    sharded = ShardedEmbedding(tpu_features(), Adagrad(), 2)
    before = state(sharded)
    with pytest.raises(ValueError, match=repr(*change)):
        sharded.apply_gradients(IDS, ACTIVATIONS | change)
    assert_close(state(sharded), before, 0)


def test_ids_routed_for_another_layout_are_refused(engine):
    routed = engine(tpu_features("div"), None, 2).preprocess(IDS)
    with pytest.raises(ValueError, match="routed for other"):
        engine(tpu_features("mod"), None, 2).lookup(routed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sharded: sharded.lookup({}), "no 'ids'"),
        (lambda sharded: sharded.lookup([[1]]), "must map feature names"),
        (lambda sharded: sharded.lookup({"ids": [1]}, {"id": [1]}), r"weights for \['id'\]"),
        (lambda sharded: sharded.lookup({"ids": [[1]]}, {"ids": [[1]]}), "takes no weights"),
        (lambda sharded: sharded.lookup(sharded.preprocess({"ids": [1]}), {}), "already hold"),
        (lambda sharded: sharded.apply_gradients({"ids": [1]}, {}), "No table has an optimizer"),
        (lambda sharded: sharded.weights("ids"), r"only \['table'\]"),
    ],
)
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        call(ShardedEmbedding(one_feature(length=2)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TableConfig("t", 0, 2), "vocabulary_size"),
        (lambda: TableConfig("t", 3, 2.5), "dim"),
        (lambda: TableConfig("t", 3, 2, combiner="max"), "combiner.*sqrtn"),
        (lambda: TableConfig("t", 3, 2, sharding="rows"), "sharding.*mod"),
        (lambda: TableConfig("t", 3, 2, initializer=np.ones((2, 3))), r"got shape \(2, 3\)"),
        (lambda: TableConfig("t", 3, 2, optimizer="adam"), "optimizer"),
        (lambda: FeatureConfig("f", "t"), "TableConfig"),
        (lambda: FeatureConfig("f", TABLE, -1), "max_sequence_length"),
        (lambda: ShardedEmbedding([]), "one or more"),
        (lambda: ShardedEmbedding([FeatureConfig("f", TABLE)], shards=0), "shards"),
        (lambda: ShardedEmbedding([FeatureConfig("f", TABLE)] * 2), "Two features"),
        (
            lambda: ShardedEmbedding(FeatureConfig(f, TableConfig("t", 1, 1)) for f in "ab"),
            "Two tables",
        ),
        (
            lambda: ShardedEmbedding([FeatureConfig("f", TableConfig("t", 3, 2, initializer=abs))]),
            "'t'",
        ),
        (lambda: SGD(float("nan")), "learning_rate"),
        (lambda: Adagrad(0.1, 0), "initial_accumulator_value"),
        (lambda: Adam(beta_2=1), "beta_2"),
        (lambda: FTRL(0), "above 0"),
    ],
)
def test_bad_configurations_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
