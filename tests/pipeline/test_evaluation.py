"""Loaders with `training=False`, and negatives that stay the same."""

import numpy as np
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from tests.pipeline.support import on_ranks

SEEN = {"seen": [[5, 6, 7, 8], [9], [6, 5, 9]], "click": [1, 0, 1]}


def examples():
    graph = ["seen"] >> ops.RandomCrop(2) >> ops.NextItem("next")
    return graph >> ops.NegativeSampler(range(20), 3, "others")


@pytest.mark.parametrize("form", ["graph", "workflow", "after a workflow"])
def test_the_graph_runs_as_in_serving_and_keeps_the_targets(form):
    data = Dataset(SEEN, targets="click")
    transforms = {
        "graph": examples(),
        "workflow": Workflow(examples()).fit(data),
        "after a workflow": [
            Workflow(["seen"] >> ops.RandomCrop(3)).fit(data),
            ops.RandomCrop(2),
            ops.NextItem("next"),
        ],
    }[form]
    loader = LoaderBase(data, 3, transforms=transforms, training=False)
    features, click = loader.peek()
    assert loader.output_schema.column_names == ["seen", "click"]
    assert features["seen"].to_list() == [[7, 8], [9], [5, 9]]
    assert click.tolist() == [1, 0, 1]
    assert "next" in LoaderBase(data, 3, transforms=transforms).output_schema


def negatives_by_user(loaders):
    found = {}
    for features, _ in (step for loader in loaders for step in loader):
        rows = zip(features["user"].to_list(), features["others"].to_list(), strict=True)
        found |= {user: tuple(others) for user, others in rows if any(others)}  # Not filler.
    return found


@pytest.mark.parametrize("weights", [None, np.arange(1, 31)])
@pytest.mark.parametrize("users", [np.arange(200), np.arange(200).astype(str)])
def test_fixed_negatives_depend_on_the_row_alone(users, weights, tmp_path):
    seen = [[at % 30, at * 7 % 30] for at in range(200)]
    data = Dataset({"user": users, "seen": seen})
    sampler = ops.NegativeSampler(range(30), 20, "others", weights, replace=False, fixed_by="user")
    workflow = Workflow(["user"] + (["seen"] >> sampler)).fit(data)
    first = negatives_by_user([LoaderBase(data, 200, transforms=workflow)])
    assert len(set(first.values())) == 200
    for user, own in zip(users.tolist(), seen, strict=True):
        assert len(set(first[user]) - set(own)) == 20

    workflow.save(tmp_path / "saved")
    options = {"shuffle": True, "seed": 5, "pad_last": True, "training": False}
    loaders = on_ranks(data, 3, 7, transforms=Workflow.load(tmp_path / "saved"), **options)
    assert negatives_by_user(loaders) == negatives_by_user(loaders) == first
    assert list(workflow.transform({"user": users[:1], "seen": [[1]]})) == ["user", "seen"]


@pytest.mark.parametrize("log_q", [False, True])
@pytest.mark.parametrize("labels", [ops.NextItem("next"), ops.MaskItems(0.5, 99, "next")], ids=repr)
@pytest.mark.parametrize("is_sequences", [False, True])
def test_fixed_negatives_stay_when_the_target_before_them_goes(labels, log_q, is_sequences):
    data = Dataset({"user": [1, 2], "seen": [[0, 1, 2], [3, 4, 5]]})
    if is_sequences:
        data = Dataset({"user": [1, 1, 1, 2, 2, 2], "seen": range(6)}).sequences("user")

    def evaluated(**options):
        sampler = ops.NegativeSampler(
            range(6), 3, "others", log_q=log_q, replace=False, fixed_by="user", **options
        )
        return LoaderBase(data, 2, transforms=["seen"] >> labels >> sampler, training=False)

    features, target = evaluated().peek()
    others = dict(zip(map(min, features["seen"].to_list()), features["others"].values, strict=True))
    assert (sorted(others[0]), sorted(others[3]), target) == ([3, 4, 5], [0, 1, 2], None)
    assert list(features) == ["seen", "others", *["others__log_q", "seen__log_q"] * log_q]
    with pytest.raises(ValueError, match=r"\['next'\], which only training makes"):
        evaluated(columns="next")


def test_fixed_negatives_are_the_same_in_every_release():
    graph = ["item"] >> ops.NegativeSampler(range(1000), 4, "others", fixed_by="user")
    assert graph.transform({"user": [7], "item": [1]})["others"].to_list() == [[65, 287, 943, 316]]


@pytest.mark.parametrize("fixed_by", [None, "user"])
def test_draws_without_replacement_are_those_of_numpy(fixed_by):
    shares, rng = np.array([0.5, 0.3, 0.15, 0.05]), np.random.default_rng(0)
    sampler = ops.NegativeSampler(
        range(4), 2, "others", shares, replace=False, fixed_by=fixed_by, blind=True
    )
    drawn = LoaderBase({"user": range(5000)}, 5000, transforms=[sampler]).peek()[0]["others"].values
    expected = np.array([rng.choice(4, 2, False, shares) for _ in range(5000)])
    assert (drawn[:, 0] != drawn[:, 1]).all()
    assert np.bincount(drawn.ravel()) == pytest.approx(np.bincount(expected.ravel()), abs=150)


def test_a_workflow_learns_the_ids_and_a_batch_can_share_distinct_ones():
    data = Dataset({"item": range(10), "user": range(100, 110)})
    own = ops.NegativeSampler(k=9, name="others", replace=False, fixed_by="user")
    shared = ops.NegativeSampler(k=10, name="shared", replace=False, per_batch=True)
    workflow = Workflow(["item"] >> own).fit(data)
    features, _ = LoaderBase(data, 10, transforms=workflow, training=False).peek()
    assert features["others"].values.sum(1).tolist() == [45 - item for item in range(10)]
    features, _ = LoaderBase(data, 5, transforms=Workflow(["item"] >> shared).fit(data)).peek()
    assert sorted(features.extras["shared"]) == list(range(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 3, "replace": False}, "3 different ids, out of 2"),
        ({"k": 2, "replace": False, "weights": [1, 1, 0]}, "with those that it has drawn"),
        ({"k": 1, "fixed_by": "seen"}, "'seen' holds lists"),
        ({"k": 1, "fixed_by": "item", "per_batch": True}, "pass only one"),
    ],
)
def test_what_cannot_be_drawn_is_an_error(options, message):
    def draw():
        graph = ["item"] >> ops.NegativeSampler(range(3), name="others", **options)
        LoaderBase({"item": [1], "seen": [[1]]}, 1, transforms=graph).peek()

    with pytest.raises((ValueError, TypeError), match=message):
        draw()
