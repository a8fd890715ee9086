import numpy as np
import pytest

from merlin.loader import Schema
from merlin.loader.ops import HashBucket, Stack
from tests.graph.running import load, make_loader, steps_of, with_nulls


def test_columns_are_replaced_by_one_in_the_order_given():
    data = {"a": np.array([1, 2], "float32"), "id": [7, 8], "b": np.array([3, 4], "int8")}
    result = load(data, [Stack("dense", columns=["b", "a"])])
    assert list(result) == ["id", "dense"]
    assert (result["dense"].dtype, result["dense"].to_list()) == (np.float32, [[3, 1], [4, 2]])


def test_parallel_lists_become_lists_of_vectors_and_keep_their_nulls():
    result = load({"a": [[1, 2], []], "b": [[None, 4], []]}, ["a", "b"] >> Stack("s"))
    assert with_nulls(result["s"]) == [[[1, None], [2, 4]], []]


def test_stacked_targets_are_one_target():
    data = {"x": [0], "like": [1], "buy": [2]}
    loader = make_loader(data, [Stack("y", columns=["like", "buy"])], targets=["like", "buy"])
    ((features, targets),) = steps_of(loader)
    assert (list(features), targets.tolist()) == (["x"], [[1, 2]])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([1], [[1]], "one shape"),
        ([1], ["s"], "holds strings"),
        ([1], np.array([1], "uint64"), "No integer type"),
        ([0.5], [2**53 + 1], "would be rounded"),
        ([[1], []], [[], [1]], "differ in length"),
    ],
)
def test_columns_that_do_not_go_together_are_refused(a, b, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load({"a": a, "b": b}, ["a", "b"] >> Stack("s"))


def test_a_name_in_use_is_refused():
    with pytest.raises(ValueError, match="already a column 'b'"):
        make_loader({"a": [1], "b": [1]}, [Stack("b", columns="a")])


def test_each_columns_domain_is_kept_also_in_a_schema_file(tmp_path):
    chain = [HashBucket({"a": 10, "c": 500}), Stack("ids", columns=["c", "b", "a"])]
    make_loader({"a": [1], "b": [2], "c": [3]}, chain).output_schema.save(tmp_path / "schema.json")
    assert Schema.load(tmp_path / "schema.json")["ids"].properties["domains"] == [
        {"min": 0, "max": 500, "name": "c"},
        None,
        {"min": 0, "max": 10, "name": "a"},
    ]
