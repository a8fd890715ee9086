"""What aggregates, labels and as-of joins refuse: leaks, and arguments that cannot be meant."""

import datetime

import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, col, count, ops
from tests.events.logs import random_log

VIEWS, SOON = {"views": count()}, {"soon": col("click").sum()}


@pytest.fixture
def log():
    return Dataset(random_log(0, 100))


@pytest.fixture(params=["direct", "written", "joined"])
def passed_on(request, tmp_path):
    """What is known of rows follows them."""
    return {
        "direct": lambda data: data,
        "written": lambda data: Dataset((data.to_parquet(tmp_path / "a"), tmp_path / "a")[1]),
        "joined": lambda data: Dataset([data.head(9), data]),
    }[request.param]


def test_aggregates_allow_only_the_splits_that_histories_do(log, passed_on):
    rows = passed_on(log.with_aggregates(VIEWS, ["user", "shop"], "time"))
    for leak in (
        lambda: rows.split([0.5, 0.5]),
        lambda: rows.split([0.5, 0.5], by="item"),
        lambda: rows.split_last(1, "user", "id"),
    ):
        with pytest.raises(ValueError, match="'views' holds the events of other rows"):
            leak()
    for parts in rows.split([0.5, 0.5], by="user"), rows.split_last(1, "user", "time"):
        assert sum(part.num_rows for part in parts) == rows.num_rows


def test_naming_the_rows_as_their_own_events_hides_no_leak(log):
    with pytest.raises(ValueError, match="holds the events of other rows"):
        log.with_aggregates(VIEWS, "user", "time", events=log).split([0.5, 0.5])
    rows = log.with_aggregates(VIEWS, "user", "time", events=Dataset(random_log(1)))
    assert rows.split([0.5, 0.5])
    with pytest.raises(ValueError, match="'soon' holds the events of other rows"):
        rows.with_aggregates(SOON, "user", "time", events=log).split([0.5, 0.5])


def test_the_last_rows_cannot_be_held_out_of_labels_that_hold_them(log):
    rows = log.with_labels(SOON, "user", "time", within=2)
    with pytest.raises(ValueError, match=r"'soon' holds.*Use split\(fractions, by='user'\)"):
        rows.split_last(1, "user", "time")


@pytest.mark.parametrize(
    ("thin", "cause"),
    [
        (lambda log: log.split([0.8, 0.2])[0], "split,"),
        (lambda log: log.sample({0: 0.5}, by="click"), "sample"),
        (lambda log: log.split([0.8, 0.2], by="item")[0], r"split\(by=\['item'\]\)"),
        (lambda log: log.split_last(1, "user", "time")[1], "split_last"),
    ],
)
def test_a_share_of_the_events_is_counted_only_on_request(log, passed_on, thin, cause):
    part = passed_on(thin(log))
    with pytest.raises(ValueError, match=f"went through {cause}"):
        part.with_aggregates(VIEWS, "user", "time")
    whole = log.with_aggregates(VIEWS, "user", "time").compute().set_index("id")["views"]
    found = part.with_aggregates(VIEWS, "user", "time", events=log).compute()
    assert found["views"].tolist() == whole[found["id"]].tolist()


def test_whole_keys_and_whole_pasts_can_be_counted(log):
    rest = log.split_last(1, "user", "time")[0]
    for part in rest, log.split([0.8, 0.2], by="user")[0], log.sample(1):
        assert part.with_aggregates(VIEWS, ["user", "shop"], "time").num_rows == part.num_rows
    with pytest.raises(ValueError, match="went through split_last"):
        rest.with_labels(SOON, "user", "time", within=2)


def test_an_earlier_rows_label_is_seen_only_once_it_is_known(log, passed_on):
    rows = passed_on(log.with_labels(SOON, "user", "time", within=2))
    total = {"total": col("soon").sum()}
    for use in (
        lambda lag: rows.with_aggregates(total, "item", "time", lag=lag),
        lambda lag: rows.with_aggregates(VIEWS, "item", "time", lag=lag, where=[("soon", ">", 0)]),
        lambda lag: log.join_asof(rows, "item", "time", lag=lag, suffix="_then"),
    ):
        with pytest.raises(ValueError, match=r"'soon' is a label.*lag="):
            use(1.9)
        assert not any(one.facts.looks_ahead for one in use(2).schema if one.name != "soon")
    with pytest.raises(ValueError, match="'soon' is a label"):
        rows.with_history("soon", "item", "time", 5)


def test_rows_that_a_label_chose_are_events_only_once_it_is_known(log, passed_on):
    chosen = log.with_labels(SOON, "user", "time", within=2).filter([("soon", ">", 0)])
    events = passed_on(Dataset(chosen, columns=["item", "time"]))
    with pytest.raises(ValueError, match="chosen by a label"):
        log.with_aggregates(VIEWS, "item", "time", events=events)
    assert log.with_aggregates(VIEWS, "item", "time", events=events, lag=2).num_rows == 100


@pytest.mark.parametrize("how", ["columns", "targets", "schema", "file"])
def test_a_label_that_the_schema_leaves_out_is_still_one(log, how, tmp_path):
    rows = log.with_labels(SOON, "user", "time", within=2)
    if how == "schema":
        rows.schema = rows.schema.excluding_by_name("soon")
    elif how == "targets":
        rows = Dataset(Dataset(rows, targets="click"))
    else:
        rows.to_parquet(tmp_path / "rows")
        rows = Dataset(tmp_path / "rows" if how == "file" else rows, columns=["user", "time"])
    with pytest.raises(ValueError, match="'soon' is a label"):
        rows.with_aggregates({"total": col("soon").sum()}, "user", "time")
    with pytest.raises(ValueError, match="the row's own 'soon'"):
        rows.with_aggregates({"more": count() + col("soon")}, "user", "time")
    with pytest.raises(ValueError, match="chosen by a label"):
        log.with_aggregates(VIEWS, "user", "time", events=rows.filter(col("soon") > 0))


@pytest.mark.parametrize("key", ["click", "soon"])
def test_no_feature_is_looked_up_by_a_label(log, key):
    rows = Dataset(log, targets="click").with_labels(SOON, "user", "time", within=2)
    other = Dataset({key: [1], "time": [0], "x": [1]})
    for leak in (
        lambda: rows.with_aggregates(VIEWS, ["user", key], "time", lag=2),
        lambda: rows.with_history("x", key, "time", 3, events=other),
        lambda: rows.join_asof(other, key, "time"),
    ):
        with pytest.raises(ValueError, match=f"'{key}' is a target"):
            leak()


def test_a_label_stays_one_through_a_workflow(log):
    rows = log.with_labels(SOON, "user", "time", within=2)
    graph = ["item", "time"] + (["soon"] >> ops.Clip(0, 1) >> ops.Rename(name="any"))
    made = Workflow(graph).fit_transform(rows)
    with pytest.raises(ValueError, match="'any' is a label"):
        made.with_aggregates({"total": col("any").sum()}, "item", "time")


def test_labels_are_no_features_and_earlier_targets_are(log):
    log = Dataset(log, columns=["user", "time"], targets="click")
    rows = log.with_aggregates({"before": col("click").last().fill_null(0)}, "user", "time")
    rows = rows.with_aggregates({"most": col("click").max()}, "user", "time")
    rows = rows.with_labels(SOON, "user", "time", within=2)
    inputs, targets = LoaderBase(Dataset(rows, fill_null=-1), 8).peek()
    assert (list(inputs), list(targets)) == (["user", "time", "before", "most"], ["click", "soon"])
    with pytest.raises(ValueError, match="the row's own 'click'"):
        log.with_aggregates({"lift": col("click") - col("click").mean()}, "user", "time")


def test_a_second_label_does_not_take_dropped_rows_for_no_events(log):
    rows = log.with_labels(SOON, "user", "time", within=4, until=7)
    with pytest.raises(ValueError, match="An earlier with_labels dropped"):
        rows.with_labels(VIEWS, "user", "time", within=1, until=7)
    assert rows.with_labels(VIEWS, "user", "time", within=1, events=log).num_rows == rows.num_rows


def test_windows_over_one_key_share_a_sort_and_are_cached_apart(log, cache):
    def made():
        rows = log
        for window in 1, 2, None:
            rows = rows.with_aggregates({f"n{window}": count()}, "user", "time", window=window)
        return pa.table(rows)

    first = made()
    assert len({tuple(first[name].to_pylist()) for name in ("n1", "n2", "nNone")}) == 3
    assert made() == first
    assert (len(list(cache.glob("*/row_bytes.json"))), len(list(cache.glob("[!.]*")))) == (1, 4)


@pytest.mark.parametrize(
    ("columns", "options", "error", "words"),
    [
        (count(), {}, TypeError, "must be a dict"),
        ({"n": "count"}, {}, TypeError, "'n' must be an expression"),
        ({"n": col("click") + 1}, {}, TypeError, "sums up no events"),
        ({"n": count().sum()}, {}, TypeError, r"count\(\) within"),
        ({"n": col("name").sum()}, {}, TypeError, "sum needs numbers"),
        ({"n": col("clik").sum()}, {}, KeyError, "clik"),
        ({"item": count()}, {}, ValueError, "'item' already"),
        (VIEWS, {"window": 0}, ValueError, "more than 0"),
        (VIEWS, {"window": {}}, TypeError, "a dict of names and lengths"),
        (VIEWS, {"lag": -1}, ValueError, "lag must be finite and not negative"),
        (VIEWS, {"window": "7d"}, TypeError, "window must be a number"),
        (VIEWS, {"window": datetime.timedelta(1)}, TypeError, "holds plain numbers"),
        (VIEWS, {"events": {"user": [1]}}, TypeError, "events must be a Dataset"),
        (VIEWS, {"events": Dataset({"user": [1]})}, KeyError, "time"),
        (VIEWS, {"events": Dataset({"user": ["a"], "time": [1]})}, TypeError, "one type"),
        (VIEWS, {"events": Dataset({"user": [1, None], "time": [1, 2]})}, ValueError, "no value"),
    ],
)
def test_bad_arguments_are_named(log, columns, options, error, words):
    with pytest.raises(error, match=words):
        log.with_aggregates(columns, "user", "time", **options)


def test_an_asof_join_needs_new_columns(log):
    with pytest.raises(ValueError, match=r"'id' already\. Choose another suffix="):
        log.join_asof(log, "user", "time")
    with pytest.raises(ValueError, match="no column to add"):
        log.join_asof(Dataset(log, columns=["user", "time"]), "user", "time")
