"""What is kept in the cache, when it is used again, and that its layout never varies."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, col, count
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.events import cached_files, sorting, stopping
from tests.dataset.reading import read, write
from tests.events.logs import in_files, random_log
from tests.processes import dask_client


@pytest.fixture
def sorts(monkeypatch):
    """Grows by one for each part that is sorted."""
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return cached_files.write_groups(*arguments)

    monkeypatch.setattr(sorting, "write_groups", counted)
    return calls


def files_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def histories(log, length=3, **options):
    return log.with_history("item", "user", "time", length, **options)


def test_nothing_is_stored_for_another_length_or_a_filter(cache):
    log = Dataset(random_log(0))
    histories(log, 1)
    stored = files_in(cache)
    assert read(histories(log, 1000).filter([("time", ">", 0)]))["item_history"]
    assert files_in(cache) == stored != {}


def test_calls_with_one_key_share_one_sort(sorts):
    log = Dataset(random_log(0))
    rows = histories(histories(log).filter([("shop", "=", 0)]), suffix="_2")
    rows.split_last(1, "user", "time")[0].sequences("user", "time")
    log.sequences("user", "time")
    assert len(sorts) == 1


def test_those_who_ask_together_sort_once(sorts, tmp_path):
    in_files(random_log(0), tmp_path / "log")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: read(histories(Dataset(tmp_path / "log"))), range(4)))
    assert results == results[:1] * 4
    assert len(sorts) == 1


@pytest.mark.parametrize("place", ["memory", "file"])
def test_one_changed_value_that_the_fingerprint_misses_is_seen(place, tmp_path, sorts):
    def opened(item):
        items = np.arange(1000) % 10
        items[501] = item
        columns = {"user": np.zeros(1000, int), "time": np.arange(1000), "item": items}
        return Dataset(columns if place == "memory" else write(tmp_path / "log.parquet", columns))

    before = opened(1)
    assert read(histories(before, 1), 500)["item_history"][502] == [1]
    histories(before if place == "file" else opened(1))
    assert len(sorts) == 1
    after = opened(2)
    assert contents_of(after).fingerprint() == contents_of(before).fingerprint()
    assert read(histories(after, 1), 500)["item_history"][502] == [2]


def test_filters_that_read_alike_are_not_taken_for_each_other():
    log = Dataset({"user": [1, 1, 1], "time": [1, 2, 3], "item": ["a,b", "a", "c"]})
    for wanted, first in (["a,b", "c"], "a,b"), (["a", "b,c"], None), (["a", "b", "c"], "a"):
        rows = histories(log.filter([("item", "in", wanted)]))
        assert read(rows)["item_history"][-1] == ([first] if first else [])


def test_a_split_by_a_column_that_is_not_read_is_not_taken_for_another():
    """Only the key differs, and its two values have as many rows."""
    rows, seen = np.arange(8), []
    for team in rows % 2, 1 - rows % 2:
        columns = {"user": 0 * rows, "time": rows, "item": rows, "team": team}
        log = Dataset(columns, columns=["user", "time", "item"])
        part = log.split([0.5, 0.5], seed=2, by="team")[0]
        seen.append(read(histories(part))["item"])
    assert sorted(seen) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_failure_leaves_nothing(cache, monkeypatch):
    def write_some(path, *_):
        path.write_bytes(b"PAR1")
        raise OSError("No space left on device")

    log = Dataset(random_log(0))
    with monkeypatch.context() as patch:
        patch.setattr(sorting, "write_groups", write_some)
        with pytest.raises(OSError, match="No space"):
            histories(log)
    assert [path for path in cache.iterdir() if path.is_dir()] == []
    assert histories(log).num_rows == log.num_rows


def test_a_rolling_window_of_text_converts_each_day_once(tmp_path, cache):
    days = [tmp_path / f"{day}.csv" for day in range(3)]
    for day, path in enumerate(days):
        path.write_text(f"user,time,item\n1,{day},{day + 10}\n")
    for window, expected in (days[:2], [10]), (days[1:], [11]):
        rows = histories(Dataset([Dataset(path) for path in window]))
        assert read(rows)["item_history"] == [[], expected]
    assert sum(path.is_dir() for path in (cache.parent / "text").iterdir()) == 3


@pytest.mark.usefixtures("either_sort")
def test_the_order_and_fingerprint_are_frozen(tmp_path):
    """Saved states depend on them, so a change here needs a new version of the state."""
    columns = {"user": range(8), "name": list("abcdefgh"), "time": [0] * 8, "item": range(8)}
    log = Dataset(write(tmp_path / "log.parquet", columns))
    found = [log.with_history("item", by, "time", 2) for by in ("user", "name", ["name", "user"])]
    found += [log.split([0.5, 0.5], by="name")[0], log.sample(0.5)]
    found += [log.sequences("user", "time"), log.k_core("time", 2)]
    assert [(read(one)["user"], contents_of(one).fingerprint()) for one in found] == [
        ([3, 5, 7, 4, 1, 2, 6, 0], "d41eb27a03b3ff45"),
        ([3, 7, 6, 2, 4, 0, 5, 1], "f0754e4e7d7caa21"),
        ([1, 7, 3, 6, 2, 5, 0, 4], "a2df386d7717faa9"),
        ([0, 1, 2, 4, 5, 7], "9c142c45630a3d25"),
        ([1, 2, 4, 5], "f196f14e76155d92"),
        ([3, 5, 7, 4, 1, 2, 6, 0], "5b9730383f37a4da"),
        ([0, 1, 2, 3, 4, 5, 6, 7], "35d408291378d102"),
    ]
    shutil.copy(tmp_path / "log.parquet", tmp_path / "moved.parquet")
    moved = histories(Dataset(tmp_path / "moved.parquet"), 2)
    assert contents_of(moved).fingerprint() == contents_of(found[0]).fingerprint()


def test_the_memory_limit_does_not_change_the_result(tmp_path):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(0, 500, 400_000) for name in ("user", "time", "item")}
    tables = []
    for limit in "64MB", "2GB":
        rows = histories(Dataset(columns, cache_dir=tmp_path / limit), memory_limit=limit)
        source = contents_of(rows).source
        tables.append([source.read(at, list(source.fields)) for at in range(rows.npartitions)])
    assert tables[0] == tables[1]


def test_groups_are_random_samples_of_the_keys():
    rows = 2**18
    log = Dataset({"user": np.arange(rows) // 16, "time": np.arange(rows), "item": np.arange(rows)})
    source = contents_of(histories(log)).source
    means = [source.read(at, ["time"])["time"].to_numpy().mean() for at in range(4)]
    assert np.allclose(means, rows / 2, rtol=0.05)


def test_one_key_that_outgrows_the_memory_limit_spills_and_is_read_in_small_groups():
    rows = 1_500_000
    times = np.random.default_rng(0).permutation(rows)
    log = Dataset({"user": np.zeros(rows, int), "time": times, "item": times * 2})
    source = contents_of(histories(log, 200, memory_limit="64MB")).source
    assert sum(source.group_rows) == rows
    assert max(source.group_rows) * 200 * 8 <= 2**25
    for group in 4, len(source.group_rows) - 1:
        table = source.read(group, ["time", "item_history"])
        expected = 2 * (table["time"].to_numpy()[:, None] + np.arange(-200, 0))
        assert np.array_equal(table["item_history"].chunk(0).values, expected.ravel())


def test_a_long_chain_of_rare_values_is_peeled_at_once():
    links = np.random.default_rng(0).permutation(200_000)
    path = pa.table({"user": links // 2, "item": (links + 1) // 2})
    ring = pa.table({"user": [-1, -1, -2, -2], "item": [-1, -2, -1, -2]})
    assert read(Dataset([path, ring]).k_core(["user", "item"], 2)) == ring.to_pydict()


@pytest.mark.heavy
@pytest.mark.usefixtures("tiny_groups")
def test_a_dask_cluster_gives_the_same_result(tmp_path):
    frame = random_log(0, 200)
    in_files(frame, tmp_path / "log")

    def results(cache_dir, **options):
        found = []
        for source in tmp_path / "log", frame:
            log = Dataset(source, cache_dir=tmp_path / cache_dir).k_core("item", 12, **options)
            rows = histories(log.split_last(1, "name", "time", **options)[0], **options)
            found += [rows, log.sequences("name", "time", **options)]
            rate = {"rate": col("click").sum() / (count() + 1)}
            rated = log.with_aggregates(rate, "item", "time", window=3, **options)
            found += [rated.with_labels({"soon": count()}, "item", "time", within=2, **options)]
        return [(read(one, 50), contents_of(one).fingerprint()) for one in found]

    with dask_client(set_as_default=False) as client:
        on_cluster = results("shared", client=client)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        nulls = write(tmp_path / "nulls.parquet", {"user": [1, None]})
        with pytest.raises(ValueError, match="1 row has no value in 'user'"):
            Dataset(nulls).k_core("user", 1, client=client)
    assert on_cluster == results("own")


def test_parts_of_other_splits_are_not_taken_for_each_other():
    log = Dataset([{"user": [0] * 3, "time": range(at, at + 3)} for at in range(0, 9, 3)])
    rows_by_version = {}
    for seed in range(8):
        for first in range(5):
            part = log.split([first / 9, (4 - first) / 9, 3 / 9, 2 / 9], seed)[2]
            version, rows = repr(contents_of(part).source.version(["time"])), read(part)["time"]
            assert rows_by_version.setdefault(version, rows) == rows


def test_events_that_are_redrawn_are_refused():
    log = Dataset(random_log(0))
    with pytest.raises(ValueError, match="cannot follow sample"):
        histories(log, events=log.sample(0.5, redraw=True))


def test_slices_of_matrices_keep_their_values(tmp_path):
    rows = np.arange(12)
    pairs = pa.FixedSizeListArray.from_arrays(pa.array(rows.repeat(4) + 1), 2)
    table = pa.table(
        {"user": rows % 2, "time": rows, "v": pa.FixedSizeListArray.from_arrays(pairs, 2)}
    )
    log = Dataset(table[4:])
    lists = log.with_history("v", "user", "time", 1).filter([("time", ">", 7)])
    part = log.split([0.5, 0.5])[0].to_parquet(tmp_path / "part")
    for found in map(read, [lists, part, log.to_parquet(tmp_path / "all", shuffle=True)]):
        assert found["v"] == [[[time + 1] * 2] * 2 for time in found["time"]]
    found = read(lists)
    assert found["v_history"] == [[[[time - 1] * 2] * 2] for time in found["time"]]


@pytest.fixture
def ctrl_c():
    """A job that a shell starts in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("tiny_groups", "either_sort", "ctrl_c")
def test_ctrl_c_ends_a_sort_as_an_interrupt_and_leaves_nothing(cache, monkeypatch):
    prepare, calls = sorting._Layout._prepared, []

    def interrupted(layout, table):
        calls.append(len(table))
        if len(calls) == 2:  # DuckDB is running by now.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert stopping._STOP.get().wait(60)
        return prepare(layout, table)

    monkeypatch.setattr(sorting._Layout, "_prepared", interrupted)
    with pytest.raises(KeyboardInterrupt):
        histories(Dataset(random_log(0, 400)), memory_limit="64MB")
    assert len(calls) < 9
    assert not list(cache.rglob("*.parquet")) + list(cache.rglob("*.arrow"))


def test_a_window_holds_each_event_once():
    texts = [f"{row:02000}" for row in range(1000)]
    log = Dataset({"user": [1] * 1000, "time": range(1000), "text": texts})
    rows, before = log.with_history("text", "user", "time", 50), pa.total_allocated_bytes()
    with LoaderBase(rows, 4, shuffle=True) as loader:
        batch, _ = next(iter(loader))
        held = pa.total_allocated_bytes() - before
    assert held < 20e6  # The lists have 100 MB.
    for time, history in zip(batch["time"].to_list(), batch["text_history"].to_list(), strict=True):
        assert history == texts[max(0, time - 50) : time]
