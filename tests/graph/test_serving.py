"""`node.transform` gives what a loader gives."""

import gc
import weakref

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSchema, ColumnSelector, Dataset, Schema, Tags, ops
from tests.graph.running import assert_same, make_loader, steps_of

TABLE = pa.table(
    {
        "price": pa.array([3, None, 0.7, 12], pa.float32()),
        "age": pa.array([30, 41, None, 18], pa.int8()),
        "city": ["Oslo", None, "Lima", "?"],
        "history": pa.array([[1, 2, 0], [], None, [None, 2]], pa.list_(pa.int32())),
        "words": [["a"], [], ["b", "c"], [None]],
        "vector": pa.array([[1, 2], [3, 4], [5, None], [7, 8]], pa.list_(pa.float32(), 2)),
        "unused": [0, 0, 0, 0],
        "label": [0, 1, 0, 1],
    }
)
CONTINUOUS = ColumnSelector(tags=Tags.CONTINUOUS)
GRAPH = (
    (CONTINUOUS >> ops.FillMissing(1) >> ops.LogOp() >> ops.Stack("dense"))
    + (["price"] >> ops.Bucketize([0.7, 5]))
    + (["city"] >> ops.Categorify(["Lima", "Oslo"]))
    + (["history"] >> ops.EmbeddingOperator(np.eye(3, dtype="float32"), combiner="mean"))
    + (["words"] >> ops.Padding(2, mask=True) >> ops.HashBucket(50, columns="words"))
    + (["vector"] >> ops.Normalize([1, 2], 2))
    + (ColumnSelector("age") >> (lambda batch: {"older": batch["age"].values + 1}))
)


@pytest.fixture(scope="module")
def loader():
    dataset = Dataset(TABLE, targets="label")
    for name in ["price", "age"]:
        dataset.schema[name] = dataset.schema[name].with_tags(Tags.CONTINUOUS)
    return make_loader(dataset, GRAPH, 1)


def test_a_request_of_python_values_in_any_order_gives_what_the_loader_gives(loader):
    for row, (expected, _) in zip(TABLE.to_pylist(), steps_of(loader), strict=True):
        request = {name: [row[name]] for name in sorted(row) if name not in ("label", "unused")}
        result = GRAPH.transform(request, loader.input_schema)
        assert list(result) == list(expected)
        for name in expected:
            assert_same(result[name], expected[name])


def test_a_target_is_passed_on_when_the_request_has_one(loader):
    result = ColumnSelector("age").transform({"age": [1], "label": [1]}, loader.input_schema)
    assert list(result) == ["age", "label"]


def test_a_missing_feature_is_an_error_even_when_selected_by_tag(loader):
    with pytest.raises(ValueError, match=r"lacks the columns \['price'\]"):
        (CONTINUOUS >> ops.Stack("dense")).transform({"age": [1]}, loader.input_schema)


@pytest.mark.parametrize("graph", [CONTINUOUS >> ops.LogOp(), ColumnSelector("*") - Tags.ID])
def test_selecting_by_tag_needs_a_schema(graph):
    with pytest.raises(ValueError, match="input_schema"):
        graph.transform({"age": [1]})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", [1.5]),
        ("age", [300]),
        ("age", ["1.5"]),
        ("age", [[1]]),
        ("history", 1),
        ("vector", [[1, 2, 3]]),
        ("vector", np.ones((1, 3))),
    ],
)
def test_a_request_that_does_not_fit_the_schema_is_refused(loader, name, values):
    with pytest.raises(ValueError, match=f"Column '{name}'"):
        ColumnSelector(name).transform({name: values}, loader.input_schema)


def test_an_array_is_a_ragged_column_where_the_schema_says_so():
    schema = Schema([ColumnSchema("x", dtype="int32", shape=(None, None))])
    result = (["x"] >> ops.Padding(3)).transform({"x": np.array([[1, 2]])}, schema)["x"]
    assert (result.dtype, result.to_list()) == (np.int32, [[1, 2, 0]])


def test_each_operator_runs_once_and_the_request_is_not_shared():
    calls, request = [], {"x": np.array([1])}
    graph = ColumnSelector("x") >> (lambda batch: calls.append(batch.num_rows) or batch)
    graph.transform(request)["x"].values[0] = 9
    assert (calls, request["x"].tolist()) == ([1], [1])


def test_a_chain_deeper_than_pythons_stack_prints_and_serves():
    graph = ColumnSelector("x")
    for _ in range(1100):
        graph = graph["x"]
    assert len(repr(graph).splitlines()) == 1101
    assert graph.transform({"x": [1, 2]})["x"].values.tolist() == [1, 2]


def test_a_graph_that_has_served_is_freed():
    graph = ["a"] >> ops.Clip(1, 5)
    graph.transform({"a": [9]}, Dataset({"a": [1]}).schema)
    graph.transform({"a": [9]})
    alive = weakref.ref(graph)
    del graph
    gc.collect()
    assert alive() is None


def test_a_graph_is_bound_again_only_for_other_types(monkeypatch):
    bound, lower = [], ops.Clip.lower
    monkeypatch.setattr(ops.Clip, "lower", lambda *all: bound.append(1) or lower(*all))
    graph = ["a"] >> ops.Clip(1, 5)
    for values, expected in ([9], [5]), ([0, 3], [1, 3]), ([1.5], [1.5]), ([[9.0]], [[5]]):
        assert graph.transform({"a": values})["a"].to_list() == expected
    assert len(bound) == 3


def test_every_call_has_the_error_of_a_dropped_column():
    graph = (["a", "b"] >> ops.LogOp())["a"]
    for _ in range(2):
        with pytest.raises(ValueError, match="'b' has the value -2"):
            graph.transform({"a": [1.0], "b": [-2]})
