"""`EmbeddingOperator` over `sharded.table(name)`."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, Dataset, LoaderBase
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.sharded import SGD, ShardedEmbedding
from tests.sharded.cases import VIDEO, assert_close, one_feature, with_ids

REVERSED = np.arange(8)[::-1] * 10


def table(shards=3, sharding="mod", **options):
    return ShardedEmbedding(one_feature(sharding=sharding), None, shards, **options).table("table")


def embedded(embeddings, columns, **options):
    graph = ["id"] >> EmbeddingOperator(embeddings, **options)
    return graph.transform(Batch(columns))["embeddings"]


@pytest.mark.parametrize("ids", [REVERSED, REVERSED.astype(str)], ids=["integers", "strings"])
def test_reversed_ids_follow_the_batchs_order(shards, sharding, ids):
    rows = np.array([7, 6, 5, 4, 3, 2, 1, 0, 3, 3, 0, 5, 1])
    operator = EmbeddingOperator(table(shards, sharding), id_lookup_table=ids)
    loader = LoaderBase(Dataset(pa.table({"id": ids[rows]})), 5, transforms=[operator])
    assert_close(
        np.concatenate([batch["embeddings"].values for batch, _ in loader]), VIDEO[rows], 0
    )


def test_unknown_ids_are_filled_and_counted_and_absent_ones_are_not(shards, sharding):
    columns = {"id": [[70, 5, None], [], [0, 0, 5, 5]], "weight": [[1, 3, 9], [], [1, 1, 1, 1]]}
    fill = np.array([1, 2, 3, 4])
    embeddings, options = (
        table(shards, sharding),
        {"id_lookup_table": REVERSED, "unknown_value": fill},
    )
    vectors = embedded(embeddings, columns, **options)
    assert_close(vectors.values, [VIDEO[0], fill, 0 * fill, VIDEO[7], VIDEO[7], fill, fill])
    means = embedded(embeddings, columns, combiner="mean", weights="weight", **options)
    assert_close(means.values, [(VIDEO[0] + 3 * fill) / 4, 0 * fill, (VIDEO[7] + fill) / 2])


@pytest.mark.parametrize("ids", [[[1, 2], [], [7, 7, -1]], np.array([[1, -1], [6, 0]]), [4, None]])
@pytest.mark.parametrize("combiner", [None, "sum", "mean", "sqrtn"])
def test_it_gives_what_a_plain_array_gives(ids, combiner, tmp_path):
    expected = embedded(VIDEO, {"id": ids}, combiner=combiner)
    for embeddings in (table(directory=tmp_path), pickle.loads(pickle.dumps(table(4, "table")))):
        actual = embedded(embeddings, {"id": ids}, combiner=combiner)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_close(actual.values, expected.values)


def test_an_id_past_the_end_is_refused():
    with pytest.raises(IndexError, match="has 8 rows"):
        embedded(table(), {"id": [8]})


def test_prefetched_batches_read_the_current_weights(tmp_path):
    sharded = ShardedEmbedding(one_feature(), SGD(1), 3)
    sharded.save(tmp_path)
    operator = EmbeddingOperator(sharded.table("table"), "ids")
    loader = LoaderBase(Dataset(pa.table({"ids": [5] * 9})), 1, transforms=[operator])
    for step, (batch, _) in enumerate(loader):
        assert_close(batch["embeddings"].values, VIDEO[[5]] - step)
        sharded.apply_gradients(batch, {"ids": np.ones((1, 4))})
    sharded.load(tmp_path)
    assert_close(next(loader)[0]["embeddings"].values, VIDEO[[5]])


@pytest.mark.parametrize("unknown_row", [True, False])
def test_a_table_with_ids_gives_what_its_own_lookup_gives(unknown_row):
    features = with_ids(REVERSED - 30, unknown_row=unknown_row, combiner="mean")
    sharded, ids = ShardedEmbedding(features, None, 3), [[-30, 5, None], [-1, 40], [-2], []]
    found = embedded(
        pickle.loads(pickle.dumps(sharded.table("table"))), {"id": ids}, combiner="mean"
    )
    assert_close(found.values, sharded.lookup({"ids": ids})["ids"])


def test_the_operators_options_for_unknown_ids_come_before_the_tables():
    words = ShardedEmbedding(with_ids(["a"], initializer=VIDEO[:2])).table("table")
    assert_close(embedded(words, {"id": ["a", "b"]}, unknown_value=9).values, [VIDEO[0], [9] * 4])
    with pytest.raises(KeyError, match="'b'"):
        embedded(words, {"id": ["a", "b"]}, on_unknown="raise")
    with pytest.raises(ValueError, match="has its own ids"):
        EmbeddingOperator(words, id_lookup_table=["a", "b"])
