"""What the exported graph takes and gives, and where it must be exact."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Workflow, col, count, ops
from tests.export.serving import FAILURES, Exported, onnx, session_of, treat_as_wide

LOG = {
    "user": [1, 1, 1, 2, 2, 2],
    "time": [10, 20, 30, 10, 20, 30],
    "item": [7, 3, 7, 3, 7, 9],
    "price": [2.5, None, 2.5, 8.0, 3.0, 1.0],
    "label": [1, 0, 1, 1, 0, 0],
}


@pytest.fixture(scope="module", params=["narrow", "wide"])
def ranking(request, tmp_path_factory):
    data = Dataset(LOG, targets="label").with_history("item", "user", "time", 2)
    items = ["item", "item_history"] >> ops.Categorify() >> ops.NegativeSampler(k=2, name="others")
    graph = items + (["price"] >> ops.LogOp()) + (["user"] >> ops.Rename(name="who"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "wide":
            treat_as_wide(monkeypatch)
        return Exported(Workflow(graph).fit(data), tmp_path_factory.mktemp("ranking"))


def request(**changes):
    history = {"item_history__values": [9, 3, 7], "item_history__offsets": [0, 3]}
    feeds = {"user": [1], "item": [3, 5], "price": [0.0, np.nan], **history, **changes}
    return {name: np.array(values) for name, values in feeds.items()}


def test_one_user_goes_with_many_candidates(ranking):
    names = [each.name for each in ranking.session.get_outputs()]
    assert names[:3] == ["item__out", "item_history__values__out", "item_history__offsets__out"]
    assert names[3:] == ["price__out", "who"]
    answer = ranking.run(request(item_history__valid=[True, False, True]))
    assert answer["item"].tolist() == [2, 0]
    assert answer["item_history__values"].tolist() == [0, 1, 0, 1]  # Cut to its newest two.
    assert answer["item_history__offsets"].tolist() == [0, 2, 4]
    assert answer["who"].tolist() == [1, 1]
    np.testing.assert_equal(answer["price"], [0, np.nan])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": [1, 2, 3]}, "same number of rows"),
        ({"item_history__offsets": [0, 2]}, "offsets of column 'item_history'"),
        ({"item_history__offsets": [1, 3]}, "offsets of column 'item_history'"),
        ({"item_history__offsets": [0, 2**62, 3]}, "offsets of column 'item_history'"),
        ({"item_history__offsets": np.empty(0, np.int64)}, "Non-zero status"),
        ({"item_history__valid": [True, False]}, "Non-zero status"),
        ({"item__valid": [True, False, True]}, "Non-zero status"),
        ({"item": [3], "price": [0.0], "item__valid": [True, False]}, "as long as its column"),
        ({"item": [3], "price": [0.0], "item__valid": np.ones(0, bool)}, "as long as its column"),
        ({"price": [1.0, -1.0]}, r"Column 'price' .* needs x > -1. Put Clip"),
        ({"user__valid": [False]}, "Column 'user' has nulls, which would pass for data in 'who'"),
    ],
)
def test_a_bad_request_fails_and_says_why(ranking, changes, message):
    with pytest.raises(FAILURES, match=message):
        ranking.session.run(["item__out"], request(**changes))


def test_masks_can_be_inputs_like_any_other(ranking, tmp_path):
    """Java's client refuses a name that is not among these."""
    ranking.workflow.to_onnx(path := tmp_path / "x.onnx", columns="item", require_valid=True)
    session = session_of(path)
    assert [each.name for each in session.get_inputs()] == ["item", "item__valid"]
    feeds = {"item": np.array([3, 3]), "item__valid": np.array([True, False])}
    assert session.run(None, feeds)[0].tolist() == [2, 0]


def test_only_the_inputs_of_the_chosen_columns_are_needed(ranking, tmp_path):
    assert Exported(ranking.workflow, tmp_path, ["item"]).inputs == ["item"]
    with pytest.raises(KeyError, match="itme"):
        ranking.workflow.to_onnx(tmp_path / "x.onnx", columns="itme")
    with pytest.raises(ValueError, match="training=True"):
        ranking.workflow.to_onnx(tmp_path / "x.onnx", columns="others")
    with pytest.raises(ValueError, match="nothing to export"):
        ranking.workflow.to_onnx(tmp_path / "x.onnx", columns=[])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_on_a_boundary_keep_their_bucket_after_a_logarithm(dtype, tmp_path):
    counts = np.arange(3000).astype(dtype) / 7
    logs = ["x"] >> ops.LogOp() >> ops.FillMissing(2) >> ops.Normalize()
    powers = ["x"] >> ops.Compute(y=(col("x") / 99).exp() * 3)
    workflow = Workflow((logs + powers) >> ops.Bucketize(quantiles=3000)).fit({"x": counts})
    answer = Exported(workflow, tmp_path).check({"x": [*counts, None, -0.5, np.inf]})
    assert len(set(answer["x"])) > 2900


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Lord_Howe", "-03:30"])
def test_times_are_read_on_the_clocks_of_their_zone(zone, tmp_path):
    parts = ["year", "quarter", "month", "week", "day", "dayofyear", "weekday", "hour", "second"]
    graph = ["time"] >> ops.TimeParts(parts, unit="s", zone=zone)
    exported = Exported(Workflow(graph).fit({"time": [0]}), tmp_path)
    rng, change = np.random.default_rng(0), 1_711_846_800  # Berlin's clocks went forward.
    times = [*rng.integers(-62 * 10**9, 253 * 10**9, 500), *rng.integers(-(2**32), 2**32, 2000)]
    exported.check({"time": [*map(int, times), change - 1, change, None]})


def test_a_time_in_another_unit_fails(tmp_path):
    times = pa.array([datetime.datetime(2024, 5, 1, 12)], pa.timestamp("ms", "Asia/Tokyo"))
    exported = Exported(Workflow(["at"] >> ops.TimeParts("hour")).fit({"at": times}), tmp_path)
    assert exported.answer({"at": [1_714_564_800_000]})["at_hour"].tolist() == [21]
    with pytest.raises(FAILURES, match="'at' counts 'ms'"):
        exported.answer({"at": [1_714_564_800]})


def test_a_date_is_its_days_since_1970(tmp_path):
    workflow = Workflow(["on"] >> ops.TimeParts("day")).fit({"on": [datetime.date(2024, 5, 9)]})
    assert Exported(workflow, tmp_path).check({"on": [19_852]})["on_day"].tolist() == [9]


def test_what_a_text_file_spelled_as_null_is_null(tmp_path):
    (path := tmp_path / "users.csv").write_text("city,age,size\nOslo,30,1.5\n?,-1,-1\n,40,2\n")
    data = Dataset(path, null_values=["?", "-1"], cache_dir=tmp_path)
    graph = ["city", "age", "size"] >> ops.FillMissing({"city": "none", "age": 35, "size": 9})
    exported = Exported(Workflow(graph).fit(data), tmp_path)
    answer = exported.check({"city": ["", "?", "a"], "age": [-1, 2, 0], "size": [1.0, -1.0, 0.0]})
    assert answer["city"].tolist() == ["none", "none", "a"]
    assert answer["age"].tolist() == [35, 2, 0]


@pytest.mark.parametrize("is_input", [False, True])
def test_a_rows_fold_is_left_out_only_if_the_graph_reads_its_columns(is_input, tmp_path):
    numbers = [0.0, -0.0, 5e-324, -1e-310, 1.5, -3.0, 1e308, np.inf, -np.inf, None, *range(90)]
    rows = {"at": numbers, "item": [1] * 100, "label": np.arange(100.0)}
    graph = ["item"] >> ops.TargetEncoding("label", fold_by="at", kfold=20)
    graph = graph["TE_item_label"] + ["at"] if is_input else graph["TE_item_label"]
    exported = Exported(Workflow(graph).fit(Dataset(rows, targets="label")), tmp_path)
    assert ("at" in exported.inputs) == is_input
    assert (len(set(exported.check(rows)["TE_item_label"])) > 1) == is_input


def test_dense_lists_that_only_training_cuts_are_served_whole(tmp_path):
    rows = {"seen": np.array([[1.0, 2, 3], [2, 5, 11]])}
    cut = ["seen"] >> ops.NextItem("next")
    workflow = Workflow(cut >> ops.NormalizeMinMax(columns="seen")).fit(rows)
    answer = Exported(workflow, tmp_path).check({"seen": [[1.0, 6.0, 11.0]]})
    assert answer["seen"].tolist() == [[0, 0.5, 1]]
    workflow = Workflow(cut >> ops.Normalize([1, 2], [1, 1], columns="seen")).fit(rows)
    for use in lambda: workflow.to_onnx(tmp_path / "other.onnx"), lambda: workflow.transform(rows):
        with pytest.raises(ValueError, match=r"does not match .* shape \(None, 3\)"):
            use()
    joined = cut >> ops.JoinExternal({"seen": [2], "price": [9.0]}, "seen") >> ops.ListSlice(-3)
    answer = Exported(Workflow(joined).fit(rows), tmp_path).check({"seen": [[1.0, 3.0, 2.0]]})
    np.testing.assert_equal(answer["price"], [[np.nan, np.nan, 9]])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_integers_of_any_type_are_divided_exactly(dtype, tmp_path):
    x, y, most = col("x"), col("y"), int(np.iinfo(dtype).max)
    rows = {"x": np.array([most, most, 7], dtype), "y": np.array([2, most, 0], dtype)}
    graph = ["x", "y"] >> ops.Compute(whole=(x // y).fill_null(9), rest=(x % y).fill_null(9))
    answer = Exported(Workflow(graph).fit(rows), tmp_path).run(rows)
    assert answer["whole"].tolist() == [most // 2, 1, 9]
    assert answer["rest"].tolist() == [1, 0, 9]


def test_like_columns_share_their_nodes(tmp_path):
    def nodes(count):
        rows = {f"x{n}": np.float32([n, 2 * n + 1]) for n in range(count)}
        graph = [*rows] >> ops.FillMissing(0) >> ops.LogOp() >> ops.Normalize() >> ops.Stack("x")
        Exported(Workflow(graph).fit(rows), tmp_path).check({name: [3.0, None] for name in rows})
        return len(onnx.load(tmp_path / "workflow.onnx").graph.node)

    assert nodes(12) - nodes(2) <= 2 * 10  # Each is measured and repeated by itself, and no more.


def test_a_side_table_of_aggregates_has_a_key_of_two_columns(tmp_path):
    log, by = Dataset(LOG, cache_dir=tmp_path), ["user", "item"]
    present = Dataset({"user": [1, 1, 2], "item": [7, 3, 9], "time": [99] * 3}, cache_dir=tmp_path)
    table = present.with_aggregates({"share": 1 / (count() + 1)}, by, "time", events=log)
    graph = by >> ops.JoinExternal(table, by, columns_ext="share")
    exported = Exported(Workflow(graph).fit(log), tmp_path)
    answer = exported.answer({"user": [1], "item": [7, 3, 9, 8]})
    assert answer["share"].tolist() == [1 / 3, 1 / 2, 1, 1]
