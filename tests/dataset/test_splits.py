"""Splits that follow other splits, and splits of rows that have histories."""

from itertools import permutations

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, LoaderBase, Workflow, ops
from tests.dataset.reading import read


def users(dataset, name="user"):
    return set(read(dataset, 1000)[name])


@pytest.fixture
def part():
    ids = range(1000)
    return Dataset({"user": ids, "owner": ids}).split([0.8, 0.2], by="user")[0]


@pytest.fixture
def log(tmp_path):
    pytest.importorskip("duckdb")
    rows = np.arange(60)
    columns = {"user": rows % 5, "shop": rows % 3, "item": rows, "time": rows, "other": -rows}
    return Dataset(columns, cache_dir=tmp_path / "cache")


def test_a_part_is_split_again_in_the_shares_asked_for(part, tmp_path):
    expected = part.split([0.8, 0.2], by="user")[1]
    assert 120 < expected.num_rows < 200
    below, above = (part.filter([("user", test, 500)]) for test in ("<", ">="))
    for same in Dataset(part), Dataset([below, above]):
        assert users(same.split([0.8, 0.2], by="user")[1]) == users(expected)
    assert users(part.split([0.8, 0.2], by="owner")[1]) == users(expected)
    third = Dataset(expected).split([0.5, 0.5], by="user")[0]
    assert 0.35 < third.num_rows / expected.num_rows < 0.65


@pytest.mark.parametrize("kept", [[0], [0, 2], [1]])
def test_the_draws_show_a_split_that_nothing_recorded(kept):
    parts = Dataset({"user": range(1000)}).split([0.4, 0.2, 0.4], by="user")
    copy = Dataset({"id": [user for number in kept for user in users(parts[number])]})
    with pytest.raises(ValueError, match=r"\['id'\] were chosen .* seed=0.* another seed"):
        copy.split([0.8, 0.2], by="id")
    assert 0.1 < copy.split([0.8, 0.2], 1, by="id")[1].num_rows / copy.num_rows < 0.3


def test_a_part_is_split_anew_wherever_it_stands_among_joined_rows(part):
    ids = range(1000, 2000)
    for parts in permutations([part, Dataset({"user": ids, "owner": ids})]):
        _, test = Dataset(parts).split([0.8, 0.2], by="user")
        assert 0.15 < len(users(test) & users(part)) / part.num_rows < 0.25


def test_fresh_keys_are_never_taken_for_a_part():
    for size in 1, 2, 5, 30, 200, 20_000:
        dataset = Dataset({"user": np.arange(size)})
        for seed in range(20):
            assert sum(one.num_rows for one in dataset.split([0.5, 0.5], seed, by="user")) == size


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_whole_float_goes_where_its_integer_goes(dtype):
    ids = np.arange(-500, 500)
    tests = [
        users(Dataset({"user": one, "shop": one % 7}).split([0.8, 0.2], by=["user", "shop"])[1])
        for one in (ids, ids.astype(dtype))
    ]
    assert tests[0] == tests[1]


def test_large_floats_and_fractions_are_keys_too():
    large = np.uint64(2**63) + np.arange(200, dtype=np.uint64) * np.uint64(2**20)
    whole, floats = (Dataset({"user": one}) for one in (large, large.astype(float)))
    assert users(whole.split([0.5, 0.5], by="user")[0]) == users(
        floats.split([0.5, 0.5], by="user")[0]
    )
    fractions = Dataset({"user": pa.array([*np.linspace(0, 1, 198), np.inf, 1e300])})
    assert 70 < fractions.split([0.5, 0.5], by="user")[0].num_rows < 130


LEAKS = {
    "at random": lambda rows: rows.split([0.5, 0.5]),
    "by another key": lambda rows: rows.split([0.5, 0.5], by="shop"),
    "by a finer key": lambda rows: rows.split([0.5, 0.5], by=["user", "shop"]),
    "the last of another key": lambda rows: rows.split_last(1, "shop", "time"),
    "the last by another time": lambda rows: rows.split_last(1, "user", "other"),
}


@pytest.mark.parametrize("split", LEAKS.values(), ids=LEAKS)
def test_a_split_that_would_leak_histories_is_refused(log, split, tmp_path):
    rows = log.with_history("item", "user", "time", 3)
    rows.to_parquet(tmp_path / "out")
    remedy = r"'item_history'.*split_last\(n, 'user', 'time'\), split\(fractions, by='user'\)"
    for same in rows, rows.filter([("time", ">", 3)]), Dataset([rows]), Dataset(tmp_path / "out"):
        with pytest.raises(ValueError, match=remedy):
            split(same)
    assert len(split(log.with_history("item", "user", "time", 3, events=log))) == 2
    assert len(split(Dataset([rows], columns=log.schema.column_names))) == 2


@pytest.mark.parametrize("key", ["user", ["user", "shop"]])
def test_the_splits_that_are_allowed_leak_nothing(log, key):
    rows = log.with_history("item", key, "time", 3)
    for train, test in rows.split([0.5, 0.5], by="user"), rows.split_last(2, "user", "time"):
        seen = {item for history in read(train)["item_history"] for item in history}
        assert seen
        assert users(test, "item")
        assert not seen & users(test, "item")


@pytest.mark.parametrize(
    "operator",
    [
        ops.EmbeddingOperator(np.eye(60), embedding_name="made", combiner="mean"),
        lambda batch: {"made": batch["item_history"].lengths},
    ],
    ids=["pooled", "function"],
)
def test_what_is_made_of_a_history_leaks_as_it_does(log, operator, tmp_path):
    rows = log.with_history("item", "user", "time", 3)
    graph = (ColumnSelector("item_history") >> operator)["made"] + ColumnSelector("user")
    made = Workflow(graph).fit(rows).transform(rows)
    for same in made, made.to_parquet(tmp_path / "out"), Dataset([made, made]):
        with pytest.raises(ValueError, match=r"'made'.*split\(fractions, by='user'\)"):
            same.split([0.5, 0.5])
        assert len(same.split([0.5, 0.5], by="user")) == 2
    assert len(Workflow(["user"]).fit(rows).transform(rows).split([0.5, 0.5])) == 2


def test_joined_rows_leak_if_any_of_them_do(log):
    parts = [log.with_history("item", "user", "time", 3, events=events) for events in (None, log)]
    for either_order in permutations(parts):
        with pytest.raises(ValueError, match="'item_history' holds the events of other rows"):
            Dataset(either_order).split([0.5, 0.5])


def test_sequences_of_histories_leak_as_histories_do(log):
    sessions = log.with_history("item", "user", "time", 3).sequences("user", "time", gap=1)
    with pytest.raises(ValueError, match="'item_history'"):
        sessions.split([0.5, 0.5])
    assert len(log.sequences("user", "time").split([0.5, 0.5])) == 2


def test_the_last_rows_need_the_whole_log_for_their_histories(log):
    rest, last = log.split_last(1, "user", "time")
    for same in last, last.filter([("time", ">", 0)]), Dataset([last]):
        with pytest.raises(ValueError, match=r"with_history first.*events="):
            same.with_history("item", "user", "time", 3)
    rows = read(last.with_history("item", "user", "time", 3, events=log))
    assert rows["item_history"] == [[item - 15, item - 10, item - 5] for item in rows["item"]]
    assert Dataset([rest, last]).with_history("item", "user", "time", 3).num_rows == 60


def test_a_blind_split_of_float_keys_resumes_a_state_of_version_1():
    state = {"version": 1, "fingerprint": "53760cfb29e42810", "seed": 0, "shuffle": True}
    state |= {"drop_last": False, "window_rows": 21333333, "parts_per_chunk": 1, "epoch": 0}
    state |= {"drawn_seed": None, "stages": [[1, 3, 1]], "checksum": "bdd7381c2af3d669"}
    data = Dataset({"user": np.arange(20.0)})
    loader = LoaderBase(data.split([0.5, 0.5], by="user", blind=True)[0], 3, shuffle=True)
    loader.load_state_dict(state)
    assert [batch["user"].to_list() for batch, _ in loader] == [[9, 4, 16], [17, 10, 5], [13]]
