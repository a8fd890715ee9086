"""Later operators reach the negatives that a whole batch shares."""

import pickle

import numpy as np
import pytest

from merlin.loader import Dataset, Workflow, ops
from tests.graph.running import make_loader, steps_of

IDS = [70, 80, 90]
ROWS = {"item": IDS * 7}
YEARS = {"neg": [70, 80], "year": [1970, 1980]}


def sampled(ids=IDS):
    return ["item"] >> ops.NegativeSampler(ids, 5, "neg", per_batch=True, log_q=True)


def extras(graph, name="neg", **options):
    loader = make_loader(ROWS, graph, 2, seed=0, **options)
    assert name not in loader.output_schema
    return np.array([features.extras[name] for features, _ in steps_of(loader)])


@pytest.mark.parametrize("pad_last", [False, True])
@pytest.mark.parametrize(
    ("operators", "name"),
    [
        ([ops.Categorify(IDS, columns=["item", "neg"])], "neg"),
        ([ops.HashBucket(1000, columns=["item", "neg"]), ops.Cast({"neg": "int32"})], "neg"),
        ([ops.Cast({"neg": str}), ops.Rename({"neg": "words"})], "words"),
        ([ops.JoinExternal(YEARS, "neg"), ops.FillMissing(-1, columns="year")], "year"),
        ([ops.EmbeddingOperator(np.eye(3), "neg", id_lookup_table=IDS)], "embeddings"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each[0]).__name__,
)
def test_they_get_what_a_column_of_the_same_ids_gets(operators, name, pad_last):
    drawn = extras(graph := sampled(), pad_last=pad_last)
    assert len(np.unique(drawn, axis=0)) > 1
    plain = ["item", "neg"]
    for operator in operators:
        graph, plain = graph >> operator, plain >> operator
    expected = plain.transform({"item": drawn[:, 0], "neg": drawn})[name].to_list()
    assert extras(pickle.loads(pickle.dumps(graph)), name, pad_last=pad_last).tolist() == expected


def test_a_workflow_encodes_them_for_training_only(tmp_path):
    graph = ["item"] >> ops.NegativeSampler(k=50, name="neg", per_batch=True)
    Workflow(graph >> ops.Categorify(shared="item")).fit(Dataset(ROWS)).save(tmp_path)
    workflow = Workflow.load(tmp_path)
    assert set(extras(workflow).ravel()) == {1, 2, 3}
    assert set(workflow.transform({"item": 70}, training=True).extras["neg"]) == {1, 2, 3}
    assert list(workflow.transform({"item": 70}).to_dict()) == ["item"]


def test_a_graph_without_a_loader_gives_them_as_extras_too():
    result = (sampled([80]) >> ops.Cast({"neg": "int8"})).transform({"item": IDS})
    assert (result.extras["neg"].tolist(), result.extras["neg"].dtype) == ([80] * 5, np.int8)


def test_a_function_finds_them_among_the_extras_and_later_operators_still_reach_them():
    def first(batch):
        return {"first": np.full(batch.num_rows, batch.extras["neg"][0])}

    for features, _ in steps_of(make_loader(ROWS, sampled() >> first >> ops.Clip(0, 75), 2)):
        assert list(features) == ["first"]
        assert features["first"][0] == features.extras["neg"][0] <= 75


def test_branches_may_share_or_drop_them():
    both = sampled()
    np.testing.assert_array_equal(extras(both + (both >> ops.AddTags("mine"))), extras(both))
    assert not make_loader(ROWS, both["item"]).peek()[0].extras


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (ops.HashedCross(9, columns=["item", "neg"]), "HashedCross needs 'neg' for each row"),
        (ops.JoinExternal(YEARS, "neg"), "'year' has nulls"),
    ],
    ids=["cross", "nulls"],
)
def test_what_an_extra_cannot_be_is_refused(operator, message):
    with pytest.raises(ValueError, match=message):
        extras(sampled([90]) >> operator)


def test_a_function_finds_them_as_they_were_then_in_a_request_too():
    def first(batch):
        return {"first": np.full(batch.num_rows, batch.extras["neg"][0])}

    workflow = Workflow(sampled([80]) >> first >> ops.Clip(0, 75, columns="neg")).fit(ROWS)
    result = workflow.transform({"item": 70}, training=True)
    assert (result["first"].to_list(), result.extras["neg"][0]) == ([80], 75)
