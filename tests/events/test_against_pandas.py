"""Seeded properties: every method, alone and chained, gives what brute force gives."""

import numpy as np
import pandas as pd
import pytest

from merlin.loader import Dataset, Schema
from tests.dataset.reading import read
from tests.events import logs
from tests.events.logs import KEYS, in_files, random_log, rows_of

pytestmark = pytest.mark.usefixtures("tiny_groups", "read_once")
CLICKS = [("click", "=", 1)]


@pytest.mark.parametrize("seed", range(16))
def test_histories(seed, tmp_path):
    frame, by, length = random_log(seed), KEYS[seed % 4], [1, 3, 1000][seed % 3]
    strict, clicks, is_joined = (bool(seed >> bit & 1) for bit in (1, 2, 3))
    other = random_log(seed + 100).astype({"user": "int32", "time": "int8"}) if is_joined else None
    found = in_files(frame, tmp_path / "log", seed).with_history(
        ["id", "name"],
        by,
        "time",
        length,
        where=CLICKS if clicks else None,
        events=in_files(other, tmp_path / "events", seed) if is_joined else None,
        strict=strict,
    )
    options = {"clicks": clicks, "events": other, "strict": strict, "suffix": "_history"}
    assert rows_of(found) == rows_of(
        logs.with_history(frame, ["id", "name"], by, length, **options)
    )


@pytest.mark.parametrize("seed", range(4))
def test_no_strict_history_reaches_its_rows_time(seed):
    events = Dataset(random_log(seed + 100)) if seed % 2 else None
    rows = Dataset(random_log(seed)).with_history("time", KEYS[seed], "time", 5, events=events)
    rows = rows_of(rows)
    assert sum(len(row["time_history"]) for row in rows) > len(rows)
    assert all(time < row["time"] for row in rows for time in row["time_history"])


@pytest.mark.usefixtures("either_sort")
@pytest.mark.parametrize("seed", range(8))
def test_sequences(seed, tmp_path):
    frame, by = random_log(seed), KEYS[seed % 4]
    options = {
        "min_length": [1, 3][seed % 2],
        "max_length": [None, 4][seed // 4],
        "gap": [None, 0, 1][seed % 3],
    }
    found = in_files(frame, tmp_path / "log", seed).sequences(by, "time", **options)
    assert rows_of(found) == rows_of(logs.sequences(frame, by, **options))


@pytest.mark.usefixtures("either_sort")
@pytest.mark.parametrize("seed", range(8))
def test_split_last_keeps_the_order(seed, tmp_path):
    frame, by, n = random_log(seed), KEYS[seed % 4], [1, 2, 11][seed % 3]
    found = in_files(frame, tmp_path / "log", seed).split_last(n, by, "time")
    for part, expected in zip(found, logs.split_last(frame, n, by), strict=True):
        assert read(part) == expected.to_dict("list")


@pytest.mark.parametrize("seed", range(8))
def test_k_core_keeps_the_order(seed, tmp_path):
    frame, k = random_log(seed), 2 + seed // 2
    columns = [["user", "item"], ["name", "item", "time"]][seed % 2]
    found = in_files(frame, tmp_path / "log", seed).k_core(columns, k)
    assert read(found) == logs.k_core(frame, columns, k).to_dict("list")


def step(rng, data, frame, number):
    """One random method, applied to a data set and to the frame that has its rows."""
    by, kind = KEYS[rng.integers(3)], rng.integers(9)
    if kind < 3:
        clicks, suffix = bool(rng.integers(2)), f"_{number}"
        where = CLICKS if clicks else None
        data = data.with_history("id", by, "time", 3, where=where, strict=False, suffix=suffix)
        options = {"clicks": clicks, "strict": False, "suffix": suffix}
        return data, logs.with_history(frame, ["id"], by, 3, **options)
    if kind == 3:
        return data.split_last(1, by, "time")[0], logs.split_last(frame, 1, by)[0]
    if kind == 4:
        return data.k_core(["user", "item"], 2), logs.k_core(frame, ["user", "item"], 2)
    if kind == 5:
        return data.filter([("item", "!=", number)]), frame[frame["item"] != number]
    if kind == 6:
        data = data.sample({0: 0.8}, by="click", weight=f"weight_{number}")
        frame = frame.assign(**{f"weight_{number}": np.where(frame["click"], 1, 1.25)})
    else:
        data = data.split([0.9, 0.1], by=["user", "item"] if kind == 7 else None)[0]
    return data, frame[frame["id"].isin(read(data)["id"])]


@pytest.mark.parametrize("seed", range(12))
def test_chains_break_ties_by_the_original_order(seed, tmp_path):
    rng, frame = np.random.default_rng(seed), random_log(seed, 90)
    data = in_files(frame, tmp_path / "log", seed)
    for number in range(4):
        data, frame = step(rng, data, frame, number)
        data.schema = Schema(one.with_facts(history=None) for one in data.schema)  # Any split.
    assert rows_of(data) == rows_of(frame)
    by = KEYS[seed % 4]
    assert rows_of(data.split_last(2, by, "time")[1]) == rows_of(logs.split_last(frame, 2, by)[1])
    assert rows_of(data.sequences(by, "time")) == rows_of(logs.sequences(frame, by))


def test_ties_in_joined_data_sets_go_by_their_order_and_then_by_their_sources():
    frame = random_log(0, 120)
    parts = [frame[start : start + 40] for start in (0, 40, 80)]
    parts = [logs.with_history(part, ["item"], "shop", 2, suffix="_history") for part in parts]
    first, last = (
        Dataset(part.drop(columns="item_history")).with_history("item", "shop", "time", 2)
        for part in parts[::2]
    )
    joined = Dataset([Dataset([first, Dataset(parts[1])]), last])
    assert rows_of(joined.sequences("user", "time")) == rows_of(
        logs.sequences(pd.concat(parts), "user")
    )
