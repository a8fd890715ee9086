import pickle

import numpy as np
import pytest

from merlin.loader import ColumnSelector, Dataset, LoaderBase, Tags
from merlin.loader.ops import EmbeddingOperator, Padding

ROWS = {
    "a": [1, 2, 3],
    "b": [10, 20, 30],
    "history": [[1, 2, 3], [], [2]],
    "word": ["x", "y", "é"],
    "label": [0, 1, 1],
}
FEATURES = {name: rows for name, rows in ROWS.items() if name != "label"}


@pytest.fixture
def dataset():
    dataset = Dataset(ROWS, targets="label")
    dataset.schema["b"] = dataset.schema["b"].with_tags(Tags.USER)
    return dataset


@pytest.fixture
def rename(core):
    return lambda postfix: core.dag.ops.rename.Rename(postfix=postfix)


@pytest.fixture
def double(core):
    class Double(core.dag.BaseOperator):
        """Writes into its input, as Merlin's operators may."""

        def transform(self, col_selector, table):
            for name in col_selector.names:
                table[name].values[:] *= 2
            return table

    return Double


def run(dataset, transforms):
    """The features of an epoch. The label must come through untouched."""
    rows, labels = {}, []
    for features, label in LoaderBase(dataset, 2, transforms=transforms):
        labels += label.tolist()
        for name, column in features.items():
            rows.setdefault(name, []).extend(column.to_list())
    assert labels == ROWS["label"]
    return rows


@pytest.mark.parametrize("wrap", [lambda op: op, lambda op: [op], lambda op: "*" >> op])
def test_an_operator_works_on_every_column_but_the_target(dataset, rename, wrap):
    assert run(dataset, wrap(rename("!"))) == {f"{name}!": rows for name, rows in FEATURES.items()}


def test_a_graph_gives_what_it_names(core, dataset, double, rename):
    graph = (["a", "history"] >> double() >> rename("2")) + ["word"]
    expected = {"a2": [2, 4, 6], "history2": [[2, 4, 6], [], [4]], "word": ROWS["word"]}
    assert run(dataset, graph) == run(dataset, core.dag.Graph(graph)) == expected
    assert list(run(dataset, graph - ["word"])) == ["a2", "history2"]
    assert list(run(dataset, graph["a2"])) == ["a2"]


def test_selectors_choose_by_merlins_tags(core, dataset, double):
    selector = core.dag.ColumnSelector(["a"], tags=[core.schema.Tags.USER])
    assert run(dataset, selector) == {"a": ROWS["a"], "b": ROWS["b"]}
    assert run(dataset, selector >> double()) == {"a": [2, 4, 6], "b": [20, 40, 60]}


def test_dependencies_are_read_but_not_returned(core, dataset, double):
    def add(needs):
        return core.dag.ops.udf.UDF(lambda a, table: a.values + table["b"].values, needs)

    assert run(dataset, ["a"] >> add(["b"])) == {"a": [11, 22, 33]}
    assert run(dataset, ColumnSelector("a") >> add(["b"])) == {"a": [11, 22, 33]}
    assert run(dataset, ["a"] >> add([["b"] >> double()])) == {"a": [21, 42, 63]}


def test_an_operator_that_needs_pandas_gets_a_frame(core, dataset):
    class Upper(core.dag.BaseOperator):
        supported_formats = core.dag.DataFormats.PANDAS_DATAFRAME

        def transform(self, col_selector, frame):
            return frame.assign(word=frame["word"].str.upper())

    assert run(dataset, ["word", "a"] >> Upper()) == {"word": ["X", "Y", "É"], "a": [1, 2, 3]}
    lists = Dataset({"word": ["x", "y"], "history": [[1], []]})
    loader = LoaderBase(lists, 1, transforms=[Upper()])
    assert [features["history"].dtype for features, _ in loader] == [np.int64, np.int64]


def test_the_schema_has_merlins_tags_and_the_real_types(core, dataset):
    half = core.dag.ops.udf.UDF(lambda b: b.values / 2, tags=["mine"], properties={"p": 1})
    column = LoaderBase(dataset, 2, transforms=["b"] >> half).output_schema["b"]
    assert (column.dtype, column.tags, column.properties) == ("f8", {Tags.USER, "mine"}, {"p": 1})


def test_a_list_mixes_merlins_operators_and_graphs_with_ours(dataset, rename):
    lookup = EmbeddingOperator(np.arange(1.0, 5.0)[:, None], "history!", "vectors")
    expected = [[[2], [3]], [[0], [0]], [[3], [0]]]  # Zeros: the padding is still known as such.
    assert run(dataset, [Padding(2), rename("!"), lookup])["vectors"] == expected
    assert run(dataset, [["history"] >> rename("!"), Padding(2), lookup])["vectors"] == expected


def test_in_our_graph_it_leaves_other_branches_alone(dataset, double, rename):
    padded = ["history"] >> Padding(2)
    graph = (padded >> double >> rename("2"))["history2"] + padded
    assert run(dataset, graph) == {
        "history2": [[2, 4], [0, 0], [4, 0]],
        "history": [[1, 2], [0, 0], [2, 0]],
    }
    assert run(dataset, graph - (padded >> rename("2"))) == {"history": [[1, 2], [0, 0], [2, 0]]}


def test_a_target_changes_when_it_is_asked_for(dataset, double):
    for graph in (["a", "label"] >> double(), ColumnSelector(["a", "label"]) >> double()):
        assert LoaderBase(dataset, 3, transforms=graph).peek()[1].tolist() == [0, 2, 2]


def test_loaders_with_different_columns_can_share_a_graph(rename):
    graph = "*" >> rename("!")
    loaders = [LoaderBase(Dataset({name: [1]}), 1, transforms=graph) for name in "ab"]
    assert [list(loader.peek()[0]) for loader in loaders] == [["a!"], ["b!"]]


def test_such_a_loader_can_be_pickled(dataset, rename):
    loader = pickle.loads(pickle.dumps(LoaderBase(dataset, 3, transforms=["a"] >> rename("!"))))
    assert loader.peek()[0]["a!"].to_list() == ROWS["a"]


def test_mistakes_are_found_when_the_loader_is_built(dataset, rename):
    with pytest.raises(ValueError, match="no column 'hsitory'"):
        LoaderBase(dataset, 2, transforms=["hsitory"] >> rename("!"))
    with pytest.raises(TypeError, match="'deep' holds lists of lists"):
        LoaderBase(Dataset({"deep": [[[1], [2, 3]]]}), 1, transforms=[rename("!")])
