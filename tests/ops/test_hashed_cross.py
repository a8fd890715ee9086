import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Workflow, ops
from tests.graph.running import load, make_loader, with_nulls


def cross(data, buckets=2**62):
    return with_nulls(load(data, list(data) >> ops.HashedCross(buckets, "cross"))["cross"])


def test_each_combination_has_its_own_hash_and_buckets_fill_evenly():
    data = dict(zip("ab", np.indices((30, 30)).reshape(2, -1), strict=True))
    assert len(set(cross(data))) == 900
    assert np.bincount(cross(data, 3)) == pytest.approx([300] * 3, abs=45)


def test_buckets_never_change_and_ignore_widths_and_the_order_of_selection():
    city, hour = ["Lima", "Lima", None], pa.array([9, -1, 9], pa.int8())
    assert cross({"city": city, "hour": hour}, 1000) == [980, 903, None]
    assert cross({"hour": [9, -1, 9], "city": city}) == cross({"city": city, "hour": hour})


def test_a_scalar_is_crossed_with_every_item_of_a_list():
    a, b, c = cross({"city": ["Lima", "Lima", "Oslo"], "item": [7, 8, 7]})
    data = {"city": ["Lima", "Pune", "Oslo"], "item": [[7, 8], [], [None, 7]]}
    assert cross(data) == [[a, b], [], [None, c]]
    assert cross({"city": ["Lima"], "item": pa.array([[7, 8]], pa.list_(pa.int8(), 2))}) == [[a, b]]


def test_it_has_a_default_name_and_a_domain_and_is_saved(tmp_path):
    data = {"b": [1], "a": [True]}
    Workflow(["b", "a"] >> ops.HashedCross(50)).fit(Dataset(data)).save(tmp_path / "saved")
    workflow = Workflow.load(tmp_path / "saved")
    assert make_loader(data, workflow).output_schema["b_X_a"].int_domain[:2] == (0, 50)
    assert workflow.transform(data)["b_X_a"].to_list() == cross(data, 50)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1]}, "two or more"),
        ({"a": [1], "b": [0.5]}, "'b' is float64 and has the value 0.5"),
        ({"a": [[1], []], "b": [[], [1]]}, "differ in length"),
    ],
)
def test_columns_that_do_not_suit_are_refused(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cross(data)
