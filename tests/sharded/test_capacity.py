import numpy as np
import pytest

from merlin.loader.sharded import SGD, ShardedEmbedding, recommend_max_ids
from merlin.loader.sharded.placement import Placement
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    random_lists,
    tpu_features,
    train,
)

CROWDED = {"ids": [[0, 2, 4, 1], [6]]}  # The first of two slices sends three ids to shard 0.


def test_a_capacity_changes_no_result(engine, sharding):
    sharded = engine(tpu_features(sharding, max_ids_per_partition=12), SGD(0.1), 3)
    assert_close(sharded.lookup(IDS), ACTIVATIONS)
    train(sharded, IDS)
    assert_close(
        sharded.weights("video")[:3], [[-0.8, -0.3, 0.2, 0.7], [2.8, 3.3, 3.8, 4.3], VIDEO[2]]
    )


def test_a_capacity_fixes_the_shape_of_the_buffers():
    sharded = ShardedEmbedding(one_feature(max_ids_per_partition=20), shards=2)
    for seed in range(5):
        inputs = {"ids": random_lists(np.random.default_rng(seed), 7, 8)}
        routes = sharded.preprocess(inputs).tables["table"]
        assert routes.rows.shape == routes.bags.shape == routes.weights.shape == (2, 2, 20)


@pytest.mark.parametrize("options", [{"max_ids_per_partition": 2}, {}])
def test_unused_places_point_past_the_end_and_weigh_nothing(options):
    features = one_feature(VIDEO[:6], combiner="mean", **options)
    router = Placement(features, None, shards=2, slices=1, padded=True).router
    routes = router.route({"ids": [[0, 3], [5]]}).tables["table"]
    assert routes.rows.tolist() == [[[0, 3], [1, 2]]]
    assert routes.bags.tolist() == [[[0, 2], [0, 1]]]
    assert routes.weights.tolist() == [[[0.5, 0], [0.5, 1]]]
    assert routes.counts.tolist() == [[1, 2]]


def test_overflow_names_the_feature_and_the_size_needed():
    sharded = ShardedEmbedding(one_feature(max_ids_per_partition=2), shards=2)
    with pytest.raises(ValueError, match=r"'ids'.*max_ids_per_partition=2.*needs 3"):
        sharded.preprocess(CROWDED)


@pytest.mark.parametrize("on_table", [False, True])
def test_dropping_is_counted_and_dropped_ids_are_not_trained(on_table):
    features = one_feature(max_ids_per_partition=2, allow_id_dropping=on_table or None)
    sharded = ShardedEmbedding(features, SGD(1), shards=2, allow_id_dropping=not on_table)
    routed = sharded.preprocess(CROWDED)
    assert routed.dropped == {"table": 1}
    assert_close(sharded.lookup(routed)["ids"], [VIDEO[[0, 2, 1]].sum(0), VIDEO[6]])
    sharded.apply_gradients(routed, {"ids": np.ones((2, 4))})
    assert (VIDEO - sharded.weights("table"))[:, 0].tolist() == [1, 1, 1, 0, 0, 0, 1, 0]


def test_the_recommendation_covers_the_batches_scanned():
    sharded = ShardedEmbedding(one_feature(max_ids_per_partition=1), shards=2)
    batches = [CROWDED, ({"ids": [[1] * 32, [1] * 30]}, None), {"ids": [[0] * 99, []]}]
    assert recommend_max_ids(sharded, batches, limit=2, headroom=1) == {"table": 32}
    assert recommend_max_ids(sharded, batches, limit=2) == {"table": 40}
    assert recommend_max_ids(sharded, batches) == {"table": 128}
    with pytest.raises(ValueError, match="at least one batch"):
        recommend_max_ids(sharded, [])
