"""Booleans and whole floats are the ids that the same integers are. Codes are not raw ids."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Vocabulary, Workflow, ops
from tests.graph.running import assert_same, load, with_nulls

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


def test_a_side_table_takes_them_too():
    graph = ["id"] >> ops.JoinExternal({"id": [0, 1], "price": [2.5, 4.0]}, "id")
    assert with_nulls(load({"id": np.array([1, np.nan, 0])}, graph)["price"]) == [4, None, 2.5]


@pytest.mark.parametrize("kind", ["join", "lookup"])
def test_codes_are_looked_up_only_among_codes(kind):
    items = Dataset({"id": [1, 2, 3], "price": [10.0, 20.0, 30.0]})
    codes = ["id"] >> ops.Categorify([3, 1, 2])
    encoded = Workflow(codes + "price").fit_transform(items)

    def prices(table, **options):
        if kind == "join":
            return load({"id": [3]}, codes >> ops.JoinExternal(table, "id", **options))["price"]
        ids = Vocabulary.count(table, "id")
        vectors = table.compute().set_index("id").loc[list(ids)].to_numpy()
        lookup = ops.EmbeddingOperator(vectors, id_lookup_table=ids, **options)
        return load({"id": [3]}, codes >> pickle.loads(pickle.dumps(lookup)))["embeddings"]

    with pytest.raises(ValueError, match=r"'id' holds the codes.*before Categorify"):
        prices(items)
    assert prices(encoded).values.item() == 30
    assert prices(Dataset(encoded.compute()), takes_codes=True).values.item() == 30


@pytest.mark.parametrize("extra", [[], [b"123456789"], [b"a\0"], [b"\xff" * 8]])
def test_short_strings_are_told_from_those_that_begin_alike(extra):
    known = [b"", b"a", b"\0a", b"1234567", b"12345678", b"\xff" * 7, *extra]
    asked = [*known, b"\0", b"a\0", b"123456789", b"1234567\0", b"\xff" * 8, b"\xff" * 9, b"b"]
    table = np.arange(1, len(known) + 1, dtype=np.float32)[:, None]
    lookup = ops.EmbeddingOperator(table, "id", "row", np.array(known, object), unknown_value=0)
    found = Workflow([lookup]).fit(Dataset({"id": asked})).transform({"id": asked})["row"]
    assert found.to_list() == [[known.index(one) + 1 if one in known else 0] for one in asked]
