import pickle
import re
import warnings

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from merlin.loader import ListColumn, LoaderBase, Tags
from merlin.loader.ops import EmbeddingOperator, Padding
from tests.tables.reference import Reference, apply, dataset

TABLE = np.arange(1, 13, dtype=np.float32).reshape(6, 2)
SIZE = 100_000

pytestmark = pytest.mark.filterwarnings("ignore:None of the first ids")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    table = np.random.default_rng(0).random((SIZE, 4), np.float32)
    path = tmp_path_factory.mktemp("table") / "table.npy"
    np.save(path, table)
    return table, path


@pytest.mark.parametrize("order", ["forward", "reversed", "random"])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("lists", [False, True])
def test_every_batch_holds_the_rows_of_its_ids(large, order, mapped, indexed, lists):
    table, path = large
    ids = {
        "forward": np.arange(SIZE),
        "reversed": np.arange(SIZE)[::-1],
        "random": np.random.default_rng(1).integers(0, SIZE + 999 * indexed, SIZE),
    }[order]
    offsets = np.append(np.arange(0, SIZE, 7), SIZE)
    data = dataset(id=pa.LargeListArray.from_arrays(offsets, ids) if lists else ids)
    index = np.arange(SIZE)[::-1] if indexed else None
    operator = EmbeddingOperator(path if mapped else table, id_lookup_table=index, mmap=mapped)
    expected = np.concatenate([table[::-1] if indexed else table, np.zeros((999, 4))])
    seen = []
    for batch, _ in LoaderBase(data, 9_001, shuffle=order == "random", transforms=[operator]):
        assert_array_equal(batch["embeddings"].values, expected[batch["id"].values])
        assert_array_equal(batch["embeddings"].offsets, batch["id"].offsets)
        seen.append(batch["id"].values)
    assert_array_equal(np.sort(np.concatenate(seen)), np.sort(ids))


@st.composite
def cases(draw):
    kind = draw(st.sampled_from(["rows", "integers", "strings"]))
    keys = {
        "rows": st.integers(-3, len(TABLE) - 1),
        "integers": st.integers(-(2**63), 2**63 - 1),
        "strings": st.text(max_size=12),
    }[kind]
    ids = None if kind == "rows" else draw(st.lists(keys, min_size=6, max_size=6, unique=True))
    key = st.none() | keys | (st.sampled_from(ids) if ids else keys)
    lists = draw(st.lists(st.lists(key, max_size=5), min_size=1, max_size=6))
    weights = [[draw(st.integers(-4, 4)) / 2 for _ in keys] for keys in lists]
    column = pa.array(lists, pa.list_(pa.string() if kind == "strings" else pa.int64()))
    return ids, lists, column, draw(st.sampled_from([None, weights]))


@given(cases(), st.sampled_from([0, -1.5, [7, 8]]), st.integers(1, 6))
def test_lookups_match_a_reference(case, unknown, length):
    ids, lists, column, _ = case
    reference = Reference(TABLE, ids, np.array(unknown))
    options = {"id_lookup_table": ids, "unknown_value": unknown}
    ragged = apply(EmbeddingOperator(TABLE, **options), id=column)
    assert ragged.to_list() == [reference.vectors(keys).tolist() for keys in lists]
    dense = apply(EmbeddingOperator(TABLE, max_sequence_length=length, **options), id=column)
    assert_array_equal(dense.values, reference.sequences(lists, length))


@given(cases(), st.sampled_from(["sum", "mean", "sqrtn"]), st.booleans())
def test_pooling_matches_a_reference(case, combiner, padded):
    ids, lists, column, weights = case
    columns = {"id": column} | ({"w": pa.array(weights, pa.list_(pa.float32()))} if weights else {})
    operator = EmbeddingOperator(
        TABLE, "id", "embeddings", ids, unknown_value=3, combiner=combiner, weights=weights and "w"
    )
    pooled = apply(*[Padding(5)] * padded, operator, **columns)
    expected = Reference(TABLE, ids, 3).pooled(lists, combiner, weights)
    assert_allclose(pooled.values, expected, rtol=1e-6, atol=1e-6)


def test_results_follow_the_batch_not_the_table():
    operator = EmbeddingOperator(TABLE[:3], id_lookup_table=[5, 3, 4])
    assert_array_equal(apply(operator, id=[4, 5, 4, 3]).values, TABLE[[2, 0, 2, 1]])


@pytest.mark.parametrize("ids", [None, range(6)])
def test_padding_before_or_after_the_lookup_gives_zeros(ids):
    operator = EmbeddingOperator(TABLE, id_lookup_table=ids, unknown_value=9)
    lists = [[1, 2], [], [3]]
    for chain in [(Padding(3), operator), (operator, Padding(3))]:
        result = apply(*chain, id=lists)
        assert_array_equal(result.values, Reference(TABLE).sequences(lists, 3))
        assert result.valid.tolist() == [[1, 1, 0], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("ids", "keys", "rows"),
    [
        (np.uint64([2**64 - 1, 2**63, 1]), np.uint64([1, 2**64 - 1, 2**64 - 2]), [2, 0, None]),
        ([2**64 - 1, 2**63 + 1, 1], np.uint64([2**63 + 1, 2**63]), [1, None]),
        (np.uint64([2**64 - 1, 2**63, 1]), np.int64([-1, -(2**63), 1]), [None, None, 2]),
        (np.int64([-1, 5, 1]), np.uint64([2**64 - 1, 5]), [None, 1]),
        (np.int8([-1, 5, 1]), np.uint8([255, 1]), [None, 2]),
        ([5, 2**32 + 5, 2**60 + 1], np.int64([2**32 + 5, 2**60]), [1, None]),
        (np.float64([3, -2, 1]), np.int32([-2, 3]), [1, 0]),
        (np.array(["a", "", "é"]), ["é", "e", "", "a\0"], [2, None, 1, None]),
        (pa.chunked_array([["a"], ["b", "c"]]), ["c", "a"], [2, 0]),
    ],
)
def test_ids_are_compared_by_value(ids, keys, rows):
    operator = EmbeddingOperator(TABLE[:3], id_lookup_table=ids, unknown_value=-1)
    expected = [[-1, -1] if row is None else TABLE[row].tolist() for row in rows]
    assert apply(operator, id=keys).to_list() == expected


def test_only_the_last_axis_is_pooled():
    operator = EmbeddingOperator(TABLE, combiner="sum")
    assert apply(operator, id=[[[0, 1], []], [], [[2]]]).to_list() == [
        [[4, 6], [0, 0]],
        [],
        [[5, 6]],
    ]
    assert apply(operator, id=np.array([[[0, 1], [2, -1]]])).to_list() == [[[4, 6], [5, 6]]]
    pairs = ListColumn(np.array([[0, 1], [2, -1]]), [0, 0, 2])
    assert apply(operator, id=pairs).to_list() == [[], [[4, 6], [5, 6]]]
    assert apply(operator, id=[1, -1]).to_list() == [[3, 4], [0, 0]]


def test_a_sequence_cuts_or_fills_dense_ids():
    for length in (1, 3):
        result = apply(EmbeddingOperator(TABLE, max_sequence_length=length), id=np.array([[1, 2]]))
        assert_array_equal(result.values, Reference(TABLE).sequences([[1, 2]], length))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", ">f4"])
def test_the_type_of_a_table_is_kept_and_pooling_widens(dtype):
    table = TABLE.astype(dtype)
    assert apply(EmbeddingOperator(table), id=[1]).dtype == table.dtype.newbyteorder("=")
    pooled = apply(EmbeddingOperator(table, combiner="sum"), id=[[0] * 4099])
    assert pooled.dtype == np.result_type(dtype, np.float32)
    assert pooled.to_list() == [[4099, 8198]]  # Beyond what float16 or int8 can count.


@pytest.mark.parametrize("view", [TABLE[::2], TABLE[::-1], TABLE[:, 1:], TABLE.T])
def test_a_table_need_not_be_contiguous(view):
    assert_array_equal(apply(EmbeddingOperator(view), id=[1, 0]).values, view[[1, 0]])
    pooled = apply(EmbeddingOperator(view, combiner="sum"), id=[[1, 0]])
    assert_array_equal(pooled.values, [view[0] + view[1]])


def test_the_rows_that_pad_last_adds_get_zeros():
    operator = EmbeddingOperator(TABLE, id_lookup_table=range(1, 7), on_unknown="raise")
    batch, _ = next(LoaderBase(dataset(id=[1]), 2, pad_last=True, transforms=[operator]))
    assert batch["embeddings"].to_list() == [[1, 2], [0, 0]]


def test_the_schema_is_known_up_front():
    data = dataset(history=[[1, 2], [3]], other=[1, 2])
    data.schema["history"] = data.schema["history"].with_tags([Tags.ITEM, Tags.CATEGORICAL])
    for options, shape in [
        ({}, (None, None, 2)),
        ({"combiner": "mean"}, (None, 2)),
        ({"max_sequence_length": 4}, (None, 4, 2)),
    ]:
        graph = ["history"] >> EmbeddingOperator(TABLE, embedding_name="seen", **options)
        schema = LoaderBase(data, 2, transforms=graph).output_schema
        assert schema.column_names == ["history", "seen"]
        assert (schema["seen"].shape, schema["seen"].dtype) == (shape, np.float32)
        assert schema["seen"].tags - {Tags.LIST} == {Tags.ITEM, Tags.EMBEDDING}


def test_a_batch_can_be_written_to_without_changing_a_mapped_table(large):
    table, path = large
    operator = EmbeddingOperator(path, mmap=True)
    apply(operator, id=[3]).values[:] = 0
    assert_array_equal(apply(operator, id=[3]).values, table[[3]])


def test_a_mapped_table_is_pickled_as_its_path(large):
    table, path = large
    pickled = pickle.dumps(EmbeddingOperator(path, mmap=True))
    assert len(pickled) < 2000
    assert_array_equal(apply(pickle.loads(pickled), id=[3]).values, table[[3]])


def test_a_pickle_holds_arguments_and_needs_no_file_that_was_loaded(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    np.save(tmp_path / "ids.npy", np.array(list("abcdef")))
    operator = EmbeddingOperator([tmp_path / "table.npy"], id_lookup_table=tmp_path / "ids.npy")
    pickled = pickle.dumps(operator)
    for path in tmp_path.iterdir():
        path.unlink()
    assert not re.search(rb"merlin\.loader\.(tables|arrays|columns)", pickled)
    assert_array_equal(apply(pickle.loads(pickled), id=["d", "a"]).values, TABLE[[3, 0]])


def test_a_first_batch_of_only_unknown_ids_warns_once():
    operator = EmbeddingOperator(TABLE, id_lookup_table=range(6))
    with pytest.warns(UserWarning, match=r"'id', such as \[70, 80\]"):
        apply(operator, id=[70, 80, None])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        apply(operator, id=[70])
        apply(EmbeddingOperator(TABLE, id_lookup_table=range(6)), id=[70, 1])
