"""One table of requests, through a workflow, a saved one, and a graph with the loader's schema."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, LoaderBase, Schema, Workflow, ops
from tests.workflow.helpers import assert_same, lists, loaded

TEN = dt.datetime(2024, 1, 1, 10)
TOKYO_TEN = 1_704_070_800


@pytest.fixture(params=["workflow", "saved", "graph", "graph with a saved schema"])
def server(request, tmp_path):
    """Gives the `transform` of a graph that was trained on some data."""

    def make(data, graph=None):
        data = data if isinstance(data, Dataset) else Dataset(data)
        graph = ColumnSelector("*") if graph is None else graph
        if request.param == "workflow":
            return Workflow(graph).fit(data).transform
        if request.param == "saved":
            Workflow(graph).fit(data).save(tmp_path / "saved")
            return Workflow.load(tmp_path / "saved").transform
        schema = LoaderBase(data, 1, transforms=graph).input_schema
        if request.param != "graph":
            schema.save(tmp_path / "schema.json")
            schema = Schema.load(tmp_path / "schema.json")
        return lambda rows, **options: graph.transform(rows, schema, **options)

    return make


def times(unit="s", zone=None):
    return {"at": pa.array([TOKYO_TEN], pa.timestamp("s", zone)).cast(pa.timestamp(unit, zone))}


def csv(folder, text, **options):
    (folder / "rows.csv").write_text(text)
    return Dataset(folder / "rows.csv", cache_dir=folder / "cache", **options)


# Histories

LOG = {"user": [1] * 6, "item": [1, 2, 3, 4, 5, 6], "time": list(range(6))}
LONG = [1, 2, 3, 4, 5]


@pytest.mark.parametrize("form", [list, np.array, lambda items: [items], pa.array])
@pytest.mark.parametrize(
    "operator",
    [ops.Padding(3), ops.Padding(4), ops.EmbeddingOperator(np.eye(7), combiner="mean")],
    ids=repr,
)
def test_a_long_history_is_cut_to_what_training_saw(server, operator, form):
    rows, graph = Dataset(LOG).with_history("item", "user", "time", 3), ["item_history"] >> operator
    last = {name: column[5:] for name, column in loaded(rows, graph).items()}
    assert_same(server(rows, graph)({"item_history": form(LONG)}), last)


def test_a_sequence_is_cut_too_after_it_was_written(server, tmp_path):
    log = Dataset(LOG | {"item": list("abcdef")})
    rows = log.sequences("user", "time", max_length=2).to_parquet(tmp_path / "rows")
    answer = server(rows)({"user": [1, 2], "item": [list("abc"), ["d"]], "time": [[1, 2, 3], [4]]})
    assert lists(answer) == {"user": [1, 2], "item": [["b", "c"], ["d"]], "time": [[2, 3], [4]]}


def test_a_history_that_was_padded_in_training_keeps_its_size(server):
    rows = Dataset(LOG).with_history("item", "user", "time", 3)
    padded = Workflow(["item_history"] >> ops.Padding(5)).fit_transform(rows)
    assert lists(server(padded)({"item_history": LONG})) == {"item_history": [LONG]}


def test_other_lists_stay_whole(server):
    assert lists(server({"seen": [[1], [2]]})({"seen": LONG})) == {"seen": [LONG]}


def test_the_histories_of_a_later_data_set_are_cut(tmp_path):
    short, long = (Dataset(LOG).with_history("item", "user", "time", n) for n in (2, 5))
    workflow = Workflow(["item_history"]).fit(short)
    for later in long, long.to_parquet(tmp_path / "long"), Dataset(long.compute()):
        assert_same(loaded(later, workflow), loaded(short, workflow))
    expected = [[], [1], [1, 2], [2, 3], [3, 4], [4, 5]]
    assert lists(loaded(short, workflow)) == {"item_history": expected}


# Examples


@pytest.mark.parametrize(
    ("operator", "served"),
    [
        (ops.NextItem("made"), [1, 2, 3]),
        (ops.MaskItems(0.9, 99, "made"), [1, 2, 3]),
        (ops.RandomCrop(2), [2, 3]),
        (ops.NegativeSampler(range(9), 2, "made"), [1, 2, 3]),
    ],
    ids=repr,
)
def test_examples_are_made_only_on_request(server, operator, served):
    graph, request = ["seen"] >> operator, {"seen": [[1, 2, 3]]}
    serve = server({"seen": [[4, 5, 6]]}, graph)
    assert lists(serve(request)) == lists(graph.transform(request, training=False))
    assert lists(serve(request)) == {"seen": [served]}
    assert list(serve(request, training=True)) == list(graph.transform(request))


@pytest.mark.parametrize("graph", [["a"] >> ops.Clip(0), ColumnSelector("*") >> ops.Clip(0)])
def test_a_samples_weight_may_be_absent(server, graph):
    data = Dataset({"a": np.arange(20.0), "y": [0, 1] * 10}, targets="y")
    serve = server(data.sample({0: 0.5}, by="y", weight="w"), graph)
    assert lists(serve({"a": 1.0})) == {"a": [1]}
    assert lists(serve({"a": 1.0, "w": 2.0})) == {"a": [1], "w": [2]}


# Values


ROWS = {
    "large ids": ({"v": [2**60 + 1, -1]}, {}),
    "a filled null": ({"v": [1, None]}, {"fill_null": 5}),
    "a null among floats": ({"v": [0.5, None]}, {}),
    "a narrower type": ({"v": [0.1, 2.0]}, {"dtypes": {"v": "float32"}}),
    "digits as numbers": ({"v": ["7", "10"]}, {"dtypes": {"v": "int32"}}),
    "strings": ({"v": ["a", None]}, {"fill_null": "?"}),
    "lists": ({"v": [[1, None], None]}, {"fill_null": 5}),
    "times": ({"v": [TEN, TEN.replace(microsecond=1)]}, {}),
    "dates": ({"v": [TEN.date(), dt.date(1969, 1, 1)]}, {}),
}


@pytest.mark.parametrize(("columns", "options"), ROWS.values(), ids=ROWS)
def test_trainings_own_rows_get_what_the_loader_gave(server, columns, options):
    data, table = Dataset(pa.table(columns), **options), pa.table(columns)
    serve, trained = server(data), loaded(data, None)
    for request in columns, table, table.to_pylist():
        assert_same(serve(request), trained)
    assert_same(serve(table.to_pylist()[0]), loaded(data.head(1), None))


def test_nulls_get_the_fill_of_training(server):
    serve = server(Dataset({"n": [1, None], "s": ["a", None]}, fill_null={"n": -1, "s": "?"}))
    assert lists(serve({"n": None, "s": None})) == {"n": [-1], "s": ["?"]}


def test_an_empty_cell_is_a_null(server, tmp_path):
    serve = server(csv(tmp_path, "city,n\nOslo,1\n,2\n", fill_null={"city": "?"}))
    assert lists(serve({"city": "", "n": "3"})) == {"city": ["?"], "n": [3]}


@pytest.mark.parametrize(
    ("data", "value", "message"),
    [
        ({"at": [1]}, float(2**53 + 1), "rounded"),
        ({"at": [1]}, 2**63, "9223372036854775808"),
        ({"at": [1]}, TEN, "got times"),
        (times(), dt.timedelta(1), "duration"),
        ({"at": [dt.timedelta(1)]}, TEN, "timestamp"),
        (times(), TEN.replace(tzinfo=dt.UTC), "no zone in training"),
        (times(), pd.Series([TEN]).dt.tz_localize("UTC"), "no zone in training"),
        (times(zone="UTC"), [TEN, TEN.replace(tzinfo=dt.UTC)], "some have none"),
        (times(zone="Europe/Oslo"), dt.datetime(2024, 10, 27, 2, 30), "ambiguous"),
    ],
)
def test_a_value_of_another_meaning_is_refused(server, data, value, message):
    with pytest.raises(ValueError, match=f"'at'.*{message}"):
        server(data)({"at": value})


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "+09:00"])
def test_a_time_without_a_zone_is_in_that_of_the_column(server, zone):
    serve = server(times("ms", zone), "*" >> ops.TimeParts(["hour", "day"], columns="at"))
    in_utc = (TEN - dt.timedelta(hours=9)).replace(tzinfo=dt.UTC)
    forms = TEN, np.datetime64(TEN), pd.Series([TEN]), TEN.isoformat(), in_utc, in_utc.isoformat()
    for value in forms:
        answer = lists(serve({"at": value}))
        assert answer == {"at": [1000 * TOKYO_TEN], "at_hour": [10], "at_day": [1]}, value
    assert lists(serve({"at": TEN.date()}))["at_hour"] == [0]


@pytest.mark.parametrize("stored", ["s", "ns"])
def test_numpys_times_may_have_any_unit(server, stored):
    serve = server(times(stored, "Asia/Tokyo"), ["at"] >> ops.TimeParts("hour"))
    for unit, hour in {"Y": 0, "M": 0, "D": 0, "h": 10, "m": 10, "us": 10}.items():
        moment = np.datetime64(TEN, unit)
        for value in moment, [moment], np.array([moment]):
            assert lists(serve({"at": value})) == {"at_hour": [hour]}, value
    mixed = [np.datetime64(TEN, "h"), None, np.datetime64(TEN, "s")]
    assert lists(serve({"at": mixed})) == {"at_hour": [10, 24, 10]}


def test_the_times_of_a_later_data_set_are_read_alike(tmp_path):
    workflow, naive = Workflow(["at"]).fit(times("ms", "Asia/Tokyo")), Dataset({"at": [TEN]})
    for later in naive, naive.to_parquet(tmp_path / "naive"), Dataset(times("ms", "UTC")):
        assert lists(loaded(later, workflow)) == {"at": [1000 * TOKYO_TEN]}
    with pytest.raises(ValueError, match=r"'at'.*count 'ms'"):
        workflow.transform(Dataset({"at": [TOKYO_TEN]}))
    with pytest.raises(ValueError, match=r"'at'.*without a zone"):
        Workflow(["at"]).fit(naive).transform(Dataset(times(zone="UTC")))


def test_nanoseconds_are_kept(server):
    moment = pd.Timestamp("2024-01-01 10:00:00.123456789")
    span, kind = pd.Timedelta(123_456_789), pa.timestamp("ns")
    data = times("ns") | {"all": pa.array([[1]], pa.list_(kind)), "span": np.array([1], "m8[ns]")}
    serve, record = server(data), {"at": moment, "all": [moment, None], "span": span}
    for request in record, [record], {name: [value] for name, value in record.items()}:
        expected = {"at": [moment.value], "all": [[moment.value, 0]], "span": [span.value]}
        assert lists(serve(request)) == expected


def test_an_integer_of_another_unit_is_refused(tmp_path):
    Workflow(["at"]).fit(times("us")).save(tmp_path)
    workflow, later = Workflow.load(tmp_path), (TOKYO_TEN + 10**8) * 10**6
    assert lists(workflow.transform({"at": [later, 0, None]})) == {"at": [later, 0, 0]}
    for wrong in later // 10**6, later // 10**3, later * 10**3:
        with pytest.raises(ValueError, match=f"'at'.*count 'us'.*one is {wrong}"):
            workflow.transform({"at": [later, wrong]})


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_are_one_value(server, kind):
    assert lists(server({"key": [b"\xff"]})({"key": kind(b"a\xff")})) == {"key": [b"a\xff"]}


@pytest.mark.parametrize("is_written", [False, True])
def test_nan_is_a_null_if_it_was_one_in_training(server, is_written, tmp_path):
    frame = pd.DataFrame({"user": [1, 1], "time": [1, 2], "x": [1.5, np.nan]})
    frame.to_parquet(tmp_path / "frame.parquet")
    data = Dataset(tmp_path / "frame.parquet" if is_written else frame, fill_null=0.0)
    data = data.with_history("x", "user", "time", 2)
    serve = server(data, ColumnSelector(["x", "x_history"]))
    rows = frame.assign(x_history=[[np.nan], [2.0, np.nan]])
    for request in rows.to_dict("list"), rows.to_dict("records"), {c: rows[c].values for c in rows}:
        assert lists(serve(request)) == {"x": [1.5, 0], "x_history": [[0], [2, 0]]}


def test_nan_stays_where_it_was_a_value(server):
    serve = server(Dataset({"x": [np.nan, None]}, fill_null=0.0))
    np.testing.assert_equal(lists(serve({"x": [np.nan, None]})), {"x": [np.nan, 0]})


# Shapes


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"item": [3, 4], "h": [None, [3]]}, [[], [3]]),
        ({"item": [3, 4], "h": [None, None]}, [[], []]),
        ({"item": [3], "h": [None]}, [[]]),
        ({"item": [3, 4], "h": [None, 5]}, [[0, 5], [0, 5]]),
        ({"item": [3, 4], "h": [5, 6]}, [[5, 6], [5, 6]]),
        ({"item": 3, "h": [None, None]}, [[0, 0]]),
    ],
)
def test_nulls_are_rows_beside_as_many_rows(server, request_, expected):
    assert server({"h": [[1]], "item": [1]})(request_)["h"].to_list() == expected


def test_strings_for_a_split_column_are_never_guessed_at(server, tmp_path):
    serve = server(csv(tmp_path, "g,i\na|b,1\nc,2\n", list_sep={"g": "|"}))
    for g, i, expected in [
        (["a|b", "c"], [1, 2], [["a", "b"], ["c"]]),
        ([["a"], ["c"]], [1, 2], [["a"], ["c"]]),
        ("a|c", [1, 2], [["a", "c"]] * 2),
        (["a", "c"], [1, 2, 3], [["a", "c"]] * 3),
        (["a", "c"], 1, [["a", "c"]]),
    ]:
        assert serve({"g": g, "i": i})["g"].to_list() == expected
    for g, i in (["a", "c"], [1, 2]), (["a|b", "c"], 1):
        with pytest.raises(ValueError, match=r"'g'.*one row as 'a\|b'"):
            serve({"g": g, "i": i})


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_tracing_is_refused():
    torch = pytest.importorskip("torch")
    if not hasattr(torch.jit, "trace"):
        pytest.skip("PyTorch has removed torch.jit.trace")
    graph = ["i"] >> ops.Categorify([5, 6])
    for transform in Workflow(graph).fit({"i": [5]}).transform, graph.transform:

        def codes(ids, transform=transform):
            return torch.as_tensor(transform({"i": ids})["i"].values)

        assert codes(torch.tensor([6])).tolist() == [2]
        with pytest.raises(RuntimeError, match="outside the traced model"):
            torch.jit.trace(codes, torch.tensor([6]))

    workflow = Workflow(graph).fit({"i": [5]})
    rows = Dataset({"i": [5]})
    for use in lambda ids: workflow.decode("i", ids), lambda _: workflow.transform(rows):
        with pytest.raises(RuntimeError, match="outside the traced model"):
            torch.jit.trace(use, torch.tensor([1]))

    class Model(torch.nn.Module):
        forward = staticmethod(codes)

    with pytest.raises(RuntimeError, match=r"to_onnx\(path, model=\)"):
        torch.export.export(Model(), (torch.tensor([6]),), strict=False)
    with pytest.raises(RuntimeError, match="outside the traced model"):
        torch.fx.experimental.proxy_tensor.make_fx(lambda ids: codes(ids))(torch.tensor([6]))


def test_a_float_does_not_pass_for_the_text_of_an_id(tmp_path):
    (path := tmp_path / "ids.csv").write_text("id\n1.10\nv2\n")
    workflow = Workflow(["id"] >> ops.Categorify()).fit(
        Dataset(path, dtypes={"id": str}, cache_dir=tmp_path)
    )
    assert workflow.transform({"id": ["1.10"]})["id"].to_list() == [1]
    with pytest.raises(ValueError, match=r"'id'.*got floats.*Send strings"):
        workflow.transform({"id": [1.1]})
