"""Columns of every type and name come through, and bad input is refused with its remedy."""

import datetime
import decimal
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import ColumnSchema, Dataset, LoaderBase, Tags
from tests.dataset.reading import notes, read, write

VALUES = {
    "bool": pa.array([True, None, False]),
    "uint64": pa.array([2**64 - 1, 0, 2**63], pa.uint64()),
    "float16": pa.array(np.array([1.5, -0.0, np.inf], np.float16)),
    "float64": pa.array([np.nan, -0.0, None]),
    "seconds": pa.array([1, 2**40, None], pa.timestamp("s", "Pacific/Auckland")),
    "duration": pa.array([1, -2, 3], pa.duration("ns")),
    "date": pa.array([1, 2, 3], pa.date32()),
    "decimal": pa.array([decimal.Decimal("1.25"), None, decimal.Decimal(-3)], pa.decimal256(50, 2)),
    "text": pa.array(["é\0", None, ""]),
    "category": pa.array(["a", "b", "a"]).dictionary_encode(),
    "nulls": pa.nulls(3),
    "lists": pa.array([[1, None], None, []]),
    "deep": pa.array([[["a"], []], [None], [["b", "c"]]]),
    "vectors": pa.array([[1, 2], None, [5, 6]], pa.list_(pa.float32(), 2)),
    "struct": pa.array([{"a": 1, "b": "x"}, None, {"a": 3, "b": None}]),
}
LOG = {"user": [1, 1, 1], "time": [3, 1, 2], "item": [9, 7, 8]}


@pytest.mark.usefixtures("either_sort")
@pytest.mark.parametrize("name", VALUES)
def test_values_keep_their_types_and_nulls(name):
    log = Dataset(pa.table({"user": [1, 1, 1], "time": [1, 2, 3], name: VALUES[name]}))
    rows, plain = log.with_history(name, "user", "time", 2), read(log)
    found, sequence = read(rows), read(log.sequences("user", "time"))
    for column in log.schema.column_names[2:]:
        values = plain[column]
        assert repr(found[column]) == repr(values)
        assert repr(found[f"{column}_history"]) == repr([[], values[:1], values[:2]])
        assert repr(sequence[column]) == repr([values])
        assert rows.schema[f"{column}_history"].dtype == log.schema[column].dtype


@pytest.mark.parametrize(
    "times",
    [
        pa.array([2**64 - 1, 0, 2**63], pa.uint64()),
        pa.array([2**63 - 1, -(2**63), 0]),
        pa.array([np.inf, -2.5, -1.5], pa.float32()),
        pa.array([3, -1, 2], pa.timestamp("ms")),
        pa.array([3, -1, 2], pa.date32()),
        pa.array([decimal.Decimal(text) for text in ("10.5", "-1.0", "9.5")]),
    ],
    ids=lambda times: str(times.type),
)
@pytest.mark.usefixtures("either_sort")
def test_any_number_or_time_is_a_time_and_a_key(times):
    log = Dataset(pa.table(LOG | {"time": times}))
    assert read(log.sequences("user", "time"))["item"] == [[7, 8, 9]]
    assert Dataset([log, log]).sequences("time", "item").num_rows == 3


@pytest.mark.usefixtures("either_sort")
def test_names_and_values_are_never_sql():
    by, time, item = 'a"; DROP TABLE t; --', "#1", "A'?$1"
    columns = {
        by: ["'); --"] * 3,
        time: [3, 1, 2],
        item: [9, 7, 8],
        item.lower(): [0, 1, 2],
        "": [1] * 3,
    }
    rows = Dataset(columns).with_history(item, by, time, 5, where=[(by, "=", "'); --")], suffix='"')
    assert read(rows)[f'{item}"'] == [[], [7], [7, 8]]
    assert read(rows)[item.lower()] == [1, 2, 0]


def test_options_carry_over(tmp_path):
    write(tmp_path / "user=1" / "a.parquet", {"time": [1, 2], "item": ["7", None], "label": [1, 0]})
    write(tmp_path / "user=2" / "a.parquet", {"time": [1], "item": [8], "label": [1]})
    options = {"dtypes": {"item": "int16"}, "fill_null": {"item": -1}, "targets": "label"}
    log = Dataset(tmp_path, columns=["item"], **options)
    log.schema["item"] = log.schema["item"].with_tags(Tags.ITEM_ID)
    rows = log.with_history(["item", "label"], "user", "time", 5, events=log, strict=False)
    assert rows.schema.column_names == ["item", "label", "item_history", "label_history"]
    assert rows.schema.select_by_tag(Tags.TARGET).column_names == ["label"]
    assert rows.schema["item_history"].tags >= {Tags.ITEM_ID, Tags.SEQUENCE}
    inputs, _ = LoaderBase(rows.split_last(1, "user", "time")[1], 5).peek()
    assert inputs["item_history"].values.tolist() == [7, -1]
    assert inputs["item_history"].dtype == np.int16


def test_a_declared_shape_carries_over():
    log = Dataset(LOG | {"item": [[1, 2], [3, 4], [5, 6]]})
    log.schema["item"] = ColumnSchema("item", shape=(None, 2))
    rows = log.with_history("item", "user", "time", 1)
    assert rows.schema["item_history"].shape == (None, None, 2)
    assert read(rows)["item_history"] == [[], [[3, 4]], [[5, 6]]]


def test_events_may_have_another_unit_of_time():
    rows = Dataset(pa.table({"user": [1], "time": pa.array([2], pa.timestamp("s"))}))
    times = pa.array([1999, 2000, 2001], pa.timestamp("ms"))
    events = Dataset(pa.table({"user": [1, 1, 1], "time": times, "price": [1, 2, 3]}))
    for strict, expected in (True, [1]), (False, [1, 2]):
        found = rows.with_history("price", "user", "time", 9, events=events, strict=strict)
        assert read(found)["price_history"] == [expected]


@pytest.mark.parametrize("unit", ["s", "ns"])
@pytest.mark.parametrize(
    "gap", [datetime.timedelta(minutes=30), np.timedelta64(30, "m"), pd.Timedelta("30min")]
)
def test_a_gap_is_a_length_of_time(gap, unit):
    times = np.array([0, 1800, 3601], "M8[s]").astype(f"M8[{unit}]")
    log = Dataset(LOG | {"time": times})
    assert read(log.sequences("user", "time", gap=gap))["item"] == [[9, 7], [8]]


def test_no_rows_give_no_rows():
    log, full = Dataset(LOG).head(0), Dataset(LOG)
    results = [
        log.with_history("item", "user", "time", 2, events=full),
        log.with_history("item", "user", "time", 2).sequences("user", "time"),
        *log.split_last(1, "user", "time"),
        *log.split([0.5, 0.5], by="user"),
        log.sample({1: 0.5}, by="user", weight="weight"),
        log.k_core("user", 2),
        full.k_core("user", 10**30),
        full.split_last(10**30, "user", "time")[1],
        full.sequences("user", "time", min_length=4),
    ]
    assert [(one.num_rows, read(one)["item"]) for one in results] == [(0, [])] * len(results)
    for empty in {"events": log}, {"where": [("item", "=", 0)]}:
        rows = full.with_history("item", "user", "time", 10**30, **empty)
        assert read(rows)["item_history"] == [[], [], []]


@pytest.mark.parametrize(
    "method",
    [
        lambda log: log.with_history("item", "user", "time", 2),
        lambda log: Dataset(LOG, dtypes={"time": float}).with_history(
            "item", "user", "time", 2, events=log
        ),
        lambda log: log.sequences("user", "time"),
        lambda log: log.split_last(1, "user", "time"),
        lambda log: log.split([1], by=["user", "time"]),
    ],
)
def test_null_keys_and_times_are_counted_and_the_suggested_filter_works(method):
    columns = {"user": [1, None, None, 1, 1], "time": [1, 2, None, np.nan, 5], "item": range(5)}
    log = Dataset(pa.table(columns))
    with pytest.raises(ValueError, match="3 rows have no value in 'user' or 'time'") as error:
        method(log)
    filters = [("user", "is not", None), ("time", ">=", float("-inf"))]
    assert "filter([('user', 'is not', None), ('time', '>=', float('-inf'))])" in notes(error)
    assert method(log.filter(filters))


def test_k_core_counts_a_columns_nulls():
    with pytest.raises(ValueError, match="2 rows have no value in 'user'"):
        Dataset({"user": [1, None, None], "item": [1, 2, 3]}).k_core(["item", "user"], 1)


def history(log, columns="item", by="user", order_by="time", length=2, **options):
    return log.with_history(columns, by, order_by, length, **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda log: history(log, "items"), "Did you mean 'item'"),
        (lambda log: history(log, by="usr"), "Did you mean 'user'"),
        (lambda log: history(log, by=[]), "by must be a column's name"),
        (lambda log: history(log, by="tags"), "'tags' holds lists"),
        (lambda log: history(log, by="time"), "both in by and order_by"),
        (lambda log: history(log, order_by=None), "order_by must be the name"),
        (lambda log: history(log, order_by="name"), "'name' holds text"),
        (lambda log: history(log, length=0), "length must be at least 1"),
        (lambda log: history(history(log)), "'item_history' already. Choose another suffix"),
        (lambda log: history(log, where="item > 1"), "list of (column, operator, value)"),
        (lambda log: history(log, where=[("item", "=", "x")]), "compares values of type int64"),
        (lambda log: history(log, events=LOG), "events must be a Dataset"),
        (lambda log: history(log, events=Dataset(LOG, dtypes={"user": str})), "both one type"),
        (lambda log: history(log, client="tcp://scheduler"), "dask.distributed.Client"),
        (lambda log: history(log, memory_limit="1MB"), "at least '64MB'"),
        (lambda log: log.sequences("user", "time", gap=-1), "not negative"),
        (lambda log: log.sequences("user", "time", gap=datetime.timedelta(1)), "plain numbers"),
        (lambda log: log.sequences("user", "day", gap=30), "datetime.timedelta"),
        (lambda log: log.sequences("user", "time", min_length=3, max_length=2), "at least 3"),
        (lambda log: log.split_last(0.2, "user", "time"), "n must be an integer"),
        (lambda log: log.k_core("user", 0), "k must be at least 1"),
    ],
)
def test_bad_arguments_are_named(call, words):
    extra = {"name": list("abc"), "tags": [[1], [], [2]], "day": np.zeros(3, "M8[D]")}
    with pytest.raises((TypeError, ValueError, KeyError)) as error:
        call(Dataset(LOG | extra))
    assert words in notes(error)


def test_a_value_that_does_not_fit_names_its_file_and_column(tmp_path):
    log = Dataset(
        write(tmp_path / "log.parquet", LOG | {"item": [1, 2, 300]}), dtypes={"item": "i1"}
    )
    with pytest.raises(ValueError, match="300") as error:
        history(log)
    assert "log.parquet" in notes(error)
    assert "column 'item'" in notes(error)


def test_without_duckdb_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(ImportError, match='pip install "duckdb'):
        history(Dataset(LOG))
