import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch
from tests.graph.running import with_nulls


@pytest.mark.parametrize(
    ("given", "shape", "expected"),
    [
        ([1, None], (2,), [1, None]),
        ([2**63 + 1, 1], (2,), [2**63 + 1, 1]),
        ([[1], [2]], (2, None), [[1], [2]]),
        ([np.array([1]), np.array([2, 3])], (2, None), [[1], [2, 3]]),
        ([["a", None], None], (2, None), [["a", None], []]),
        (np.array([[1], [2]]), (2, 1), [[1], [2]]),
        (np.ma.masked_equal([1, 2], 2), (2,), [1, None]),
        (pa.chunked_array([["a"], [None]]), (2,), ["a", None]),
    ],
)
def test_arrays_and_lists_are_wrapped(given, shape, expected):
    batch = Batch({"x": given})
    assert (batch.num_rows, batch["x"].shape, with_nulls(batch["x"])) == (2, shape, expected)


def test_the_flat_layout_goes_out_and_comes_back():
    flat = Batch({"id": ["a"], "x": [[[1, 2], [3]]]}).to_dict()
    assert {name: array.tolist() for name, array in flat.items()} == {
        "id": ["a"],
        "x__values": [1, 2, 3],
        "x__offsets": [0, 2],
        "x__offsets_1": [0, 2, 3],
    }
    assert {name: each.to_list() for name, each in Batch(flat).items()} == {
        "id": ["a"],
        "x": [[[1, 2], [3]]],
    }


def test_extras_are_not_columns():
    batch = Batch(Batch({"x": [1]}, extras={"note": "kept"}), extras={"more": 2})
    assert (list(batch), batch["note"]) == (["x"], "kept")
    assert list(batch.to_dict()) == ["x", "note", "more"]


def test_a_copy_draws_from_the_same_generator():
    batch = Batch({"x": [1]}, seed=3)
    assert Batch(batch).rng is batch.rng
    assert batch.rng.random() == Batch({}, seed=3).rng.random() != Batch({}, seed=4).rng.random()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "'a' has 1, 'b' has 2"),
        ({"a": [{"b": 1}]}, "In column 'a'"),
        ({"a": [1], "a__values": [1], "a__offsets": [0, 1]}, "given twice"),
        ({0: [1]}, "which are strings"),
        ([1], "maps names"),
    ],
)
def test_a_malformed_batch_is_refused(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batch(columns)


def test_an_unknown_name_gets_a_suggestion():
    batch = Batch({"price": [1]})
    assert "prize" not in batch
    with pytest.raises(KeyError, match="Did you mean 'price'"):
        batch["prize"]
