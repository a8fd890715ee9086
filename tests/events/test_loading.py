"""Each result is an ordinary data set: it shuffles, resumes, resizes, pickles and is written."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, col, count, ops
from tests.dataset.reading import read, values_of
from tests.events.logs import in_files, random_log, rows_of

pytestmark = pytest.mark.usefixtures("tiny_groups", "read_once")


def histories(log):
    return log.with_history(["item", "name"], "user", "time", 4)


METHODS = {
    "with_history": histories,
    "with_events": lambda log: log.with_history("item", "name", "time", 2, events=log.head(50)),
    "with_aggregates": lambda log: histories(log).with_aggregates(
        {"views": count(), "clicks": col("click").sum()}, "user", "time", window=3
    ),
    "with_labels": lambda log: Dataset(
        log.with_labels({"soon": count()}, "item", "time", within=2),
        columns=["id", "soon"],
        targets=[],
    ),
    "join_asof": lambda log: log.join_asof(
        Dataset(log, columns=["item", "time", "name"], fill_null=""), "item", "time", suffix="_then"
    ),
    "sequences": lambda log: log.sequences(["user", "shop"], "time", gap=0),
    "split_last": lambda log: histories(log).split_last(1, "user", "time")[0],
    "split_by": lambda log: log.split([0.8, 0.2], by="item")[0],
    "filter": lambda log: histories(log).filter([("time", "<", 5)]),
    "k_core": lambda log: log.k_core(["user", "item"], 6),
    "sample": lambda log: log.sample({0: 0.5}, by="click", weight="weight"),
    "redraw": lambda log: histories(log).sample(0.5, weight="weight", redraw=True),
    "two_histories": lambda log: histories(log).with_history(
        ["id", "name_history"], "user", "time", 2, suffix="_2"
    ),
    "stored_and_cut": lambda log: Dataset(
        [
            Dataset(pa.table(read(histories(log.head(30))))),
            histories(log.filter([("id", ">", 29)])).sample(0.8),
        ]
    ),
    "join": lambda log: Dataset(
        [log.head(30), log.filter([("id", ">", 29)]).sample(0.5, redraw=True)]
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The log, and a cache that the tests share."""
    folder = tmp_path_factory.mktemp("loading")
    in_files(random_log(1, 110), folder / "log")
    return folder


@pytest.fixture(params=METHODS)
def make(request, folder):
    method = METHODS[request.param]
    return lambda cache_dir=folder / "cache": method(Dataset(folder / "log", cache_dir=cache_dir))


def rows_in(steps):
    return [
        dict(zip(batch, row, strict=True))
        for batch, _ in steps
        for row in zip(*map(values_of, batch.values()), strict=True)
    ]


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def loader(data, batch_size=4, ranks=1, rank=0):
    options = {"global_size": ranks, "global_rank": rank, "buffer_size": 3000}
    return LoaderBase(data, batch_size, shuffle=True, **options)


def test_ranks_share_every_row_once(make):
    data = make()
    seen = [row for rank in range(3) for row in rows_in(loader(data, 4, 3, rank))]
    assert len(seen) == data.num_rows > 30
    assert by_id(seen) == rows_of(data) != seen


def test_a_state_resumes_and_resizes_on_another_machine(make, tmp_path):
    first = loader(make())
    first.set_epoch(2)
    seen = rows_in(next(first) for _ in range(3))
    state = json.dumps(first.state_dict())
    rest = rows_in(next(first) for _ in range(len(first) - 3))

    data = make(cache_dir=tmp_path / "another")
    resumed = loader(data)
    resumed.load_state_dict(json.loads(state))
    assert rows_in(resumed) == rest

    resized = [loader(data, 5, 2, rank) for rank in range(2)]
    for each in resized:
        each.load_state_dict(json.loads(state))
    assert by_id([row for each in resized for row in rows_in(each)]) == by_id(rest)
    assert len({repr(row["id"]) for row in seen + rest}) == data.num_rows


def test_pickles_and_parquet_hold_the_same_rows(make, tmp_path):
    data = make()
    assert rows_in(loader(pickle.loads(pickle.dumps(data)))) == rows_in(loader(data))
    written = data.to_parquet(tmp_path / "out")
    assert rows_of(written) == rows_of(Dataset(tmp_path / "out")) == rows_of(data)


def test_a_state_does_not_fit_other_histories():
    log = Dataset(random_log(0))
    state = loader(log.with_history("item", "user", "time", 2)).state_dict()
    with pytest.raises(ValueError, match="data"):
        loader(log.with_history("item", "user", "time", 2, strict=False)).load_state_dict(state)


@pytest.mark.parametrize("cache", [None, "memory"])
def test_redraw_gives_each_shuffled_epoch_other_rows_and_as_many(cache):
    log = Dataset({"id": range(400), "label": np.arange(400) % 4 == 0}, cache=cache)
    data = log.sample({False: 0.2}, by="label", weight="weight", redraw=True)
    shuffled, in_order = loader(data, 32), LoaderBase(data, 32)
    epochs = [by_id(rows_in(shuffled)) for _ in range(30)]
    assert epochs[0] == rows_of(data) == rows_in(in_order) == rows_in(in_order)
    assert len(set(map(repr, epochs))) == 30
    for rows in epochs:
        assert sorted(row["weight"] for row in rows) == [1] * 100 + [5] * 60
    assert len({row["id"] for rows in epochs for row in rows}) > 395


def test_without_redraw_every_epoch_has_the_same_rows():
    shuffled = loader(Dataset({"id": range(400)}).sample(0.2), 32)
    assert by_id(rows_in(shuffled)) == by_id(rows_in(shuffled))


@pytest.mark.parametrize("has_nulls", [False, True])
def test_histories_are_padded_and_cast_as_stored_lists_are(has_nulls, tmp_path):
    items = [None if has_nulls and row % 5 == 0 else row for row in range(90)]
    log = Dataset({"id": range(90), "user": [1, 2, 3] * 30, "item": items}, fill_null=-1)
    rows = log.with_history("item", "user", "id", 4)
    rows.schema["item_history"] = rows.schema["item_history"].with_dtype("int16")
    graph = ["id"] + (["item_history"] >> ops.Padding(3))
    found, expected = (
        by_id(rows_in(LoaderBase(one, 7, shuffle=True, buffer_size=900, transforms=graph)))
        for one in (rows, rows.to_parquet(tmp_path / "out"))
    )
    assert found == expected
    assert found[-1]["item_history"] == [None if has_nulls else 80, 83, 86]
