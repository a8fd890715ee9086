import pickle

import pytest

from merlin.loader import ColumnSelector, Dataset, Tags, Workflow, ops
from tests.graph.running import load, make_loader

DATA = {"a": [1, 2], "b": [3, 4]}


@pytest.mark.parametrize(
    ("operator", "tags", "properties"),
    [
        (ops.AddTags(["mine", Tags.TIME]), {"mine", Tags.TIME}, {}),
        (ops.AddMetadata("context", {"unit": "EUR"}), {Tags.CONTEXT}, {"unit": "EUR"}),
        (ops.TagAsUserID(), {Tags.USER, Tags.ID, Tags.USER_ID}, {}),
        (ops.TagAsItemID("mine"), {Tags.ITEM, Tags.ID, Tags.ITEM_ID, "mine"}, {}),
        (ops.TagAsUserFeatures(), {Tags.USER}, {}),
        (ops.TagAsItemFeatures(), {Tags.ITEM}, {}),
    ],
)
def test_only_the_schema_changes_also_once_stored(operator, tags, properties, tmp_path):
    graph = (["a"] >> operator) + ["b"]
    Workflow(graph).fit(Dataset(DATA)).save(tmp_path / "saved")
    for each in graph, pickle.loads(pickle.dumps(graph)), Workflow.load(tmp_path / "saved"):
        a, b = make_loader(DATA, each).output_schema
        assert (a.tags, a.properties, b.tags) == (tags, properties, set())
        assert load(DATA, each)["a"].to_list() == [1, 2]


def test_later_operators_can_select_by_the_tags():
    graph = ColumnSelector("*") >> ops.TagAsItemID(columns="b")
    assert list(load(DATA, graph[Tags.ITEM_ID])) == ["b"]


def test_a_column_that_becomes_the_target_may_be_absent_from_a_request():
    label = ["b"] >> ops.LambdaOp(lambda b: b > 3) >> ops.AddTags(Tags.TARGET)
    workflow = Workflow(label + ColumnSelector("a")).fit(Dataset(DATA))
    assert make_loader(DATA, workflow).peek()[1].tolist() == [False, True]
    assert list(workflow.transform({"a": 1})) == ["a"]
