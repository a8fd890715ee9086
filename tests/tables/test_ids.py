"""Booleans and whole floats are the ids that the same integers are, for every operator."""

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Vocabulary, Workflow, ops
from tests.graph.running import assert_same, load

OPERATORS = [
    ops.Categorify(),
    ops.Categorify([True, False]),
    ops.HashBucket(1000),
    ops.CountEncoding(),
    ops.TargetEncoding("y", fold_by="row"),
    ops.HashedCross(1000, "cross", columns=["id", "row"]),
]


def rows(ids):
    return Dataset({"id": ids, "row": range(4), "y": [0, 1, 1, 0]}, targets="y")


@pytest.mark.parametrize("operator", OPERATORS, ids=repr)
@pytest.mark.parametrize(
    "ids",
    [[True, None, False, True], np.array([1, np.nan, -0.0, 1]), np.float32([1, np.nan, 0, 1])],
    ids=["bool", "float64", "float32"],
)
def test_they_give_what_integers_give(operator, ids):
    graph = (["id", "row"] if isinstance(operator, ops.HashedCross) else ["id"]) >> operator
    graph = graph["cross"] if isinstance(operator, ops.HashedCross) else graph
    integers, others = rows(pa.array([1, None, 0, 1])), rows(ids)
    workflow = Workflow(graph).fit(others)
    ((name, expected),) = load(integers, Workflow(graph).fit(integers)).items()
    assert_same(load(others, workflow)[name], expected)
    assert_same(workflow.transform({"id": ids, "row": range(4)})[name], expected)


def test_nan_is_not_counted():
    assert list(Vocabulary.count({"id": np.array([7, np.nan, np.nan])}, "id")) == [7]


@pytest.mark.parametrize("operator", OPERATORS[:5], ids=repr)
@pytest.mark.parametrize(
    ("value", "problem"),
    [(0.5, "not whole"), (np.inf, "not whole"), (2.0**53, "rounded"), (np.float32(2**24), "round")],
)
def test_other_floats_are_refused(operator, value, problem):
    data = rows(np.full(4, value))
    with pytest.raises(ValueError, match=f"'id' is float.*{problem}"):
        load(data, Workflow(["id"] >> operator).fit(data))
