"""`ops.Preprocess` in loaders."""

import importlib
import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.arrays import to_numpy
from merlin.loader.ops import Cast, Categorify, Padding, Preprocess
from merlin.loader.sharded import SGD, ShardedEmbedding, recommend_max_ids
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    random_lists,
    tpu_features,
    with_ids,
)

LISTS = random_lists(np.random.default_rng(0), 23, 8)
SUMS = np.array([VIDEO[row].sum(axis=0) for row in LISTS])


@pytest.fixture
def dataset():
    times = [[2.0] * len(row) for row in LISTS]
    return Dataset(pa.table({"row": np.arange(23), "ids": LISTS, "time": times}), targets="row")


@pytest.fixture
def sharded():
    return ShardedEmbedding(one_feature(), SGD(lambda step: 0.1), 3)


@pytest.mark.parametrize("before", [[], [Padding(5)], [Padding(6, side="left", mask=True)]])
def test_each_batch_arrives_with_its_own_routes(dataset, sharded, before):
    loader = LoaderBase(dataset, 5, shuffle=True, transforms=[*before, Preprocess(sharded)])
    seen = []
    for features, rows in pickle.loads(pickle.dumps(loader)):
        assert_close(sharded.lookup(features["routed"])["ids"], SUMS[np.asarray(rows)])
        seen += np.asarray(rows).tolist()
    assert sorted(seen) == list(range(23))


def test_a_graph_reads_the_ids_and_weights_that_it_does_not_name(dataset, sharded):
    graph = ["row"] >> Preprocess(sharded, "weighted", weights={"ids": "time"})
    features, _ = LoaderBase(dataset, 5, transforms=graph).peek()
    assert not {"ids", "time"} & set(features)
    assert_close(sharded.lookup(features["weighted"])["ids"], 2 * SUMS[:5])


def test_the_rows_that_fill_a_last_batch_look_up_nothing():
    sharded = ShardedEmbedding(one_feature(VIDEO + 1), None, 2)
    dataset = Dataset(pa.table({"ids": [0, 1, 2]}))
    *_, (features, _) = LoaderBase(dataset, 2, pad_last=True, transforms=[Preprocess(sharded)])
    assert_close(sharded.lookup(features["routed"])["ids"], [VIDEO[2] + 1, np.zeros(4)])


def test_a_recommended_capacity_fits_the_whole_epoch(dataset, sharded):
    needed = recommend_max_ids(sharded, LoaderBase(dataset, 23), headroom=1)["table"]
    fits, tight = (
        ShardedEmbedding(one_feature(max_ids_per_partition=size), None, 3)
        for size in (needed, needed - 8)
    )
    features, _ = LoaderBase(dataset, 23, transforms=[Preprocess(fits)]).peek()
    assert_close(fits.lookup(features["routed"])["ids"], SUMS)
    with pytest.raises(ValueError, match="this batch needs"):
        LoaderBase(dataset, 23, transforms=[Preprocess(tight)]).peek()


@pytest.mark.parametrize(
    ("columns", "count", "message"),
    [
        ({"id": [1]}, 1, "'ids'"),
        ({"ids": [1.5]}, 1, "'ids' is float64"),
        ({"ids": [1], "routed": [1]}, 1, "already a column 'routed'"),
        ({"ids": [1]}, 2, "already has a result 'routed'"),
    ],
)
def test_mistakes_show_when_the_loader_is_built(sharded, columns, count, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        LoaderBase(Dataset(pa.table(columns)), 1, transforms=[Preprocess(sharded)] * count)


@pytest.mark.heavy
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
@pytest.mark.parametrize("before", [[], [Padding(5, mask=True)]])
@pytest.mark.parametrize("lists", ["flat", "columns"])
def test_framework_loaders_give_routes_and_features_that_agree(
    dataset, sharded, framework, before, lists
):
    pytest.importorskip(framework)
    loader_class = importlib.import_module(f"merlin.loader.{framework}").Loader
    loader = loader_class(dataset, 5, transforms=[*before, Preprocess(sharded)], lists=lists)
    for features, rows in loader:
        routed = features.pop("routed")
        for inputs in (features, routed):
            assert_close(sharded.lookup(inputs)["ids"], SUMS[to_numpy(rows)])


def test_the_whole_batch_is_refused_in_place_of_its_routed_ids(dataset):
    sharded = ShardedEmbedding(one_feature())
    routing = Preprocess(sharded, weights={"ids": "time"})
    batch, _ = LoaderBase(dataset, 5, transforms=[routing]).peek()
    for whole in (batch, {**batch, **batch.extras}):
        with pytest.raises(ValueError, match=r"inputs\['routed'\]"):
            sharded.lookup(whole)


def test_dropping_ids_takes_a_bool():
    with pytest.raises(ValueError, match="allow_id_dropping"):
        ShardedEmbedding(one_feature(), allow_id_dropping="false")


@pytest.mark.parametrize("kind", [int, str])
def test_raw_ids_are_routed_with_their_nulls_and_padding_and_resume_exactly(kind):
    raw = [kind(2**61 - 5**row) for row in range(8)]
    lists = [[raw[each] for each in row] + [None] for row in LISTS]
    dataset = Dataset(pa.table({"row": np.arange(23), "ids": lists}), targets="row")
    sharded = ShardedEmbedding(with_ids(raw[:7], initializer=VIDEO), None, 3)
    graph = [Padding(7, kind(), columns="ids"), Preprocess(sharded)]
    first, second = (LoaderBase(dataset, 5, shuffle=True, seed=1, transforms=graph) for _ in "12")
    batches = [next(first)]
    second.load_state_dict(first.state_dict())
    batches += pickle.loads(pickle.dumps(second))
    for features, rows in batches:
        assert_close(sharded.lookup(features["routed"])["ids"], SUMS[np.asarray(rows)])
    assert sorted(np.concatenate([np.asarray(rows) for _, rows in batches])) == list(range(23))


@pytest.mark.parametrize(
    ("ids", "before", "message"),
    [
        ([1, 2], [Categorify([2, 1], columns="ids")], "codes of Categorify"),
        (
            [1, 2],
            [Categorify([2, 1], columns="ids"), Cast("int32", columns="ids")],
            "codes of Categorify",
        ),
        (["1", "2"], [], "holds integers, but .*'table'.* holds strings"),
    ],
)
def test_a_table_with_ids_refuses_codes_and_other_kinds_of_id(ids, before, message):
    graph = [*before, Preprocess(ShardedEmbedding(with_ids(ids)))]
    with pytest.raises((TypeError, ValueError), match=message):
        LoaderBase(Dataset({"ids": [[1], [2, 1]]}), 1, transforms=graph)


def test_one_tower_is_routed_without_the_others_columns():
    sharded = ShardedEmbedding(tpu_features(), None, 2)
    routing = pickle.loads(pickle.dumps(Preprocess(sharded, features=["friends"])))
    batch, _ = LoaderBase({"friends": IDS["friends"]}, 4, transforms=[routing]).peek()
    assert_close(sharded.lookup(batch["routed"]), {"friends": ACTIVATIONS["friends"]})
