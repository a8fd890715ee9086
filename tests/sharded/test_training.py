"""Which tables and steps an update leaves out, and the options that all optimizers share."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

from merlin.loader.errors import SkippedStepWarning
from merlin.loader.sharded import FTRL, SGD, Adagrad, Adam, ShardedEmbedding
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    USER,
    VIDEO,
    assert_close,
    one_feature,
    state,
    tpu_features,
    train,
)

GRADIENTS = {name: np.float32(values) for name, values in ACTIVATIONS.items()}


@pytest.mark.parametrize(
    "plain", [SGD(0.1), Adagrad(0.1), Adagrad(0.1, rowwise=True), Adam(0.1), FTRL(0.1)], ids=repr
)
def test_the_summed_gradient_is_clipped_and_touched_rows_decay(engine, plain):
    sharded = engine(one_feature(), replace(plain, clipvalue=3, weight_decay=0.5), 3)
    reference = ShardedEmbedding(one_feature(), plain)
    gradient = np.float32([[2, -2, 1, 1e-3]] * 3)
    for _ in range(2):
        before = reference.weights("table")[[1, 6]]
        sharded.apply_gradients(sharded.preprocess({"ids": [1, 6, 1]}), {"ids": gradient})
        reference.apply_gradients({"ids": [1, 6]}, {"ids": [[3, -3, 2, 2e-3], gradient[0]]})
        reference.set_weights("table", reference.weights("table")[[1, 6]] - 0.05 * before, [1, 6])
    assert_close(state(sharded, ["table"]), state(reference, ["table"]))


def test_weight_decay_follows_a_scheduled_rate(engine):
    sharded = engine(one_feature(), SGD(lambda step: 0.5 / (step + 1), weight_decay=1), 2)
    for _ in range(2):
        sharded.apply_gradients(sharded.preprocess({"ids": [2]}), {"ids": np.zeros((1, 4))})
    assert_close(sharded.weights("table")[1:3], [VIDEO[1], VIDEO[2] * 0.5 * 0.75])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clipvalue": 0}, "clipvalue"),
        ({"weight_decay": -1}, "decay"),
        ({"rowwise": "no"}, "rowwise"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Adagrad(0.1, **options)


def test_rowwise_accumulators_take_one_number_a_row_and_do_not_load_as_full_ones(tmp_path):
    sharded = ShardedEmbedding(one_feature(), Adagrad(rowwise=True), directory=tmp_path)
    assert sharded.slots("table")["accumulators"].shape == (8, 1)
    assert "160 B" in repr(sharded)
    sharded.save(tmp_path)
    with pytest.raises(ValueError, match="another optimizer"):
        ShardedEmbedding(one_feature(), Adagrad()).load(tmp_path)


def test_a_table_that_is_not_trainable_has_no_slots_and_keeps_its_weights(engine):
    *videos, friends = tpu_features()
    frozen = replace(friends.table, trainable=False, optimizer=SGD(1))
    sharded = engine([*videos, replace(friends, table=frozen)], Adam(0.1), 2)
    train(sharded, IDS)
    assert_close(state(sharded, ["user"]), {"step": 1, "user": {"weights": USER}}, 0)
    assert (sharded.weights("video")[1] < VIDEO[1]).all()


@pytest.mark.parametrize("capacity", [None, 16])
def test_a_step_with_a_gradient_that_is_not_finite_changes_nothing(engine, capacity):
    sharded = engine(tpu_features(max_ids_per_partition=capacity), Adam(0.1), 3)
    reference, routed = ShardedEmbedding(tpu_features(), Adam(0.1)), sharded.preprocess(IDS)
    before = state(sharded)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = []
        for bad in (np.inf, np.nan, -np.inf):
            friends = GRADIENTS["friends"].copy()
            friends[3, 1] = bad
            sharded.apply_gradients(routed, GRADIENTS | {"friends": friends})
            assert sharded.skipped_steps == len(counts) + 1
            counts.append(sum(each.category is SkippedStepWarning for each in caught))
    assert counts[0]
    assert len(set(counts)) == 1  # Each rank warns, but only the first time.
    assert_close(state(sharded), before, 0)
    for each in (sharded, reference):
        train(each, IDS)
    assert_close(state(sharded), state(reference))


@pytest.mark.filterwarnings("ignore::merlin.loader.errors.SkippedStepWarning")
def test_a_long_unbroken_run_of_skipped_steps_is_an_error(engine, monkeypatch):
    monkeypatch.setattr("merlin.loader.sharded.engine._LONG_RUN", 3)
    sharded = engine(one_feature(), SGD(1), 2)
    routed = sharded.preprocess({"ids": [1]})
    for value in [np.nan, np.inf, 1, np.nan, np.nan]:
        sharded.apply_gradients(routed, {"ids": np.full((1, 4), value, np.float32)})
    with pytest.raises(Exception, match="learned nothing since step 1"):  # Frameworks wrap it.
        sharded.apply_gradients(routed, {"ids": np.full((1, 4), np.nan, np.float32)})


def test_a_nan_that_reaches_no_row_skips_nothing(engine):
    """Normalising the zeros of an empty bag gives one."""
    sharded = engine(one_feature(), SGD(1), 2)
    gradient = np.float32([[np.nan] * 4, [1] * 4, [np.inf] * 4])
    sharded.apply_gradients(sharded.preprocess({"ids": [[], [2], [-1]]}), {"ids": gradient})
    assert_close(sharded.weights("table"), VIDEO - (np.arange(8) == 2)[:, None])
    assert (sharded.step, sharded.skipped_steps) == (1, 0)


@pytest.mark.parametrize("names", [["friends"], ["favorited"], ["friends", "watched"]])
@pytest.mark.parametrize("routed_alone", [True, False])
@pytest.mark.parametrize("capacity", [None, 16])
def test_some_features_are_looked_up_and_trained_alone(engine, names, routed_alone, capacity):
    ids = IDS | {"watched": [[7], [0, 5], [], [2]]}
    features = tpu_features(lengths=(2, None, None), max_ids_per_partition=capacity)
    optimizer = Adam(0.1, weight_decay=1)  # Even a gradient of zero would move a row.
    sharded = engine(features, optimizer, 3)
    reference = ShardedEmbedding([each for each in features if each.name in names], optimizer)
    if routed_alone:
        routed, chosen = sharded.preprocess({n: ids[n] for n in names}, features=names), {}
    else:
        routed, chosen = sharded.preprocess(ids), {"features": names}
    expected, untouched = reference.lookup(ids), state(sharded)
    assert_close(sharded.lookup(routed, **chosen), expected)
    sharded.apply_gradients(routed, expected, **chosen)
    reference.apply_gradients(ids, expected)
    tables = {each.table.name for each in features if each.name in names}
    assert_close(state(sharded), untouched | state(reference, tables))


@pytest.mark.parametrize(
    ("routed", "asked", "message"),
    [
        (None, ["fiends"], "must name one or more of"),
        (None, [], "must name one or more of"),
        (["watched"], ["friends"], r"without \['friends'\]"),
    ],
)
def test_features_that_are_unknown_or_not_routed_are_refused(engine, routed, asked, message):
    sharded = engine(tpu_features(), None, 2)
    with pytest.raises(ValueError, match=message):
        sharded.lookup(sharded.preprocess(IDS, features=routed), features=asked)
