import numpy as np
import pytest

from merlin.loader.ops import EmbeddingOperator, FillMissing, LogOp, Padding, Rename, Stack
from tests.graph.running import apply, load, make_loader, with_nulls

TABLE = np.array([[1.0], [10.0], [100.0]], "float32")


@pytest.mark.parametrize(
    ("values", "value", "expected"),
    [
        ([1.5, None, np.nan], -1, [1.5, -1, -1]),
        ([2**60 + 1, None], 7, [2**60 + 1, 7]),
        ([False, None], True, [False, True]),
        ([["a", None, ""], None], "é", [["a", "é", ""], []]),
        ([b"\xff", None], b"\xfe", [b"\xff", b"\xfe"]),
    ],
)
def test_nulls_and_nans_become_valid_values(values, value, expected):
    assert with_nulls(load({"x": values}, ["x"] >> FillMissing(value))["x"]) == expected


def test_later_operators_work_on_the_filled_value():
    result = load({"x": [None, 0.0]}, ["x"] >> FillMissing(np.e - 1) >> LogOp())
    assert result["x"].to_list() == pytest.approx([1, 0])


def test_a_pooled_lookup_counts_filled_ids_but_not_padding():
    graph = ["x"] >> FillMissing(2) >> Padding(4) >> EmbeddingOperator(TABLE, combiner="mean")
    assert load({"x": [[1, None], []]}, graph)["embeddings"].to_list() == [[55], [0]]


@pytest.mark.parametrize("between", [Rename({"x": "z"}), LogOp(), Stack("z"), lambda batch: batch])
def test_a_padded_column_is_refused(between):
    with pytest.raises(ValueError, match="Put FillMissing before Padding"):
        make_loader({"x": [[1]]}, ["x"] >> Padding(2) >> between >> FillMissing(2))


def test_the_rows_of_pad_last_stay_absent():
    graph = (["x"] >> FillMissing(2) >> EmbeddingOperator(TABLE)) + (["s"] >> FillMissing("?"))
    result = load({"x": [1, None], "s": [None, "a"]}, graph, batch_size=3, pad_last=True)
    assert result["embeddings"].to_list() == [[10], [100], [0]]
    assert (result["x"].to_list(), with_nulls(result["x"])) == ([1, 2, 0], [1, 2, None])
    assert (result["s"].to_list(), with_nulls(result["s"])) == (["?", "a", ""], ["?", "a", None])


@pytest.mark.parametrize(("values", "value"), [([1], 0.5), ([1], "a"), (["a"], 0), ([True], 2)])
def test_a_value_that_does_not_fit_is_refused_up_front(values, value):
    with pytest.raises(ValueError, match="does not fit column 'x'"):
        make_loader({"x": values}, ["x"] >> FillMissing(value))


@pytest.mark.parametrize("value", [0.5, "none"])
def test_a_request_of_only_nulls_takes_the_type_of_the_value(value):
    assert apply(FillMissing(value), [None]).to_list() == [value]


def test_fill_val_is_another_name_for_value():
    assert apply(FillMissing(fill_val=5), [1, None]).to_list() == [1, 5]
    with pytest.raises(TypeError, match="only one"):
        FillMissing(1, fill_val=5)
