import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector
from merlin.loader.ops import Padding
from tests.graph.running import apply, load, make_loader


def test_a_long_list_does_not_spill_into_the_next_row():
    result = load({"x": [[1, 2, 3, 4, 5, 6], [7], [8]]}, [Padding(3)])
    assert result["x"].to_list() == [[1, 2, 3], [7, 0, 0], [8, 0, 0]]


def test_the_latest_items_can_be_kept_on_the_right():
    result = load({"x": [[5], [1, 2, 3, 4], []]}, [Padding(3, side="left", keep="last")])
    assert result["x"].to_list() == [[0, 0, 5], [2, 3, 4], [0, 0, 0]]


def test_other_columns_pass_through():
    data = {"id": [1], "dense": pa.array([[1, 2, 3]], pa.list_(pa.int8(), 3)), "text": [["a"]]}
    result = load(data, [Padding(2, mask=True)])
    assert {name: column.to_list() for name, column in result.items()} == {
        "id": [1],
        "dense": [[1, 2, 3]],
        "text": [["a", ""]],
        "text__mask": [[True, False]],
    }


def test_the_mask_tells_real_zeros_from_padding_and_nulls():
    result = load({"x": [[0, None]]}, [Padding(3, mask=True)])
    assert result["x__mask"].to_list() == [[True, False, False]]


def test_lists_of_vectors_have_one_mask_entry_a_vector():
    vectors = pa.array([[[1, None]], []], pa.list_(pa.list_(pa.int8(), 2)))
    result = load({"x": vectors}, [Padding(2, -1, mask=True)])
    assert result["x"].to_list() == [[[1, 0], [-1, -1]], [[-1, -1], [-1, -1]]]
    assert result["x__mask"].to_list() == [[True, False], [False, False]]


def test_columns_can_have_their_own_sizes():
    result = load({"a": [[1]], "b": [["x"]]}, [Padding(2, -1, columns="a"), Padding(3, "?")])
    assert (result["a"].to_list(), result["b"].to_list()) == ([[1, -1]], [["x", "?", "?"]])


def test_a_batch_of_only_empty_lists_keeps_the_declared_type():
    result = load({"x": pa.array([[], None], pa.list_(pa.float32()))}, [Padding(1)])["x"]
    assert (result.dtype, result.to_list()) == (np.float32, [[0], [0]])


def test_an_empty_request_takes_the_type_of_the_padding():
    assert apply(Padding(1, "?"), [[]]).to_list() == [["?"]]


def test_an_array_whose_width_varies_is_padded_too():
    def square(batch):
        return {"x": np.ones((batch.num_rows, batch.num_rows), int)}

    graph = ColumnSelector("x") >> square >> Padding(3)
    assert load({"x": [1, 2]}, graph)["x"].to_list() == [[1, 1, 0]] * 2


@pytest.mark.parametrize("value", [-1, 256, 0.5, np.nan, "a"])
def test_a_value_that_does_not_fit_is_refused_up_front(value):
    with pytest.raises(ValueError, match="does not fit column 'x'"):
        make_loader({"x": pa.array([[1]], pa.list_(pa.uint8()))}, [Padding(2, value)])


@pytest.mark.parametrize("arguments", [{"padding_size": 0}, {"side": "top"}, {"keep": "all"}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Padding(**{"padding_size": 2} | arguments)
