import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from merlin.loader.storage.cache import build_once, convert_once
from merlin.loader.storage.file import File

STALLED_BUILDER = """
import pathlib, sys
from merlin.loader.storage.cache import build_once

def build(path):
    path.write_text("half")
    print("building", flush=True)
    sys.stdin.read()

build_once(pathlib.Path(sys.argv[1]), build)
"""


def test_of_several_that_start_together_one_builds(tmp_path):
    start, builds = threading.Barrier(4), []

    def build(path):
        builds.append(path)
        path.write_text("whole")

    def ask(_):
        start.wait()
        return build_once(tmp_path / "result", build).read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == ["whole"] * 4
    assert len(builds) == 1


@pytest.mark.heavy
def test_a_waiter_takes_over_from_a_killed_builder(tmp_path):
    target = tmp_path / "result"
    command = [sys.executable, "-c", STALLED_BUILDER, str(target)]
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as builder,
    ):
        assert builder.stdout.readline() == b"building\n"
        waiter = pool.submit(build_once, target, lambda path: path.write_text("whole"))
        assert not target.exists()
        builder.kill()
        assert waiter.result().read_text() == "whole"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_each_builds_and_the_first_result_is_kept(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    def overtaken(path):
        build_once(tmp_path / "result", lambda other: other.write_text("first"))
        path.write_text("second")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    assert build_once(tmp_path / "result", overtaken).read_text() == "first"
    assert not list(tmp_path.glob(".*.partial"))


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
    first.write_text("kept")
    assert copied(local(path), tmp_path, {"b": 2, "a": 1}).read_text() == "kept"
    assert copied(local(path), tmp_path, {"a": 1, "b": 3}).read_text() == "1"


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
