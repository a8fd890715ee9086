import pickle

import numpy as np
import pytest

from merlin.loader import Dataset, Workflow, ops
from tests.graph.running import apply, load, make_loader, with_nulls


def test_each_columns_values_are_mapped_and_lists_and_nulls_stay():
    data = {"x": [4, None], "seen": [[1, None, 9], []]}
    result = load(data, pickle.loads(pickle.dumps(["x", "seen"] >> ops.LambdaOp(np.sqrt))))
    assert with_nulls(result["x"]) == [2, None]
    assert with_nulls(result["seen"]) == [[1, None, 3], []]


def test_the_function_may_take_strings_and_give_nulls():
    initial = ops.LambdaOp(lambda words: [word[:1] or None for word in words])
    assert with_nulls(apply(initial, ["Oslo", ""])) == ["O", None]


def test_the_old_domain_is_dropped_and_dtype_converts():
    graph = ["x"] >> ops.HashBucket(5) >> ops.LambdaOp(lambda x: x + 9, dtype="int8")
    column = make_loader({"x": [1]}, graph).output_schema["x"]
    assert (column.int_domain, column.dtype) == (None, np.int8)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.sum, "one value for each"),
        (np.unique, "one value for each"),
        (np.ndarray.sort, "read-only"),
    ],
)
def test_a_function_that_does_not_map_is_an_error(function, message):
    with pytest.raises(ValueError, match=message):
        apply(ops.LambdaOp(function), np.array([2, 1, 1]))


def test_saving_refuses_it_by_name(tmp_path):
    workflow = Workflow(["x"] >> ops.LambdaOp(np.sqrt)).fit(Dataset({"x": [1]}))
    with pytest.raises((TypeError, ValueError), match="LambdaOp"):
        workflow.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("columns", [None, ["x", "z", "y"]])
def test_a_request_needs_only_the_columns_that_it_asks_for(columns):
    graph = ["x", "z", "y"] >> ops.LambdaOp(np.negative, columns=columns)
    workflow = Workflow(graph).fit(Dataset({"x": [1], "z": [2], "y": [3]}, targets="y"))
    assert workflow.transform({"x": 4}, columns="x")["x"].to_list() == [-4]
    assert list(workflow.transform({"x": 4, "z": 5})) == ["x", "z"]
