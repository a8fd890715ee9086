import datetime

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Workflow, ops

NOON = datetime.datetime(2024, 5, 1, 12)
ITEMS = {
    "item": [7, 8],
    "price": np.float32([1, 3]),
    "stock": np.int32([4, 5]),
    "brand": ["a", "b"],
    "sizes": [[1], [2, 3]],
    "added": pa.array([NOON, NOON], pa.timestamp("ms")),
}


@pytest.fixture
def saved(tmp_path):
    table = Dataset(ITEMS, fill_null={"stock": -1})
    graph = [
        ops.JoinExternal(table, "item", name="items"),
        ops.JoinExternal(
            table, "seen", on_ext="item", columns_ext="price", prefix="seen_", name="items"
        ),
        ops.JoinExternal({"item": [7], "rank": [1.0]}, "item", name="ranks"),
        ops.NormalizeMinMax(columns="price"),
        ops.Categorify(columns="brand"),
        ops.TimeParts("hour", columns="added"),
    ]
    Workflow(graph).fit({"item": [7, 8, 7], "seen": [[8], [], [7]]}).save(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_fresh_table_goes_through_what_was_learned(saved, tmp_path):
    fresh = {
        "other": [0, 0],
        "added": pa.array([NOON.replace(hour=5), NOON], pa.timestamp("us")),
        "sizes": [[], [9]],
        "brand": ["b", "new"],
        "stock": [6, None],
        "price": [5, 2],
        "item": np.int32([9, 7]),
    }
    workflow = Workflow.load(saved, tables={"items": fresh})
    assert workflow.output_schema == Workflow.load(saved).output_schema
    workflow.save(tmp_path / "again")
    for each in workflow, Workflow.load(tmp_path / "again"):
        answer = each.transform({"item": [9, 7, 8], "seen": [9]})
        np.testing.assert_equal(answer["price"].values, [2, 0.5, np.nan])
        assert answer["stock"].values.tolist() == [6, -1, -1]
        assert answer["brand"].values.tolist() == [2, 0, 0]
        assert answer["added_hour"].values.tolist() == [5, 12, 24]
        assert answer["sizes"].to_list() == [[], [9], []]
        assert answer["seen_price"].to_list() == [[5]] * 3
        assert answer["rank"].values[1] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": None}, r"lacks the columns \['price'\]"),
        ({"price": ["1", "2"]}, "'price' holds text, but in the saved table it holds numbers"),
        ({"item": ["7", "8"]}, "'item' holds text"),
        ({"sizes": [1, 2]}, "it holds lists of numbers"),
        ({"added": [1, 2]}, "it holds times"),
        ({"stock": [1.5, 2]}, "stock"),
        ({"stock": [2**40, 2]}, "stock"),
        ({"item": [7, 7]}, "the id 7 twice"),
    ],
)
def test_a_table_that_differs_from_the_saved_one_is_refused(saved, change, message):
    fresh = {name: column for name, column in (ITEMS | change).items() if column is not None}
    with pytest.raises(ValueError, match=message) as raised:
        Workflow.load(saved, tables={"items": fresh})
    assert "In the new side table 'items'." in raised.value.__notes__


def test_codes_do_not_pass_for_raw_ids(saved):
    coded = Workflow([ops.Categorify(columns="item")]).fit_transform(ITEMS)
    with pytest.raises(ValueError, match="'item' holds the codes of Categorify"):
        Workflow.load(saved, tables={"items": coded})


def test_an_empty_table_or_an_unknown_name_is_refused(saved):
    with pytest.raises(ValueError, match="no rows"):
        Workflow.load(saved, tables={"items": pa.table(ITEMS)[:0]})
    with pytest.raises(ValueError, match=r"no side table 'item', only \['items', 'ranks'\]"):
        Workflow.load(saved, tables={"item": ITEMS})
    with pytest.raises(TypeError, match="maps the name="):
        Workflow.load(saved, tables=pa.table(ITEMS))
