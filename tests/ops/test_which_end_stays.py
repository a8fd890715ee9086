"""What is cut from a list that is too long, and along which axis."""

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Workflow, ops
from tests.graph.running import load, with_nulls

TABLE = np.arange(10, dtype="float32")[:, None]
LOG = Dataset({"user": [1] * 6, "item": [1, 2, 3, 4, 5, 6], "time": range(6)})


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    log = Dataset(LOG, cache_dir=tmp_path_factory.mktemp("cache"))
    return log.with_history("item", "user", "time", 3).filter([("item", "=", 6)])


def test_a_history_keeps_its_newest_items_unless_told_otherwise(rows):
    def last(*operators, name="item_history"):
        return load(rows, [*operators])[name].to_list()[0]

    assert last(ops.Padding(2)) == [4, 5]
    assert last(ops.Padding(2, keep="first")) == [3, 4]
    assert last(ops.Cast({"item_history": "int8"}), ops.Padding(2)) == [4, 5]
    join = ops.JoinExternal({"id": range(9), "x": range(0, 90, 10)}, "item_history", on_ext="id")
    assert last(join, ops.Padding(2), name="x") == [40, 50]
    lookup = ops.EmbeddingOperator(TABLE, "item_history")
    assert last(lookup, ops.Padding(2), name="embeddings") == [[4], [5]]
    for keep, expected in (None, [[4], [5]]), ("first", [[3], [4]]):
        lookup = ops.EmbeddingOperator(TABLE, "item_history", max_sequence_length=2, keep=keep)
        assert last(lookup, name="embeddings") == expected


@pytest.mark.parametrize("first", [ops.ListSlice(-3), ops.RandomCrop(3)], ids=repr)
def test_lists_that_examples_are_made_from_are_served_their_newest_items(first):
    graph = ["s"] >> first >> ops.NextItem("next") >> ops.Padding(2)
    workflow = Workflow(graph).fit({"s": [[1, 2, 3]]})
    assert workflow.transform({"s": [4, 5, 6, 7]})["s"].to_list() == [[6, 7]]


def test_other_lists_keep_their_first_items():
    for chain in [ops.Padding(2)], [ops.ListSlice(3), ops.Padding(2)]:
        assert load({"s": [[4, 5, 6, 7]]}, chain)["s"].to_list() == [[4, 5]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_use_up_a_lookups_length(side):
    graph = (
        ["s"] >> ops.Padding(4, side=side) >> ops.EmbeddingOperator(TABLE, max_sequence_length=2)
    )
    vectors = load({"s": [[1, 2], [3], [4, 5, 6]]}, graph)["embeddings"]
    short = [[0], [3]] if side == "left" else [[3], [0]]  # It stays in step with its mask.
    assert vectors.to_list() == [[[1], [2]], short, [[4], [5]]]


def test_the_vectors_of_padding_cannot_be_filled():
    graph = ["s"] >> ops.Padding(2) >> ops.EmbeddingOperator(TABLE)
    with pytest.raises(ValueError, match="'embeddings' is padded"):
        load({"s": [[1]]}, graph >> ops.FillMissing(columns="embeddings"))


@pytest.mark.parametrize("is_stored_dense", [False, True])
def test_padding_the_lists_of_each_item_leaves_the_items_in_step(is_stored_dense):
    join = ops.JoinExternal({"h": [1, 2, 3], "genres": [[10, 11, 12], [20], [30, 31]]}, "h")
    ids = pa.array([[1, 2, 3]], pa.list_(pa.int64(), 3 if is_stored_dense else -1))
    start = ["h"] >> (ops.Cast("int64") if is_stored_dense else ops.Padding(3))
    result = load({"h": ids}, start >> join >> ops.Padding(2, mask=True))
    assert result["h"].to_list() == [[1, 2, 3]]
    assert with_nulls(result["genres"]) == [[[10, 11], [20, None], [30, 31]]]
    assert result["genres__mask"].shape == (1, 3, 2)


def test_a_list_of_one_length_is_padded_or_cut_if_it_is_named():
    data = {"h": pa.array([[1, 2, 3]], pa.list_(pa.int64(), 3))}
    cut = load(data, ["h"] >> ops.Padding(2, mask=True))
    assert (cut["h"].to_list(), cut["h__mask"].to_list()) == ([[1, 2]], [[True, True]])
    assert with_nulls(load(data, [ops.Padding(4, columns="h")])["h"]) == [[1, 2, 3, None]]
    assert load(data, [ops.Padding(2)])["h"].to_list() == [[1, 2, 3]]
    again = ["h"] >> ops.Padding(5, side="left") >> ops.Padding(2)
    assert load(data, again)["h"].to_list() == [[1, 2]]


def test_what_a_function_makes_of_each_event_is_in_time_order_too(rows):
    def doubled(batch):
        return {"twice": batch["item_history"].with_values(2 * batch["item_history"].values)}

    assert load(rows, [doubled, ops.Padding(2)])["twice"].to_list() == [[8, 10]]
    with pytest.raises(ValueError, match="'twice' is padded"):
        load(rows, [ops.Padding(4), doubled, ops.FillMissing(columns="twice")])
