"""What a graph outputs and reads, and the mistakes that are found when a loader is built."""

import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, Operator, Tags
from merlin.loader.ops import Cast, Clip, LogOp, Padding, Rename
from tests.graph.running import load, make_loader, steps_of

DATA = {"a": [1, 2], "b": [3, 4], "c": [[5], []], "y": [0, 1]}
A, EVERYTHING = ColumnSelector("a"), ColumnSelector("*")


@pytest.fixture
def dataset():
    dataset = Dataset(pa.table(DATA), targets="y")
    dataset.schema["b"] = dataset.schema["b"].with_tags(Tags.ITEM_ID)
    return dataset


@pytest.mark.parametrize(
    ("graph", "read", "features"),
    [
        (None, "abcy", "abc"),
        ([], "abcy", "abc"),
        ([Padding(2)], "abcy", "abc"),
        (Padding(2), "abcy", "abc"),
        (["c", "a"], "acy", "ca"),
        (A, "ay", "a"),
        ("a" >> LogOp(), "ay", "a"),
        (A >> LogOp, "ay", "a"),
        (A + ["c"], "acy", "ac"),  # noqa: RUF005
        (["c"] + A, "acy", "ca"),  # noqa: RUF005
        (A + A, "ay", "a"),
        (sum(ColumnSelector(name) for name in "ba"), "aby", "ba"),
        (EVERYTHING - ["a", "y"], "bcy", "bc"),
        (EVERYTHING - Tags.ITEM, "acy", "ac"),
        (EVERYTHING - (A >> LogOp()), "bcy", "bc"),
        (EVERYTHING["b"], "by", "b"),
        (EVERYTHING[A + ColumnSelector(tags=Tags.ID)], "aby", "ab"),
        (ColumnSelector(["c"], tags=Tags.ITEM_ID), "bcy", "cb"),
        ((["c"] >> Padding(2, mask=True)) - ["c__mask"], "cy", "c"),
    ],
)
def test_a_graph_reads_and_outputs_only_what_it_names(dataset, graph, read, features):
    loader = make_loader(dataset, graph)
    ((batch, targets),) = steps_of(loader)
    assert loader.input_schema.column_names == list(read)
    assert (list(batch), targets.tolist()) == (list(features), [0, 1])
    assert set(loader.output_schema.column_names) == {*features, "y"}


def test_a_column_that_is_not_read_cannot_fail():
    dataset = Dataset(pa.table({"a": [1], "wide": [300]}))
    dataset.schema["wide"] = dataset.schema["wide"].with_dtype("int8")
    assert load(dataset, A)["a"].to_list() == [1]
    with pytest.raises(ValueError, match="wide"):
        load(dataset, None)


def test_a_shared_node_runs_once_a_batch():
    calls = []
    shared = A >> (lambda batch: calls.append(batch.num_rows) or batch)
    loader = make_loader(DATA, (shared >> Rename({"a": "z"})) + (shared >> LogOp()), 1)
    calls.clear()
    steps_of(loader)
    assert calls == [1, 1]


def test_padding_in_one_branch_leaves_the_other_alone():
    result = load(DATA, (["c"] >> Padding(2) >> Rename({"c": "padded"})) + ColumnSelector("c"))
    assert (result["padded"].to_list(), result["c"].to_list()) == ([[5, 0], [0, 0]], [[5], []])


def test_a_column_that_two_branches_pass_through_is_one_column():
    graph = (["a", "c"] >> Padding(1)) + (["a", "b"] >> Clip(0, 3, columns="b"))
    assert list(load(DATA, graph)) == ["a", "c", "b"]


@pytest.mark.parametrize(
    "operator", [LogOp(), Clip(0, 100), lambda batch: {"a": [0] * len(batch["a"])}]
)
def test_two_different_columns_under_one_name_are_refused(operator):
    with pytest.raises(ValueError, match="different columns named 'a'"):
        make_loader(DATA, A + (A >> operator))


def test_output_columns_share_no_memory():
    x = ColumnSelector("x")
    s = ColumnSelector("s")
    graph = x + s + (x + s >> Rename(str.upper)) + (x >> LogOp() >> Rename({"x": "log"}))
    result = load({"x": [0.0, None], "s": ["a", "b"]}, graph)
    result["x"].values[0], result["x"].valid[0], result["s"].values[0] = 9, False, "z"
    assert (result["X"][0], result["S"][0]) == (0, "a")
    assert result["X"].valid[0] & result["log"].valid[0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_target_that_one_branch_changes_is_changed_for_all(order):
    shared = ["a", "b", "y"] >> Cast("int8")
    branches = [shared["y"] >> Cast("float32"), shared["a"] >> LogOp(), shared["b"]]
    loader = make_loader(DATA, sum(branches[::order]), targets="y")
    assert loader.output_schema["y"].dtype == steps_of(loader)[0][1].dtype == "float32"


def test_a_target_that_two_branches_change_is_refused():
    with pytest.raises(ValueError, match="different columns named 'y'"):
        make_loader(DATA, (["y"] >> LogOp()) + (["y"] >> Cast("int8")), targets="y")


@pytest.mark.parametrize("graph", [ColumnSelector("z"), A["b"], A - ["b"], ["z"] >> LogOp()])
def test_an_unknown_column_is_refused(graph):
    with pytest.raises(ValueError, match="There is no column"):
        make_loader(DATA, graph)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: A >> 3, "Expected an operator"),
        (lambda: A >> A, "joined with +"),
        (lambda: make_loader(DATA, [A >> LogOp()]), "without a list"),
        (lambda: A + 3, "Expected a column name"),
        (lambda: ColumnSelector(Tags.ITEM), "Tags go in tags="),
    ],
)
def test_a_malformed_graph_is_refused(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_a_wide_graph_does_not_exhaust_the_stack():
    names = [f"c{number}" for number in range(1100)]
    assert len(sum(map(ColumnSelector, names)).transform({name: [1] for name in names})) == 1100


def test_a_graph_prints_as_a_tree():
    def double(batch): ...

    class Mine(Operator): ...

    shared = ["a", "b"] >> Clip(0)
    graph = (shared["a"] >> double) + (shared - ["a"] >> Mine()) + ColumnSelector(tags=Tags.ID)
    assert str(graph).splitlines() == [
        "+",
        "├─ double",
        "│  └─ only ['a']",
        "│     └─ Clip(min_value=0, max_value=None)",
        "│        └─ ['a', 'b']",
        "├─ Mine()",
        "│  └─ without ['a']",
        "│     └─ Clip(min_value=0, max_value=None) (as above)",
        "└─ [Tags.ID]",
    ]


def test_a_list_may_hold_more_operators_than_python_lets_calls_nest():
    operators = [Clip(0, limit, columns="a") for limit in range(600, 0, -1)]
    assert load({"a": [1, 700]}, operators)["a"].to_list() == [1, 1]


def test_a_tag_is_an_error_where_no_feature_has_any():
    graph = ColumnSelector(tags=Tags.CONTINUOUS) + "x"
    data = Dataset({"x": [1.0], "y": [0.5], "user": [1], "time": [0]}, targets="y")
    data.schema["y"] = data.schema["y"].with_tags(Tags.CONTINUOUS)
    with pytest.raises(ValueError, match=r"tags \[Tags.CONTINUOUS\].*by name"):
        make_loader(data, graph)
    data.schema["user"] = data.schema["user"].with_tags(Tags.USER_ID)
    with pytest.warns(UserWarning, match="No column has the tags"):
        assert sorted(make_loader(data, graph).output_schema.column_names) == ["x", "y"]
