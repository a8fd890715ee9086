"""Random logs, and what each method should make of them, by brute force in pandas."""

import numpy as np
import pandas as pd
import pyarrow as pa

from merlin.loader import Dataset
from tests.dataset.reading import read, write

KEYS = ["user", "name", ["user", "shop"], ["name", "shop"]]


def random_log(seed, rows=None):
    """Skewed users, with many ties. `id` is the source's order."""
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(40, 120)) if rows is None else rows
    users = (rng.random(rows) ** 3 * 12).astype(int)
    columns = {
        "id": np.arange(rows),
        "user": users - 3,
        "name": ["a long name, " * (user % 3) + str(user) for user in users],
        "shop": rng.integers(0, 2, rows),
        "item": rng.integers(0, 15, rows),
        "time": rng.integers(-5, 8, rows),
        "click": rng.integers(0, 2, rows),
    }
    return pd.DataFrame(columns)


def in_files(frame, folder, seed=0):
    """The rows in several files, one of them empty, with row groups of several sizes."""
    rng, table = np.random.default_rng(seed), pa.Table.from_pandas(frame, preserve_index=False)
    cuts = [0, 0, *sorted(rng.integers(0, len(frame) + 1, 3)), len(frame)]
    for number in range(len(cuts) - 1):
        part = table[cuts[number] : cuts[number + 1]]
        write(folder / f"{number}.parquet", part, row_group_size=int(rng.integers(5, 40)))
    return Dataset(folder)


def rows_of(data):
    """The rows of a data set or a frame, in an order that does not depend on its own."""
    columns = data.to_dict("list") if isinstance(data, pd.DataFrame) else read(data, 20)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return sorted(rows, key=lambda row: row["id"])


def listed(by):
    return [by] if isinstance(by, str) else list(by)


def with_history(frame, columns, by, length, *, clicks=False, events=None, strict=True, suffix):
    pool = (frame if events is None else events).sort_values(["time", "id"])
    pool = (pool[pool["click"] == 1] if clicks else pool).to_dict("records")

    def counts(event, row):
        if any(event[name] != row[name] for name in listed(by)) or event["time"] > row["time"]:
            return False
        tie_counts = not strict and (events is not None or event["id"] < row["id"])
        return event["time"] < row["time"] or tie_counts

    seen = [[one for one in pool if counts(one, row)][-length:] for row in frame.to_dict("records")]
    lists = {name + suffix: [[one[name] for one in each] for each in seen] for name in columns}
    return frame.assign(**{n: pd.Series(v, frame.index, object) for n, v in lists.items()})


def split_last(frame, n, by):
    groups = frame.sort_values(["time", "id"]).groupby(by)
    is_last = (groups.cumcount(ascending=False) < n) & (groups["id"].transform("size") > n)
    is_last = is_last.reindex(frame.index)
    return frame[~is_last], frame[is_last]


def k_core(frame, columns, k):
    while True:
        common = np.all([frame.groupby(name)["id"].transform("size") >= k for name in columns], 0)
        if common.all():
            return frame
        frame = frame[common]


def sequences(frame, by, min_length=1, max_length=None, gap=None):
    rows = []
    for _, events in frame.sort_values(["time", "id"]).groupby(by):
        sessions = (events["time"].diff() > (np.inf if gap is None else gap)).cumsum()
        for _, session in events.groupby(sessions):
            if len(session) >= min_length:
                row = session.tail(max_length or len(session)).to_dict("list")
                rows.append(row | {name: row[name][0] for name in listed(by)})
    return pd.DataFrame(rows, columns=frame.columns)
