"""Aggregates, labels and as-of joins, against a loop over the rows."""

import datetime
import decimal
import math
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, col, count, ops
from tests.events.logs import KEYS, listed, random_log

pytestmark = pytest.mark.usefixtures("tiny_groups", "read_once")

WILD = [1e300, -1e300, 1e-300, 5e-324, 2.0**53, math.inf, -math.inf, math.nan]


def log_of(seed, rows=None):
    """With ties, nulls, floats of all sizes, and integers whose sums floats would round."""
    table = pa.Table.from_pandas(random_log(seed, rows), preserve_index=False)
    rng, rows = np.random.default_rng(seed + 1000), len(table)
    floats = np.where(rng.random(rows) < 0.1, rng.choice(WILD, rows), rng.normal(size=rows))
    columns = {
        "x": floats,
        "n": rng.integers(-(2**55), 2**55, rows),
        "word": rng.choice(["a", "bb", ""], rows),
    }
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values, mask=rng.random(rows) < 0.25))
    return table


def rows_of(data):
    """As text, so that NaN equals NaN, and floats have the same bits."""
    rows = data if isinstance(data, list) else pa.table(data).to_pylist()
    return [{name: repr(row[name]) for name in sorted(row)} for row in sorted(rows, key=id_of)]


def id_of(row):
    return row["id"]


def exact_sum(values):
    odd = [value for value in values if not math.isfinite(value)]
    return sum(odd) if odd else float(sum(map(Fraction, values)))


def extreme(choose, values):
    numbers = [value for value in values if value == value]
    return choose(numbers) if numbers else values[0] if values else None


def of(name, function):
    return lambda _, seen: function([one[name] for one in seen if one[name] is not None])


def last(values):
    return values[-1] if values else None


PLAIN = {
    "events": (count(), lambda _, seen: len(seen)),
    "words": (col("word").count(), of("word", len)),
    "n_sum": (col("n").sum(), of("n", sum)),
    "n_mean": (col("n").mean(), of("n", lambda v: float(sum(v)) / len(v) if v else None)),
    "n_min": (col("n").min(), of("n", lambda v: extreme(min, v))),
    "x_sum": (col("x").sum(), of("x", exact_sum)),
    "x_mean": (col("x").mean(), of("x", lambda v: exact_sum(v) / len(v) if v else None)),
    "x_min": (col("x").min(), of("x", lambda v: extreme(min, v))),
    "x_max": (col("x").max(), of("x", lambda v: extreme(max, v))),
    "x_last": (col("x").last(), of("x", last)),
    "word_last": (col("word").last(), of("word", last)),
}
COMPOUND = {
    "rate": (
        col("click").sum() / (count() + 1),
        lambda _, seen: sum(one["click"] for one in seen) / (len(seen) + 1),
    ),
    "dear": ((col("item") > 7).sum(), of("item", lambda v: sum(one > 7 for one in v))),
    "change": (
        col("item") - col("item").last(),
        lambda row, seen: row["item"] - seen[-1]["item"] if seen else None,
    ),
}
CASES = PLAIN | COMPOUND
COLUMNS = {name: expression for name, (expression, _) in CASES.items()}


def by_loop(rows, events, by, sees, cases=CASES):
    events = sorted(events.to_pylist(), key=lambda one: (one["time"], one["id"]))
    result = rows.to_pylist()
    for row in result:
        own = [one for one in events if all(one[name] == row[name] for name in listed(by))]
        seen = [one for one in own if sees(row["time"], one)]
        row |= {name: function(row, seen) for name, (_, function) in cases.items()}
    return result


def drawn(seed):
    """The rows, their events, the arguments that say so, and which events count."""
    rng, rows = np.random.default_rng(seed), log_of(seed)
    events = log_of(seed + 500, int(rng.choice([5, 60, 300]))) if seed % 2 else rows
    options = {"by": KEYS[seed // 2 % len(KEYS)], "order_by": "time"}
    options |= {"events": Dataset(events)} if seed % 2 else {}
    options |= [{}, {"where": col("click") == 1}, {"where": [("click", "=", 1)]}][seed % 3]
    return rng, rows, events, options, lambda one: seed % 3 == 0 or one["click"] == 1


@pytest.mark.parametrize("seed", range(12))
def test_aggregates_equal_a_loop(seed):
    rng, rows, events, options, counts = drawn(seed)
    window, lag = [None, 1, 2.5, 4, 9][seed % 5], float(rng.choice([0, 0, 1, 1.5]))

    def sees(time, one):
        return counts(one) and time - lag - (window or math.inf) <= one["time"] < time - lag

    found = Dataset(rows).with_aggregates(COLUMNS, window=window, lag=lag, **options)
    assert rows_of(found) == rows_of(by_loop(rows, events, options["by"], sees))


@pytest.mark.parametrize("seed", [0, 5])
def test_several_windows_give_what_a_call_for_each_would(seed):
    _, rows, _, options, _ = drawn(seed)
    apart, windows = Dataset(rows), {"short": 1, "ever": None, "long": 6}
    together = apart.with_aggregates(COLUMNS, window=windows, lag=1, **options)
    for suffix, window in windows.items():
        columns = {f"{name}_{suffix}": expression for name, expression in COLUMNS.items()}
        apart = apart.with_aggregates(columns, window=window, lag=1, **options)
    assert together.schema == apart.schema
    assert rows_of(together) == rows_of(apart)


@pytest.mark.parametrize("seed", range(6))
def test_labels_equal_a_loop(seed):
    _, rows, events, options, counts = drawn(seed)
    within, until = [1, 2.5, 4][seed // 2], [None, 3, None, 100][seed % 4]
    end = max(events["time"].to_pylist()) if until is None else until
    expected = by_loop(
        rows, events, options["by"], lambda t, one: counts(one) and t < one["time"] <= t + within
    )
    found = Dataset(rows).with_labels(COLUMNS, within=within, until=until, **options)
    assert rows_of(found) == rows_of([row for row in expected if row["time"] + within <= end])
    assert found.schema.select_by_tag("target").column_names == list(COLUMNS)


@pytest.mark.parametrize("seed", range(4))
def test_an_asof_join_equals_a_loop(seed):
    rows, other = log_of(seed), log_of(seed + 500, [7, 200][seed % 2])
    other = other.append_column("tags", pa.array([[1, 2], None, []] * 70)[: len(other)])
    by, tolerance, lag = KEYS[seed], [None, 2][seed // 2], seed % 3
    cases = {
        f"{name}_then": (None, lambda _, seen, name=name: seen[-1][name] if seen else None)
        for name in other.column_names
        if name not in [*listed(by), "time"]
    }

    def sees(time, one):
        return time - lag - (tolerance or math.inf) <= one["time"] < time - lag

    found = Dataset(rows).join_asof(
        Dataset(other), by, "time", tolerance=tolerance, lag=lag, suffix="_then"
    )
    assert rows_of(found) == rows_of(by_loop(rows, other, by, sees, cases))


def features(rows, events):
    for name, by, window in ("a", "user", 3), ("b", "user", None), ("c", ["name", "shop"], 5):
        columns = {name + column: expression for column, expression in COLUMNS.items()}
        rows = rows.with_aggregates(columns, by, "time", window=window, events=events)
    return rows


@pytest.mark.parametrize("now", [-2, 4])
def test_no_feature_changes_with_the_events_at_or_after_its_row(now):
    """The rows at `now` keep only their keys, time and item. Later ones are replaced outright."""
    log, others = log_of(1, 150).to_pylist(), log_of(2, 260).to_pylist()
    kept = ["id", "user", "name", "shop", "time", "item"]
    changed = [row for row in log if row["time"] < now]
    changed += [others.pop() | {one: row[one] for one in kept} for row in log if row["time"] == now]
    changed += [row | {"id": 1000 + row["id"]} for row in others if row["time"] >= now]

    def seen(rows):
        data = Dataset(pa.Table.from_pylist(rows, log_of(1).schema))
        prices = Dataset(data, columns=["user", "time", "x"])
        found = features(data, None).join_asof(prices, "user", "time", suffix="_then")
        table = pa.table(found.filter([("time", "<=", now), ("id", "<", 1000)]))
        return rows_of(table.drop_columns(["x", "n", "word", "click"]))

    before = seen(log)
    assert before == seen(changed)
    assert any(row["time"] == str(now) and row["aevents"] != "0" for row in before)


def test_a_side_table_serves_the_features_of_training(tmp_path):
    """The server has only the events so far, and has dropped those that are too old to matter."""
    log, now = log_of(3, 400), 4
    columns = {name: COLUMNS[name] for name in ("events", "x_sum", "x_mean", "x_max", "rate")}
    window = {"by": "user", "order_by": "time", "window": 5, "lag": 1}
    trained = Dataset(log).with_aggregates(columns, **window).filter([("time", "=", now)])
    trained = pa.table(trained)

    users = np.unique(log["user"])
    recent = Dataset(log, filters=[("time", "<", now), ("time", ">=", now - 6)])
    present = Dataset({"user": users, "time": np.full(len(users), now)})
    table = present.with_aggregates(columns, events=recent, **window).to_parquet(tmp_path / "side")
    join = ["user"] >> ops.JoinExternal(table, "user", columns_ext=list(columns))
    Workflow(join).fit(Dataset(log)).save(tmp_path / "workflow")
    served = Workflow.load(tmp_path / "workflow").transform({"user": trained["user"].to_pylist()})
    assert len(trained) > 20
    for name in columns:
        np.testing.assert_array_equal(served[name].values, trained[name].to_numpy())


@pytest.mark.parametrize("by", [["user"], ["user", "name"]])
def test_a_key_that_a_side_table_lacks_is_served_as_a_new_key_was_trained(by, tmp_path):
    log = Dataset(log_of(3, 60), fill_null={"x": -1.0, "word": "?"})
    columns = {name: COLUMNS[name] for name in ("events", "x_sum", "x_mean", "x_max", "rate")}
    columns |= {"any": count() > 0, "word_last": col("word").last().fill_null("none")}

    def with_features(users):
        rows = Dataset({"user": users, "name": [name] * len(users), "time": [9] * len(users)})
        rows = rows.with_aggregates(columns, by, "time", window={"a": 5}, events=log)
        return rows.join_asof(Dataset(log, columns=[*by, "time", "x"]), by, "time")

    user, name = (log_of(3, 60)[one][0].as_py() for one in ("user", "name"))
    request, table = {"user": [user, 12345], "name": name}, with_features([user])
    trained = LoaderBase(with_features(request["user"]), 2).peek()[0].to_dict()
    order, added = np.argsort(trained["user"] != user), list(trained)[3:]
    join = by >> ops.JoinExternal(table, by, columns_ext=added, name="side")
    Workflow(join).fit(log).save(tmp_path / "workflow")
    for tables in {}, {"side": table.to_parquet(tmp_path / "side")}:
        served = Workflow.load(tmp_path / "workflow", tables=tables).transform(request)
        np.testing.assert_equal(
            {one: served.to_dict()[one] for one in added},
            {one: trained[one][order] for one in added},
        )


def test_a_side_table_makes_up_no_value_that_it_cannot_know():
    log = Dataset({"user": [1], "shop": [5], "time": [0]})
    table = log.with_aggregates({"n": count()}, "user", "time")
    changed = Workflow(["user"] + (["n"] >> ops.Clip(1, 9))).fit_transform(table)
    for side, key, ids, expected in [
        (table, "user", [2, None], [True, False]),
        (table, "shop", [5, 6], [True, False]),
        (changed, "user", [1, 2], [True, False]),
    ]:
        join = [key] >> ops.JoinExternal(side, key, columns_ext="n")
        assert join.transform({key: ids})["n"].valid.tolist() == expected


def sums(values, window, function="sum"):
    log = Dataset({"key": [0] * len(values), "time": np.arange(len(values)), "x": values})
    found = log.with_aggregates({"y": getattr(col("x"), function)()}, "key", "time", window=window)
    return pa.table(found)["y"]


def test_float_sums_are_rounded_once():
    rng = np.random.default_rng(0)
    halfway = [2.0**53, 1, 2.0**-200, -(2.0**53), -1, 2.0**-1074, 1.7e308, -1.7e308, 0.0, 1]
    values = [*halfway, *(rng.normal(size=300) * 2.0 ** rng.integers(-70, 70, 300))]
    expected = [exact_sum(values[max(0, stop - 3) : stop]) for stop in range(len(values))]
    assert sums(values, 3).to_pylist() == expected


def test_a_huge_value_leaves_no_trace():
    values = [1.7e308, 1.7e308, math.inf, math.nan, 0.1, 0.2, 0.0]
    assert sums(values, 2).to_pylist()[2::4] == [math.inf, 0.1 + 0.2]


def test_an_integer_sum_is_exact_or_an_error():
    most = 2**63 - 1
    assert sums([most, 0, -most, -1, 0], 2).to_pylist() == [0, most, most, -most, -most - 1]
    assert sums([most, most, 0], 2, "mean").to_pylist() == [None, 2.0**63, 2.0**63]
    assert sums(np.full(5, 100, np.int8), None).to_pylist() == [0, 100, 200, 300, 400]
    for values in [most, 1, 0], [-most, -2, 0]:
        with pytest.raises(OverflowError, match=r"'y' has col\('x'\).sum\(\).*int64"):
            sums(values, 2)


@pytest.mark.parametrize(
    ("kind", "function", "result"),
    [
        (pa.bool_(), "sum", pa.int64()),
        (pa.bool_(), "max", pa.bool_()),
        (pa.uint8(), "mean", pa.float64()),
        (pa.uint64(), "min", pa.uint64()),
        (pa.float32(), "sum", pa.float32()),
        (pa.duration("ms"), "mean", pa.duration("ms")),
        (pa.timestamp("s", "Asia/Tokyo"), "max", pa.timestamp("s", "Asia/Tokyo")),
    ],
)
def test_an_aggregate_has_the_type_that_suits_its_values(kind, function, result):
    found = sums(pa.array([1, None, 1]).cast(kind), 1, function)
    empty = 0 if function == "sum" else None
    assert found.combine_chunks() == pa.array([empty, 1, empty]).cast(result)


def counts(times, event_times=None, method="with_aggregates", **options):
    def log(times):
        return Dataset({"id": np.arange(len(times)), "key": [0] * len(times), "time": times})

    events = None if event_times is None else log(event_times)
    found = getattr(log(times), method)({"n": count()}, "key", "time", events=events, **options)
    return pa.table(found).sort_by("id")["n"].to_pylist()


HOUR = datetime.timedelta(hours=1)


def test_times_are_compared_across_units_and_zones():
    rows = pa.array([7200, 7201], pa.timestamp("s", "Asia/Tokyo"))
    edges = [3600 * 10**9 - 1, 3600 * 10**9, 7200 * 10**9 - 1, 7200 * 10**9]
    events = pa.array(edges, pa.timestamp("ns", "UTC"))
    assert counts(rows, events, window=HOUR) == [2, 2]
    assert counts(rows, events, lag=np.timedelta64(1, "ns")) == [2, 4]
    until = datetime.datetime(1970, 1, 1, 3, tzinfo=datetime.UTC)
    assert counts(events, rows, "with_labels", within=HOUR, until=until) == [0, 1, 2, 1]
    assert counts(rows, events, "with_labels", within=HOUR, until="1970-01-01T04:00+01:00") == [0]
    with pytest.raises(TypeError, match="with a time zone"):
        counts(rows, method="with_labels", within=HOUR, until=until.replace(tzinfo=None))
    with pytest.raises(TypeError, match="Give both one type"):
        counts(rows, events.cast(pa.timestamp("ns")))


def test_a_days_events_are_seen_only_from_the_next_day():
    days, noons = pa.array([0, 1], pa.date32()), np.array([12, 36, 60], "M8[h]")
    assert counts(noons, days, window=24 * HOUR) == [0, 1, 1]
    with pytest.raises(ValueError, match="whole days"):
        counts(noons, days, lag=6 * HOUR)


def test_a_days_label_waits_for_the_end_of_its_last_day():
    days, times = pa.array([0, 1], pa.date32()), np.array([30, 49], "M8[h]")
    assert counts(days, times, "with_labels", within=24 * HOUR) == [1]
    for until, expected in ("1970-01-03T23:00", [1]), ("1970-01-04", [1, 1]):
        assert counts(days, times, "with_labels", within=24 * HOUR, until=until) == expected


def test_windows_meet_floats_decimals_and_the_ends_of_integers():
    assert counts([-0.5, 0.0, 0.25, 0.5, math.inf], window=0.5) == [0, 1, 1, 2, 0]
    tenths = [decimal.Decimal(one) / 10 for one in (1, 4, 5)]
    assert counts(tenths, window=0.3) == [0, 1, 1]
    ends = [-(2**63), -(2**63) + 1, 2**63 - 2, 2**63 - 1]
    assert counts(ends, window=5) == [0, 1, 0, 1]
    assert counts(ends, window=10**30) == [0, 1, 2, 3]
    assert counts(ends, method="with_labels", within=5, until=2**64) == [1, 0, 1, 0]


def test_a_log_may_be_empty():
    assert counts([1, 2], []) == [0, 0]
    assert counts([], [1, 2]) == counts([], method="with_labels", within=1) == []
    assert counts([1, 2], [], "with_labels", within=1, until=2) == [0]
    with pytest.raises(ValueError, match="Give until="):
        counts([1, 2], [], "with_labels", within=1)
