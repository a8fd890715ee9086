"""A null never passes for data: it is NaN, holds what someone chose, or is an error."""

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, LoaderBase, Tags, Workflow, ops
from tests.graph.running import load, with_nulls

NAN = np.nan
YEARS = {"id": [3], "year": [1999]}


def labels(data, graph=None, **options):
    return LoaderBase(data, 4, transforms=graph, **options).peek()[1].tolist()


@pytest.fixture
def tensors():
    pytest.importorskip("torch")
    from merlin.loader.torch import Loader

    def run(data, graph=None, **options):
        features, _ = Loader(data, 4, transforms=graph, **options).peek()
        return {name: each.tolist() for name, each in features.items()}

    return run


@pytest.mark.parametrize("fill_null", [None, 0])
@pytest.mark.parametrize(
    ("values", "graph"),
    [
        ([1, None], None),
        ([True, None], None),
        ([0.5, None], None),
        (["a", None], ["y"] >> ops.Categorify(["a"])),
        ([5, None], ["y"] >> ops.Bucketize([4])),
        ([1, None], ["y"] >> ops.Cast("float32")),
        ([1, None], "*" >> ops.FillMissing(0)),
    ],
)
def test_a_null_label_is_refused_and_the_filter_drops_it(values, graph, fill_null):
    data = Dataset({"a": [1, 2], "y": values}, targets="y", fill_null=fill_null)
    with pytest.raises(ValueError, match=r"target 'y'.*filter\(\[\('y', 'is not', None\)\]\)"):
        labels(data, graph)
    assert len(labels(data.filter([("y", "is not", None)]), graph)) == 1


@pytest.mark.parametrize("fill_null", [None, 0])
def test_so_is_one_that_the_graph_makes_into_a_label(fill_null):
    data = Dataset({"rating": [5, None]}, fill_null=fill_null)
    liked = ["rating"] >> ops.Bucketize([4]) >> ops.Rename(name="liked") >> ops.AddTags(Tags.TARGET)
    workflow = Workflow(liked).fit(data)
    for arguments in (data, liked), (data, workflow), (workflow.transform(data),):
        with pytest.raises(ValueError, match="learned as labels"):
            labels(*arguments)


def test_a_fill_that_names_the_target_fills_it():
    columns = {"y": [1, None]}
    assert labels(Dataset(columns, targets="y", fill_null={"y": -1})) == [1, -1]
    assert labels(Dataset(columns, targets="y"), ["y"] >> ops.FillMissing(7)) == [1, 7]


def test_padding_and_filler_are_no_null_labels():
    data = Dataset({"y": [[1], [0, 1]]}, targets="y")
    padded = [[1, -100], [0, 1], [-100, -100], [-100, -100]]
    assert labels(data, [ops.Padding(2)], pad_last=True) == padded
    assert labels(Dataset({"y": [1]}, targets="y"), pad_last=True) == [1, 0, 0, 0]
    with pytest.raises(ValueError, match="target 'y' has nulls"):
        labels(Dataset({"y": [[1, None]]}, targets="y"), [ops.Padding(3)])


@pytest.mark.parametrize("pad_last", [False, True], ids=["fused", "one by one"])
@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64(), pa.bool_()], ids=str)
@pytest.mark.parametrize(
    ("operator", "first"),
    [(ops.Cast("float32"), 1), (ops.LogOp(), np.log(2)), (ops.Normalize(0, 2), 0.5)],
    ids=repr,
)
def test_an_integers_null_is_nan_as_a_float(operator, first, kind, pad_last):
    data = {"x": pa.array([1, None]).cast(kind)}
    values = LoaderBase(data, 3, transforms=["x"] >> operator, pad_last=pad_last).peek()[0]["x"]
    np.testing.assert_allclose(values.values, [first, NAN, 0][: 2 + pad_last], rtol=1e-6)


@pytest.mark.parametrize("wide", [pa.int32(), pa.uint64()], ids=["fused", "one by one"])
def test_a_stack_of_floats_has_nan_for_the_nulls_that_nothing_filled(wide):
    table = pa.table({"a": pa.array([None], wide), "b": pa.array([None], wide), "c": [0.5]})
    stacked = load(Dataset(table, fill_null={"b": 7}), "*" >> ops.Stack("x"))["x"]
    np.testing.assert_equal(stacked.values, [[NAN, 7, 0.5]])


def test_padding_stays_0_as_a_float():
    before, after = ops.Padding(2), ops.Cast("float32")
    for graph in ["x"] >> before >> after, ["x"] >> after >> before:
        assert load({"x": [[1]]}, graph)["x"].values.tolist() == [[1, 0]]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("values", "graph", "fill"),
    [
        ([1, None], None, 9),
        ([True, None], None, True),
        (["a", None], None, "?"),
        ([6, None], ["x"] >> ops.Clip(5, 20), 9),
        ([1.0, None], ["x"] >> ops.Cast("int32"), 9),
        ([[1, None]], ["x"] >> ops.Padding(2), 9),
        ([[1, None]], ["x"] >> ops.Padding(2) >> ops.LogOp(), 9),
        ([1, None], ColumnSelector("x") >> (lambda batch: {"x": batch["x"].values * 1.0}), 9),
    ],
)
def test_a_null_that_would_be_0_in_a_tensor_is_refused(tensors, values, graph, fill):
    with pytest.raises(ValueError, match=r"Column 'x' has nulls.*fill_null=\{'x'"):
        tensors(Dataset({"x": values}), graph)
    filled = tensors(Dataset({"x": values}, fill_null={"x": fill}), graph)["x"]
    assert np.ravel(filled)[-1] == fill


@pytest.mark.heavy
def test_nulls_that_get_a_meaning_reach_tensors(tensors):
    data, table = Dataset({"x": [1, None]}), np.float32([[5], [6]])
    assert tensors(data, ["x"] >> ops.FillMissing(3)) == {"x": [1, 3]}
    assert tensors(data, ["x"] >> ops.Categorify([1])) == {"x": [1, 0]}
    assert tensors(data, (["x"] >> ops.EmbeddingOperator(table)) - "x") == {
        "embeddings": [[6], [0]]
    }


@pytest.mark.heavy
def test_an_id_that_a_side_table_lacks_has_no_year_0(tensors):
    data, join = Dataset({"id": [3, 4]}), ops.JoinExternal(YEARS, "id")
    with pytest.raises(ValueError, match=r"no 'year' for some of the ids in 'id'.*unknown_value="):
        tensors(data, [join])
    assert tensors(data, [ops.JoinExternal(YEARS, "id", unknown_value=-1)])["year"] == [1999, -1]
    assert tensors(data, [join, ops.FillMissing(1, columns="year")])["year"] == [1999, 1]
    floats = tensors(data, [join, ops.Cast({"year": "float32"})])
    np.testing.assert_equal(floats["year"], [1999, NAN])
    assert tensors({"id": [[3]]}, [ops.Padding(2), join])["year"] == [[1999, 0]]


def test_a_served_batch_marks_such_nulls_and_refuses_to_drop_the_marks():
    workflow = Workflow([ops.JoinExternal(YEARS, "id")]).fit({"id": [3]})
    assert workflow.transform({"id": [3]}).to_dict()["year"].tolist() == [1999]
    served = workflow.transform({"id": [3, 4]})
    assert with_nulls(served["year"]) == [1999, None]
    with pytest.raises(ValueError, match="no 'year'"):
        served.to_dict()


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize(
    "graph",
    [
        ["h"] >> ops.FillMissing(1) >> ops.Padding(3),
        ["h"] >> ops.Categorify([1, 2, 3]) >> ops.Padding(3, side="left"),
        ["h"] >> ops.HashBucket(4) >> ops.Padding(3),
        ["h"] >> ops.HashBucket(4),
        ["h"] >> ops.Cast(str) >> ops.FillMissing("?") >> ops.Padding(3, "-"),
        ["h"] >> ops.Cast("float32"),
    ],
)
def test_a_transformed_data_set_keeps_what_is_not_valid(graph, written, tmp_path):
    data = Dataset({"h": [[2], [1, None]]})
    expected, result = load(data, graph)["h"], Workflow(graph).transform(data)
    if written:
        result.to_parquet(tmp_path / "out")
        result = Dataset(tmp_path / "out", fill_null=77 if expected.dtype.kind == "i" else None)
    found = load(result, None)["h"]
    np.testing.assert_equal(found.to_list(), expected.to_list())
    assert with_nulls(found) == with_nulls(expected)


def test_stored_padding_is_neither_pooled_nor_counted():
    padded = Workflow(["h"] >> ops.Padding(4)).transform(Dataset({"h": [[2], [1, 3]]}))
    mean = ops.EmbeddingOperator(np.float32([[100], [1], [2], [3]]), combiner="mean")
    assert load(padded, ["h"] >> mean)["embeddings"].to_list() == [[2], [2]]
    learned = Workflow(["h"] >> ops.Categorify()).fit(padded).vocabulary("h")
    assert sorted(learned.ids.tolist()) == [1, 2, 3]


def test_a_null_is_not_stored_as_padding():
    padded = Workflow(["h"] >> ops.Padding(3)).transform(Dataset({"h": [[1, None]]}))
    with pytest.raises(ValueError, match="Column 'h' has nulls"):
        load(padded, None)


@pytest.mark.heavy
def test_only_nulls_that_reach_a_tensor_are_refused(tensors):
    data = Dataset({name: [1, None] for name in "abc"})
    filled = ColumnSelector("a") >> (lambda batch: batch) >> ops.FillMissing()
    assert list(tensors(data, filled + (["b"] >> ops.HashBucket(5)))) == ["a", "b"]
    with pytest.raises(ValueError, match="Column 'c' has nulls"):
        tensors(data, [ops.FillMissing(columns=["a", "b"])])


@pytest.mark.parametrize("first", [True, False])
def test_a_target_that_one_branch_fills_is_not_refused_for_passing_a_function(first):
    branches = [["y"] >> ops.FillMissing(1), ColumnSelector("x") >> (lambda batch: batch)]
    data = Dataset({"x": [1, 2], "y": [0.0, None]}, targets="y")
    ((_, targets),) = LoaderBase(data, 2, transforms=sum(branches[:: 1 if first else -1]))
    assert targets.tolist() == [0, 1]
