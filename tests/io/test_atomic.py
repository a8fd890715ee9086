import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from merlin.loader.io.atomic import atomic_path, build_once

STALLED_BUILDER = """
import pathlib, sys
from merlin.loader.io.atomic import build_once

def build(path):
    path.write_text("half")
    print("building", flush=True)
    sys.stdin.read()

build_once(pathlib.Path(sys.argv[1]), build)
"""


def test_a_folder_replaces_the_old_one_only_when_it_is_complete(tmp_path):
    for name in ("old", "new"):
        with atomic_path(tmp_path / "result") as draft:
            draft.mkdir()
            (draft / name).touch()
            assert not (tmp_path / "result" / name).exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["new", "result"]


def test_a_failure_keeps_the_old_file_and_leaves_nothing(tmp_path):
    (target := tmp_path / "result").write_text("old")

    def fail():
        with atomic_path(target) as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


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
    assert not list(tmp_path.glob(".*.partial"))
