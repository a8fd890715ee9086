"""Tables that know their ids: lookups of raw ids, and vectors that go in and out by id."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, Vocabulary
from merlin.loader.errors import IgnoredDataWarning
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.sharded import SGD, Adagrad, ShardedEmbedding, TableConfig
from tests.sharded.cases import VIDEO, assert_close, one_feature, with_ids

SIGNED = np.array([2**62 + 1, -7, 0, 5, -(2**63), 2**63 - 1, 3])
HUGE = np.array([2**64 - 1, 2**63, 0, 5, 9, 2**63 - 1, 3], np.uint64)
WORDS = np.array(["é", "", "a much longer id", "b", "B", "5", "-1"], object)
KINDS = pytest.mark.parametrize(
    ("ids", "other"),
    [(SIGNED, -8), (HUGE, 2**64 - 2), (np.int8([-128, -7, 0, 5, 9, 127, 3]), 4), (WORDS, "a")],
    ids=["signed", "huge", "int8", "strings"],
)


@KINDS
@pytest.mark.parametrize("unknown_row", [True, False])
def test_each_id_reads_its_row_and_others_share_the_last_or_are_absent(
    engine, ids, other, unknown_row
):
    table = VIDEO[: 7 + unknown_row]
    features = with_ids(ids, initializer=table, unknown_row=unknown_row, combiner="mean")
    assert features[0].table.vocabulary_size == len(table)
    sharded, own = engine(features, None, 3), ids.tolist()
    lists = [[each] for each in own] + [[other], [own[1], other, None], [None], None]
    column = pa.array(lists, pa.list_(pa.array(ids).type))
    rest = [VIDEO[7], (VIDEO[1] + VIDEO[7]) / 2] if unknown_row else [0 * VIDEO[0], VIDEO[1]]
    expected = np.concatenate([VIDEO[:7], rest, np.zeros((2, 4))])
    assert_close(sharded.lookup(sharded.preprocess({"ids": column}))["ids"], expected)


@pytest.mark.parametrize(("ids", "row"), [([5, -1], VIDEO[1]), ([5, -2], 0 * VIDEO[0])])
def test_minus_one_is_padding_unless_it_is_an_id(ids, row):
    sharded = ShardedEmbedding(with_ids(ids, initializer=VIDEO[:3]))
    assert_close(sharded.lookup({"ids": np.int16([-1, -3])})["ids"], [row, VIDEO[2]])


def test_the_same_bits_in_another_sign_are_another_id():
    sharded = ShardedEmbedding(with_ids(HUGE, initializer=VIDEO))
    assert_close(sharded.lookup({"ids": [-(2**63), -1]})["ids"], [VIDEO[7], 0 * VIDEO[0]])
    sharded = ShardedEmbedding(with_ids([-1], initializer=VIDEO[:2]))
    assert_close(sharded.lookup({"ids": HUGE[:1]})["ids"], VIDEO[[1]])


@KINDS
def test_masked_ids_are_absent_and_sequences_keep_their_places(ids, other):
    sharded = ShardedEmbedding(with_ids(ids, length=2, initializer=VIDEO))
    inputs = {"ids": ids[[[1, 2], [3, 4], [5, 6]]], "ids__mask": np.array([[0, 1], [1, 1], [1, 1]])}
    found = sharded.lookup(inputs | {"__mask__": np.array([True, True, False])})["ids"]
    assert_close(found, VIDEO[[[1, 2], [3, 4], [5, 6]]] * [[[0], [1]], [[1], [1]], [[0], [0]]])
    for empty in ([[], []], [None, None]):
        assert not sharded.lookup({"ids": empty})["ids"].any()


@KINDS
def test_initial_values_follow_the_id_and_not_the_row(engine, ids, other):
    first = ShardedEmbedding(with_ids(ids)).weights("table")
    later = engine(with_ids(ids[[6, 2, 0]]), None, 3).weights("table")
    assert_close(later, first[[6, 2, 0, 7]], 0)
    assert len(np.unique(first)) == first.size


def test_an_initializer_may_leave_out_the_unknown_row(shards, sharding):
    weights = ShardedEmbedding(
        with_ids(SIGNED, initializer=VIDEO[:7], sharding=sharding), None, shards
    ).weights("table")
    assert_close(weights, [*VIDEO[:7], ShardedEmbedding(with_ids([])).weights("table")[0]], 0)


def test_the_table_keeps_its_ids_whatever_becomes_of_the_array():
    ids = SIGNED.copy()
    features = with_ids(ids, initializer=VIDEO)
    ids[:] = 1
    assert features[0].table.ids.tolist() == SIGNED.tolist()


@pytest.mark.parametrize("ids", [np.arange(50_000) * 7, np.arange(50_000).astype(str)])
def test_routed_ids_pickle_without_the_tables_ids(ids):
    sharded = ShardedEmbedding(with_ids(ids), None, 2)
    routed = pickle.dumps(sharded.preprocess({"ids": ids[[9, 3]]}))
    assert len(routed) < 2000
    twin = pickle.loads(pickle.dumps(sharded))
    for inputs in (pickle.loads(routed), {"ids": ids[[9, 3]]}):
        assert_close(twin.lookup(inputs)["ids"], sharded.weights("table")[[9, 3]], 0)


def test_ids_routed_for_another_order_are_refused(engine):
    routed = engine(with_ids([1, 2]), None, 2).preprocess({"ids": [1, 2]})
    with pytest.raises(ValueError, match="routed for other"):
        engine(with_ids([2, 1]), None, 2).lookup(routed)


@pytest.mark.parametrize(
    ("ids", "given", "message"),
    [
        (SIGNED, ["5"], "integers, but these are strings"),
        (SIGNED, [5.0], "integers, but these are float"),
        (WORDS, [5], "strings, but these are int64"),
    ],
)
def test_another_kind_of_id_is_refused(ids, given, message):
    with pytest.raises(TypeError, match=f"Feature 'ids' of table 'table'.*{message}"):
        ShardedEmbedding(with_ids(ids)).lookup({"ids": given})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [1, 2, 1]}, "id 1 twice"),
        ({"ids": [1, None]}, "no nulls"),
        ({"ids": [0.5]}, "not whole"),
        ({"ids": {1, 2}}, "order of their rows"),
        ({"ids": [1, 2], "vocabulary_size": 2}, "follows from ids, and is 3"),
        ({"ids": [], "unknown_row": False}, "no rows"),
        ({"ids": [1], "unknown_row": "no"}, "unknown_row"),
        ({"ids": [1], "dim": None}, "needs dim"),
        ({"ids": [1], "initializer": np.ones((3, 2))}, r"got shape \(3, 2\)"),
        ({}, "vocabulary_size= or ids="),
    ],
)
def test_bad_ids_name_the_table(options, message):
    with pytest.raises((TypeError, ValueError), match=f"Table 't'.*{message}"):
        TableConfig("t", **{"dim": 2} | options)


@KINDS
def test_set_weights_changes_only_the_rows_of_its_ids(engine, ids, other):
    sharded, expected = engine(with_ids(ids, initializer=VIDEO), Adagrad(0.1), 3), VIDEO.copy()
    given = np.array([ids[5], other, ids[0]], ids.dtype)
    with pytest.warns(IgnoredDataWarning, match="lacks 1 of the 3 ids"):
        sharded.set_weights("table", -np.arange(12).reshape(3, 4), given)
    expected[[5, 0]] = -np.arange(12).reshape(3, 4)[[0, 2]]
    assert_close(sharded.weights("table"), expected, 0)
    assert_close(sharded.slots("table"), {"accumulators": np.full((8, 4), 0.1)})
    sharded.set_weights("table", VIDEO[:7] + 100)
    assert_close(sharded.weights("table"), [*VIDEO[:7] + 100, VIDEO[7]], 0)


def test_without_ids_set_weights_takes_row_numbers(engine, shards, sharding):
    sharded = engine(one_feature(sharding=sharding), None, shards)
    sharded.set_weights("table", VIDEO[::-1])
    sharded.set_weights("table", [[0, 1, 2, 3]] * 2, np.uint8([6, 1]))
    assert_close(sharded.weights("table"), VIDEO[[7, 0, 5, 4, 3, 2, 0, 0]], 0)


@pytest.mark.parametrize(
    ("own", "values", "ids", "message"),
    [
        (SIGNED, np.ones((6, 4)), None, r"\(8, 4\) or \(7, 4\), got \(6, 4\)"),
        (SIGNED, np.ones((2, 3)), [0, 5], "vectors of 4 numbers"),
        (SIGNED, [[1] * 4, [1] * 3], [0, 5], "vectors of 4 numbers"),
        (SIGNED, np.ones((3, 4)), [0, 5], r"shape \(2, 4\)"),
        (SIGNED, [[1, 1, None, 1]], [0], "no nulls"),
        (SIGNED, np.ones((2, 4)), [5, 5], "twice"),
        (SIGNED, np.ones((1, 4)), [6], "same kind of id"),
        (SIGNED, np.ones((1, 4)), ["5"], "these are strings"),
        (SIGNED, [[1] * 4, [1e39] * 4], [0, 5], "NaN or infinite"),
        (SIGNED, [["1"] * 4], [0], "real numbers"),
        (None, np.ones((2, 4)), [0, -1], "out of range"),
        (None, np.ones((1, 4)), ["a"], "row numbers"),
    ],
)
def test_bad_weights_are_refused_before_any_change(own, values, ids, message):
    sharded = ShardedEmbedding(one_feature() if own is None else with_ids(own, initializer=VIDEO))
    with pytest.raises((TypeError, ValueError), match=f"Table 'table'.*{message}"):
        sharded.set_weights("table", values, ids)
    assert_close(sharded.weights("table"), VIDEO, 0)


@pytest.mark.parametrize("ids", [None, HUGE, WORDS], ids=["rows", "huge", "strings"])
def test_an_export_has_each_id_and_its_vector(engine, shards, sharding, ids, tmp_path, monkeypatch):
    monkeypatch.setattr("merlin.loader.sharded.placement._BLOCK_BYTES", 7 * 16)
    options = {"sharding": sharding}
    features = (
        one_feature(**options) if ids is None else with_ids(ids, initializer=VIDEO, **options)
    )
    engine(features, SGD(), shards).export("table", path := tmp_path / "new" / "vectors.parquet")
    ids = np.arange(8) if ids is None else ids
    expected = {"id": ids.tolist(), "vector": VIDEO[: len(ids)].tolist()}
    assert pq.read_table(path).to_pydict() == expected
    graph = ["id"] >> EmbeddingOperator.from_file(path)
    assert_close(graph.transform({"id": ids[[4, 0]]})["embeddings"].values, VIDEO[[4, 0]], 0)


@pytest.mark.parametrize("unknown_row", [True, False])
def test_an_export_serves_other_ids_as_the_table_did(engine, unknown_row, tmp_path):
    features = with_ids([5, 7], unknown_row=unknown_row, combiner="mean")
    sharded, path = engine(features, SGD(1), 2), tmp_path / "vectors.parquet"
    sharded.apply_gradients(sharded.preprocess({"ids": [9]}), {"ids": VIDEO[1:2]})
    sharded.export("table", path)
    request = {"ids": [[9], [5, 9], [7, -1], []]}
    for options in ({}, {"mmap": True, "cache_dir": tmp_path / "cache"}):
        served = ["ids"] >> EmbeddingOperator.from_file(path, combiner="mean", **options)
        assert_close(served.transform(request)["embeddings"].values, sharded.lookup(request)["ids"])


def test_the_unknown_row_of_an_export_gives_way_to_arguments(tmp_path):
    def served(path, **options):
        graph = ["ids"] >> EmbeddingOperator.from_file(path, **options)
        return graph.transform({"ids": [["a", "new"]]})["embeddings"].values[-1]

    for name, value in [("a", 0.5), ("b", 1)]:
        path = tmp_path / f"{name}.parquet"
        ShardedEmbedding(with_ids([name], initializer=value)).export("table", path)
    assert served(tmp_path / "a.parquet").tolist() == [0.5] * 4
    assert served(tmp_path, unknown_value=3).tolist() == [3] * 4
    with pytest.raises(KeyError, match="new"):
        served(tmp_path / "a.parquet", on_unknown="raise")
    with pytest.raises(ValueError, match="different unknown rows"):
        served(tmp_path)


@pytest.mark.parametrize("spoiled", [7, 9], ids=["known", "unknown"])
def test_weights_that_are_not_finite_are_not_exported(engine, spoiled, tmp_path):
    sharded = engine(with_ids([5, 7]), SGD(1e30), 2)
    gradient = {"ids": np.full((1, 4), 1e30, np.float32)}
    sharded.apply_gradients(sharded.preprocess({"ids": [spoiled]}), gradient)
    with pytest.raises(FloatingPointError, match=f"Row {1 + (spoiled == 9)} of table 'table'"):
        sharded.export("table", tmp_path / "vectors.parquet")
    assert not list(tmp_path.iterdir())


def test_an_export_warm_starts_another_table(tmp_path):
    ShardedEmbedding(with_ids(WORDS, initializer=VIDEO)).export("table", tmp_path / "v.parquet")
    exported = pq.read_table(tmp_path / "v.parquet")
    sharded = ShardedEmbedding(with_ids(WORDS[::-1]))
    sharded.set_weights("table", exported["vector"], exported["id"])
    assert_close(sharded.weights("table")[:7], VIDEO[6::-1], 0)


@pytest.mark.parametrize(("path", "message"), [("s3://a/b", "local file"), (".", "is a folder")])
def test_an_export_needs_a_local_file(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((OSError, ValueError), match=message):
        ShardedEmbedding(one_feature()).export("table", path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ids", [HUGE, WORDS])
def test_a_vocabulary_gives_the_most_frequent_id_the_first_row(ids):
    vocabulary = Vocabulary.count(Dataset({"id": ids[[0, 2, 2, 1, 2, 1]]}), "id", min_count=2)
    sharded = ShardedEmbedding(with_ids(vocabulary, initializer=VIDEO[:3]))
    assert_close(sharded.lookup({"ids": ids[:3]})["ids"], VIDEO[[2, 1, 0]], 0)
