"""A request takes memory in proportion to its answer, or is refused quickly and briefly."""

import tracemalloc

import numpy as np
import pytest

from merlin.loader import ColumnSelector, Dataset, LoaderBase, Workflow, ops
from tests.columns.test_nesting import holding_itself, nested
from tests.workflow.helpers import assert_same

SHOP = {
    "item": [1, 2, 3],
    "history": [[1, 2], [3], []],
    "query": ["a", "b", "c"],
    "age": [30.0, 40.0, None],
    "y": [0, 1, 0],
}
VECTORS = np.arange(4 * 256, dtype=np.float32).reshape(4, 256)


@pytest.fixture(params=["repeated first", "computed once"])
def either_way(request, monkeypatch):
    if request.param == "computed once":
        monkeypatch.setattr("merlin.loader.graph.repeating._CHEAP_COPIES", 0)


def peak(function):
    """The most bytes that Python and NumPy held, not counting the first call's compiling."""
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def count(batch):
    return {**batch, "count": (batch["history"].values > 0).sum(1) + batch["item"].values}


@pytest.mark.parametrize("column", ["history", "user"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(100_000),
        lambda: nested(900),
        holding_itself,
        lambda: nested(900, lambda inner: {"seen": inner}),
        lambda: [{"seen": {f"key {number}": 1}} for number in range(5000)],
        lambda: {"seen": "x" * 50_000},
    ],
)
def test_a_value_of_another_form_is_refused_briefly(column, make):
    workflow = Workflow(["history", "user.seen"]).fit({"history": [[1]], "user": [{"seen": [1]}]})
    request = {"history": [1], "user": {"seen": [1]}} | {column: make()}

    def refuse():
        for form in request, [request]:
            with pytest.raises(ValueError, match=f"Column '{column}") as caught:
                workflow.transform(form)
            assert len(str(caught.value)) < 1000

    assert peak(refuse) < 5e6


def codes():
    return ["item", "history"] >> ops.Categorify(shared="item")


SMALL_ANSWERS = {
    "padded": lambda: codes() >> ops.Padding(20),
    "pooled": lambda: (
        (codes() >> ops.EmbeddingOperator(VECTORS[:, :4], "history", combiner="mean")) - "history"
    ),
    "text": lambda: ["query", "item"] >> ops.Categorify(),
    "crossed": lambda: ["query", "item"] >> ops.Categorify() >> ops.HashedCross(99),
    "before a function": lambda: codes() >> ops.Padding(20) >> count,
}


@pytest.mark.parametrize("make", SMALL_ANSWERS.values(), ids=SMALL_ANSWERS)
def test_one_user_is_computed_once_for_all_candidates(make):
    workflow = Workflow(make()).fit(SHOP)
    request = {"item": [1, 2] * 1000, "history": [3, 2] * 1000, "query": "q" * 20_000}
    assert peak(lambda: workflow.transform(request)) < 4e6  # Repeated, the history takes 32 MB.


OTHER_GRAPHS = {
    "raw and made": lambda: codes() + (["history"] >> ops.Rename(name="raw")),
    "two stages of a column": lambda: (
        ((age := ["age"] >> ops.FillMedian()) + "item" >> ops.Stack("first"))
        + ((age >> ops.LogOp() >> ops.Normalize()) + "item" >> ops.Stack("second"))
        + age
    ),
    "folds": lambda: ["query"] >> ops.TargetEncoding("y", fold_by="item", kfold=2),
    "shared by branches": lambda: (padded := codes() >> ops.Padding(2)) + (padded >> count),
    "joined": lambda: (
        ["history", "item"]
        >> ops.JoinExternal({"history": [1, 2], "year": [1999, 2004]}, "history")
    ),
    "target": lambda: codes() + (["y"] >> ops.Clip(0, 0)),
}


@pytest.mark.parametrize("name", SMALL_ANSWERS | OTHER_GRAPHS)
def test_single_rows_give_what_their_copies_give(name, either_way):
    workflow = Workflow((SMALL_ANSWERS | OTHER_GRAPHS)[name]()).fit(Dataset(SHOP, targets="y"))
    record = {"item": 2, "history": [3, 9, 1], "query": "a", "age": None, "y": 1}
    copies = {key: [value] * 3 for key, value in record.items()}
    for many in workflow.input_schema.column_names:
        column = {many: SHOP[many]}
        assert_same(workflow.transform(record | column), workflow.transform(copies | column))


def test_each_copy_of_a_row_draws_its_own_example(either_way):
    graph = (["history"] >> ops.RandomCrop(1)) + "item"
    request = {"history": list(range(50)), "item": [1] * 50}
    drawn = Workflow(graph).fit(SHOP).transform(request, training=True)["history"].values
    assert len(set(drawn.tolist())) > 10


def test_ids_that_a_join_lacks_are_still_refused_as_plain_arrays(either_way):
    graph = ["history", "item"] >> ops.JoinExternal({"history": [1], "year": [1999]}, "history")
    workflow = Workflow(graph).fit(SHOP)
    assert "year__values" in workflow.transform({"history": [1], "item": [1, 2]}).to_dict()
    for request, name in (
        ({"history": [9], "item": [1, 2]}, "year"),
        ({"history": [1], "item": [1, None]}, "item"),
    ):
        with pytest.raises(ValueError, match=f"'{name}'.*pass for data"):
            workflow.transform(request).to_dict()


@pytest.mark.parametrize(
    ("graph", "request_", "message"),
    [
        (
            (["history"] >> ops.EmbeddingOperator(VECTORS)) + "item",
            {"history": [1] * 2000, "item": [1] * 2000},
            "Repeating column 'embeddings'",
        ),
        (
            ["history"] >> ops.Padding(1000) >> ops.EmbeddingOperator(VECTORS),
            {"history": [[]] * 2000},
            "Padding column 'embeddings'",
        ),
    ],
)
def test_an_answer_that_is_mostly_copies_or_padding_has_a_limit(graph, request_, message):
    schema = LoaderBase(SHOP, 1, transforms=graph).input_schema
    for serve in Workflow(graph).fit(SHOP).transform, lambda rows: graph.transform(rows, schema):
        with pytest.raises(ValueError, match=f"{message}.*limit is 2 GB"):
            serve(request_)


@pytest.mark.parametrize("after", [ops.Clip(0), lambda batch: batch])
def test_so_has_the_padding_of_deep_lists_without_a_schema(after):
    with pytest.raises(ValueError, match=r"Padding column 'x'.*limit is 2 GB"):
        (ColumnSelector("x") >> ops.Padding(3) >> after).transform({"x": [nested(20)]})


@pytest.mark.heavy
def test_a_table_that_is_being_trained_is_read_once_too(either_way):
    table = pytest.importorskip("torch").nn.Embedding(4, 2)
    graph = (["history"] >> ops.EmbeddingOperator(table, combiner="sum")) + "item"
    answer = Workflow(graph).fit(SHOP).transform({"history": [1, 3], "item": [1, 2, 3]})
    answer["embeddings"].values.sum().backward()
    assert table.weight.grad[:, 0].tolist() == [0, 3, 0, 3]
