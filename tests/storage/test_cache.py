import errno
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.storage import cache
from merlin.loader.storage.cache import convert_once
from merlin.loader.storage.file import File
from merlin.loader.storage.range_cache import RangeCache
from merlin.loader.storage.room import Cache
from tests.dataset.reading import read
from tests.storage.killing import dies_at, forked


def once(cache_dir, text, key=None, before=lambda: None):
    def build(folder):
        before()
        (folder / "result").write_text(text)

    return convert_once("text", key, build, cache_dir) / "result"


def entries(folder):
    return sorted(folder.glob("*/[!.]*-*-*"))


def test_of_several_that_start_together_one_builds(tmp_path):
    start, builds = threading.Barrier(4), []

    def ask(_):
        start.wait()
        return once(tmp_path, "whole", before=lambda: builds.append(1)).read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_after_a_kill_at_any_point_the_next_start_has_the_entry_and_no_remains(tmp_path):
    for number in range(100):
        if not dies_at(number, partial(once, tmp_path, "whole", number)):
            break
        assert once(tmp_path, "whole", number).read_text() == "whole"
    assert 5 < number < 99
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("number", [None, errno.ENOSYS, errno.ENOLCK])
def test_without_shared_locks_each_builds_and_the_first_result_is_kept(
    tmp_path, monkeypatch, number
):
    def flock(*_):
        if number:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with ThreadPoolExecutor(1) as pool:
        overtaken = once(
            tmp_path, "second", before=lambda: pool.submit(once, tmp_path, "first").result()
        )
    assert overtaken.read_text() == "first"
    assert os.listdir(tmp_path / "text") == [overtaken.parent.name]


def flip_a_bit(path):
    """And hide it, as far as a program can."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def open_text(folder):
    return read(Dataset(folder / "log", cache_dir=folder / "cache"))


def open_events(folder):
    log = Dataset(folder / "log.parquet", cache_dir=folder / "cache").k_core("user", 2)
    return read(log.with_history("item", "user", "time", 2)), read(log.sequences("user", "time"))


def open_table(folder):
    lookup = EmbeddingOperator.from_file(
        folder / "v.parquet", mmap=True, cache_dir=folder / "cache"
    )
    return (["id"] >> lookup).transform({"id": [0, 30]})["embeddings"].to_list()


@pytest.mark.parametrize("damage", [os.remove, partial(os.truncate, length=0), flip_a_bit])
@pytest.mark.parametrize("use", [open_text, open_events, open_table])
def test_whichever_file_of_an_entry_is_damaged_the_rows_are_right(
    use, damage, tmp_path, monkeypatch
):
    if use is open_events:
        pytest.importorskip("duckdb")
    monkeypatch.setattr("merlin.loader.events.sorting._PART_ROWS", 5)
    (tmp_path / "log").mkdir()
    for name in "ab":
        (tmp_path / "log" / f"{name}.csv").write_text(f"x,y\n1,{name}\n2,{name}\n")
    log = {"user": np.arange(9) // 2, "time": np.arange(9), "item": np.arange(9) + 10}
    pq.write_table(pa.table(log), tmp_path / "log.parquet")
    table = {"id": [30, 2, 1, 0], "v": [[30.0], [2.0], [1.0], [0.0]]}
    pq.write_table(pa.table(table), tmp_path / "v.parquet")
    expected = use(tmp_path)
    paths = list(tmp_path.glob("cache/*/*/[!.]*"))
    assert len(paths) > 2
    for path in paths:
        damage(path)
        assert use(tmp_path) == expected


def test_a_start_reads_only_the_files_that_have_been_touched_and_those_once(tmp_path, monkeypatch):
    path, checked, check = once(tmp_path, "first"), [], cache.open_checked
    monkeypatch.setattr(cache, "open_checked", lambda *a: checked.append(a) or check(*a))
    assert (once(tmp_path, "second").read_text(), checked) == ("first", [])
    os.utime(path)
    for _ in range(2):
        assert (once(tmp_path, "second").read_text(), len(checked)) == ("first", 1)


def test_a_new_version_replaces_all_but_one_earlier_and_those_in_use(tmp_path):
    pytest.importorskip("duckdb")

    def day(number):
        (tmp_path / "a.csv").write_text(f"user,time\n{number},1\n")
        log = Dataset(tmp_path / "a.csv", cache_dir=tmp_path / "cache")
        return log, log.sequences("user", "time")

    first = pickle.loads(pickle.dumps(day(0)))
    for number in range(1, 5):
        day(number)
    assert [read(one)["user"] for one in first] == [[0], [0]]
    assert len(entries(tmp_path / "cache")) == 3 * 3
    del first
    gc.collect()
    day(5)
    assert [len(os.listdir(tmp_path / "cache" / kind)) for kind in ("text", "events")] == [2, 4]


def test_the_whole_cache_keeps_to_its_size_least_recently_used_first(tmp_path):
    small = Cache(tmp_path, 35_000)
    (theirs := tmp_path / "text" / "theirs").mkdir(parents=True)
    (ranges := RangeCache(small)).put(name := f"{'0' * 32}-0-1", bytes(10_000))
    for key in "abacd":
        time.sleep(0.02)  # The clock of a file system ticks slowly.
        once(small, key * 10_000, key)
    assert sorted((path / "result").read_text()[0] for path in entries(tmp_path)) == ["a", "c", "d"]
    assert (ranges.get(name, 10_000), theirs.exists()) == (None, True)


def test_cache_size_reaches_text_and_events(tmp_path):
    pytest.importorskip("duckdb")
    for name in "abc":
        (path := tmp_path / f"{name}.csv").write_text("user,time\n1,2\n")
        Dataset(path, cache_dir=tmp_path / "cache", cache_size=1)
    assert len(entries(tmp_path / "cache")) == 1
    log = Dataset({"user": [1, 2]}, cache_dir=tmp_path / "cache", cache_size=1)
    assert log.filter([("user", "=", 1)]).k_core("user", 1).num_rows == 1
    assert [path.parent.name for path in entries(tmp_path / "cache")] == ["events"]


def test_the_cache_leaves_half_of_the_disks_room(tmp_path, monkeypatch):
    def usage(_, real=shutil.disk_usage):
        return real(tmp_path)._replace(free=50_000 - 10_000 * len(entries(tmp_path)))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for key in "abcd":
        once(tmp_path, key * 10_000, key)
    assert len(entries(tmp_path)) == 2


def test_an_entry_stays_while_another_process_uses_it_and_goes_once_that_is_killed(tmp_path):
    (ready, tell), (wait, release) = os.pipe(), os.pipe()

    def use():
        kept = once(tmp_path, "theirs")
        os.write(tell, b".")
        os.read(wait, 1)
        assert kept.exists()
        os.kill(os.getpid(), signal.SIGKILL)

    finish = forked(use)
    os.close(tell)
    assert os.read(ready, 1)
    once(Cache(tmp_path, 1), "ours", 1)
    os.write(release, b".")
    assert finish() == -signal.SIGKILL
    last = once(Cache(tmp_path, 1), "ours", 2)
    assert entries(tmp_path) == [last.parent]
    for descriptor in ready, wait, release:
        os.close(descriptor)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_process_ends_its_own_use_and_not_its_parents(tmp_path):
    entry = convert_once("text", None, lambda folder: None, tmp_path)
    before = os.listdir(entry / ".users")
    worker = multiprocessing.get_context("fork").Process(target=lambda: entry / "read")
    worker.start()
    worker.join()
    assert os.listdir(entry / ".users") == before != []


def test_a_damaged_range_is_not_served(tmp_path):
    ranges = RangeCache(Cache.of(tmp_path))
    ranges.put("range", content := bytes(range(100)))
    assert ranges.get("range", 100) == content
    flip_a_bit(tmp_path / "ranges" / "range")
    assert ranges.get("range", 100) is None


def copied(file, cache_dir, settings=None):
    def build(folder):
        with file.stream() as stream:
            (folder / "copy").write_bytes(stream.read())

    return convert_once("copies", settings, build, cache_dir, [file]) / "copy"


def local(path):
    return File.at(fsspec.filesystem("file"), str(path))


def test_an_entry_is_reused_for_the_same_files_and_settings(tmp_path):
    (path := tmp_path / "a").write_text("1")
    first = copied(local(path), tmp_path, {"a": 1, "b": 2})
    made = first.stat().st_ino
    assert copied(local(path), tmp_path, {"b": 2, "a": 1}).stat().st_ino == made
    assert copied(local(path), tmp_path, {"a": 1, "b": 3}).stat().st_ino != made


def test_a_change_that_keeps_the_size_and_the_mtime_is_seen(tmp_path):
    for content in "1", "2":
        (path := tmp_path / "a").write_text(content)
        os.utime(path, (1, 1))
        assert copied(local(path), tmp_path).read_text() == content
        time.sleep(0.02)  # The clock of a file system ticks slowly.


def test_a_store_without_versions_is_judged_by_contents(tmp_path):
    class Plain(type(fsspec.filesystem("memory"))):
        def info(self, path):
            return {key: super(Plain, self).info(path)[key] for key in ("name", "size", "type")}

    store, path = Plain(), str(tmp_path / "a")
    for content in b"1", b"2":
        store.pipe_file(path, content)
        assert copied(File.at(store, path), tmp_path).read_bytes() == content


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(tmp_path):
    (path := tmp_path / "a").write_text("1")
    with pytest.raises(ValueError, match="changed while it was read"):
        convert_once("copies", None, lambda _: path.write_text("22"), tmp_path, [local(path)])
    assert not [entry for entry in (tmp_path / "copies").iterdir() if entry.is_dir()]


def test_a_cache_that_cannot_be_written_names_the_option(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError) as error:
        convert_once("copies", None, print, tmp_path / "file")
    assert "cache_dir=" in error.value.__notes__[-1]
