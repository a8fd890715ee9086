import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader import Batch, Dataset, Tags, Workflow, ops
from tests.graph.running import apply, load, make_loader, steps_of, with_nulls

PLACES = st.integers(-6, 6)
SEEN = [list(range(10 * row, 10 * row + row % 7)) for row in range(1, 600)]
EVENTS = {"seen": SEEN, "time": [[item + 0.5 for item in row] for row in SEEN], "user": range(599)}


def step(data, graph, **options):
    (only,) = steps_of(make_loader(data, graph, **options))
    return only


@given(st.data(), PLACES, st.none() | PLACES)
def test_a_slice_is_pythons(data, start, end):
    kind, item = data.draw(
        st.sampled_from(
            [
                (pa.int64(), st.none() | st.integers(0, 9)),
                (pa.string(), st.none() | st.text("ab", max_size=2)),
                (pa.list_(pa.int64()), st.lists(st.integers(0, 9), max_size=2)),
            ]
        )
    )
    rows = data.draw(st.lists(st.lists(item, max_size=5), max_size=5))
    wanted = slice(start) if end is None and start > 0 else slice(start, end)
    result = apply(ops.ListSlice(start, end), pa.array(rows, pa.list_(kind)))
    assert with_nulls(result) == [row[wanted] for row in rows]


@pytest.mark.parametrize("ends", [(2,), (-3,), (1, -1), (3, 1), (0, 2**63 - 1)])
def test_lists_of_one_length_stay_dense(ends):
    rows = np.arange(12).reshape(3, 4)
    dataset = Dataset({"x": rows, "vector": rows, "id": [1, 2, 3]})
    dataset.schema["vector"] = dataset.schema["vector"].with_tags(Tags.EMBEDDING)
    result = load(dataset, [ops.ListSlice(*ends)])
    wanted = slice(*ends) if ends[0] > 0 or len(ends) > 1 else slice(ends[0], None)
    np.testing.assert_array_equal(result["x"].values, rows[:, wanted])
    assert result["vector"].shape == (3, 4)


def test_a_crop_is_any_run_equally_often_and_the_same_in_all_lists():
    result = load(EVENTS, [ops.RandomCrop(3)])
    seen = result["seen"].to_list()
    assert result["time"].to_list() == [[item + 0.5 for item in row] for row in seen]
    starts = []
    for whole, part in zip(SEEN, seen, strict=True):
        start = whole.index(part[0]) if part else 0
        assert part == whole[start : start + 3]
        assert len(part) == min(3, len(whole))
        starts += [start] * (len(whole) == 6)
    assert np.bincount(starts) / len(starts) == pytest.approx([0.25] * 4, abs=0.12)


@pytest.mark.parametrize("operator", [ops.RandomCrop(2), ops.MaskItems(0.3, 0, "y")], ids=repr)
def test_draws_differ_by_epoch_and_resume_exactly(operator):
    def lists(loader):
        return [features["seen"].to_list() for features, _ in steps_of(loader)]

    whole, stopped, resumed = (make_loader(EVENTS, [operator], 100) for _ in range(3))
    first = lists(whole)
    assert lists(whole) != first
    next(stopped)
    resumed.load_state_dict(stopped.state_dict())
    assert lists(resumed) == first[1:]


def test_the_next_item_is_the_target_and_is_padded_with_the_lists():
    graph = ["seen", "time"] >> ops.NextItem("next")
    features, target = step(EVENTS, graph)
    assert features["seen"].to_list() == [row[:-1] for row in SEEN]
    assert features["time"].to_list() == [row[:-1] for row in EVENTS["time"]]
    assert target.to_list() == [row[1:] for row in SEEN]
    features, target = step({"seen": [[7, 8, 9]]}, [ops.NextItem("next"), ops.Padding(3)])
    assert (features["seen"].to_list(), target.tolist()) == ([[7, 8, 0]], [[8, 9, -100]])


@pytest.mark.parametrize("probability", [0, 0.4, 1])
def test_masking_hides_a_share_and_at_least_one_item_of_each_row(probability):
    graph = ["seen", "time"] >> ops.MaskItems(probability, {"seen": 1, "time": -1}, "hidden")
    features, target = step(EVENTS, graph)
    whole, hidden = np.concatenate(SEEN), target.values != -100
    np.testing.assert_array_equal(target.values[hidden], whole[hidden])
    np.testing.assert_array_equal(features["seen"].values, np.where(hidden, 1, whole))
    np.testing.assert_array_equal(features["time"].values, np.where(hidden, -1, whole + 0.5))
    assert all(max(row) > 0 for row in target.to_list() if row)
    expected = sum(len(row) * probability + (1 - probability) ** len(row) for row in SEEN if row)
    assert hidden.sum() == pytest.approx(expected, rel=0.08 * (probability == 0.4))


def test_the_one_hidden_item_is_any_of_the_row():
    batch = Batch({"x": np.tile([1, 2, 3], (3000, 1))}, seed=0)
    target = (["x"] >> ops.MaskItems(0, 9, "y")).transform(batch)["y"].values
    assert (target > 0).mean(axis=0) == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize("order", [1, -1])
def test_nulls_and_padding_are_never_targets(order):
    chain = [ops.MaskItems(1, 9, "hidden"), ops.Padding(3)][::order]
    data = {"seen": pa.array([[5, None], []], pa.list_(pa.uint8()))}
    features, target = step(data, chain, batch_size=3, pad_last=True)
    assert features["seen"].to_list() == [[9, 0, 0], [0] * 3, [0] * 3]
    assert target.tolist() == [[5, -100, -100], [-100] * 3, [-100] * 3]


def test_the_domain_has_room_for_the_mask():
    graph = ["seen"] >> ops.Categorify([10, 20]) >> ops.MaskItems(0.2, 3, "hidden")
    assert make_loader(EVENTS, graph).output_schema["seen"].int_domain.max == 3


@pytest.mark.parametrize("maker", [ops.NextItem("y"), ops.MaskItems(0.5, 0, "y")], ids=repr)
def test_a_request_keeps_its_latest_items_unchanged(maker, tmp_path):
    graph = ["seen"] >> ops.RandomCrop(3) >> maker >> ops.Padding(4)
    Workflow(graph).fit(Dataset(EVENTS)).save(tmp_path / "saved")
    workflow, request = Workflow.load(tmp_path / "saved"), {"seen": [[1, 2, 3, 4, 5], [6]]}
    served = {name: column.to_list() for name, column in workflow.transform(request).items()}
    assert served == {"seen": [[3, 4, 5, 0], [6, 0, 0, 0]]}
    assert "y" in workflow.transform(request, training=True)


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ([ops.ListSlice(2, columns="id")], "holds lists"),
        ([ops.Padding(2), ops.ListSlice(2)], "Put ListSlice before Padding"),
        ([ops.RandomCrop(2)], "2 items in 'a' and 1 in 'b'"),
        ([ops.NextItem("y")], "same lengths"),
        ([ops.NextItem("id", columns="a")], "already a column 'id'"),
        ([ops.MaskItems(0.1, 0, "y", columns="b")], "must hold integers"),
        ([ops.MaskItems(0.1, 0, "y", columns="a"), ops.HashBucket(9, columns="y")], "Encode the"),
        ([ops.MaskItems(0.1, 0.5, "y", columns="a")], "does not fit column 'a'"),
        ([ops.MaskItems(0.1, {"b": 0}, "y", columns="a")], "no entry for column 'a'"),
    ],
)
def test_columns_that_do_not_suit_are_refused(chain, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load({"a": [[1, 2]], "b": [["x"]], "id": [1]}, chain)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="length must be at least 1"):
        ops.RandomCrop(0)
    with pytest.raises(ValueError, match="probability"):
        ops.MaskItems(15, 0, "y")
    with pytest.raises(TypeError, match="start must be an integer"):
        ops.ListSlice(0.5)


def test_examples_of_a_request_need_lists_of_the_same_lengths_too():
    workflow = Workflow(["a", "b"] >> ops.NextItem("next")).fit({"a": [[1, 2]], "b": [[3, 4]]})
    with pytest.raises(ValueError, match="must have the same lengths"):
        workflow.transform({"a": [[1, 2]], "b": [[3]]}, training=True)
