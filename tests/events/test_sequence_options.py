"""Sequences in the source's order, with constants, and cut into windows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr("merlin.loader.events.sorting._GROUP_ROWS", 16)


@pytest.fixture
def log():
    rng = np.random.default_rng(0)
    user = rng.zipf(1.5, 300) % 40
    return pd.DataFrame({"user": user, "item": np.arange(300), "time": rng.permutation(300)})


def rows_of(dataset, *names, shuffle=True):
    steps = [features for features, _ in LoaderBase(dataset, 7, shuffle)]
    return [row for step in steps for row in zip(*(step[n].to_list() for n in names), strict=True)]


def test_without_times_lists_keep_the_order_of_the_source(log):
    expected = sorted(log.groupby("user")["item"].agg(list).items())
    assert sorted(rows_of(Dataset(log).sequences("user"), "user", "item")) == expected
    sorted_by_time = Dataset(log).with_history("item", "user", "time", 2)
    assert sorted(rows_of(sorted_by_time.sequences("user"), "user", "item")) == expected


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("length", "stride", "least"), [(4, 4, 1), (5, 2, 1), (3, 1, 2), (6, 5, 3)]
)
def test_a_stride_cuts_windows_back_from_the_latest_event(log, length, stride, least, shuffle):
    expected = []
    for user, items in log.sort_values("time").groupby("user")["item"].agg(list).items():
        for end in range(len(items), 0, -stride):
            expected.append((user, items[max(0, end - length) : end]))
            if end <= length:
                break
    data = Dataset(log).sequences(
        "user", "time", min_length=least, max_length=length, stride=stride
    )
    found = rows_of(data, "user", "item", shuffle=shuffle)
    assert sorted(found) == sorted(row for row in expected if len(row[1]) >= least)


def test_windows_that_overlap_are_split_only_by_their_key(log):
    windows = Dataset(log).sequences("user", "time", max_length=4, stride=2)
    with pytest.raises(ValueError, match="by='user'"):
        windows.split([0.5, 0.5])
    assert sum(part.num_rows for part in windows.split([0.5, 0.5], by="user")) == windows.num_rows


def test_windows_that_share_a_constant_are_split_only_by_their_key():
    log = Dataset({"user": [1] * 4, "item": range(4), "churned": [1] * 4})
    log.sequences("user", max_length=2, stride=2).split([0.5, 0.5])
    with pytest.raises(ValueError, match="by='user'"):
        log.sequences("user", max_length=2, stride=2, constants="churned").split([0.5, 0.5])


SAME_AND_OTHER = [
    (3, 4),
    (None, 4),
    (float("nan"), 1.0),
    ("a", "b"),
    (True, None),
    ([1, None], [1, 2]),
    ([1, 2], [1]),
    ([["a"], []], [[], ["a"]]),
]


@pytest.mark.parametrize(("same", "other"), SAME_AND_OTHER, ids=str)
def test_a_constant_stays_one_value_and_must_not_vary(same, other):
    def slates(odd):
        values = [other if at == odd else same for at in range(20)] + [other] * 2
        rows = {"request": [1] * 20 + [2] * 2, "item": range(22), "about": pa.array(values)}
        return Dataset(rows).sequences("request", constants=["about"])

    found = pa.table(slates(None)).sort_by("request")
    assert str(found["about"].to_pylist()) == str([same, other])
    assert found["item"].to_pylist() == [list(range(20)), [20, 21]]
    for odd in 0, 16:  # The second begins a group.
        with pytest.raises(ValueError, match=r"'about' .* varies .*'request': 1"):
            slates(odd)


def test_a_constant_may_differ_between_sessions():
    rows = {"user": [1, 1, 1], "time": [1, 2, 90], "device": ["a", "a", "b"]}
    sessions = Dataset(rows).sequences("user", "time", gap=30, constants="device")
    assert sorted(rows_of(sessions, "device", "time")) == [("a", [1, 2]), ("b", [90])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2}, "needs a max_length"),
        ({"stride": 3, "max_length": 2}, "every event"),
        ({"stride": 0, "max_length": 2}, "stride"),
        ({"gap": 5}, "order_by"),
        ({"constants": ["age"]}, "age"),
    ],
)
def test_bad_arguments_are_named(log, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        Dataset(log).sequences("user", **options)
