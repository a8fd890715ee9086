"""A child process compiles a kernel while its stand-in runs, and never outlives its owner."""

import importlib
import os
import sys
import time
from multiprocessing.connection import wait

import pytest

from merlin.loader.kernels import background, cache, child
from tests import processes

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="uses pidfd")]

# A child says that it has begun, and then does as the test tells it.
MODULE = """
import os, pathlib, sys, time
here = pathlib.Path(__file__).parent
if sys.argv[0].endswith("child.py"):
    (here / "children" / str(os.getpid())).touch()
    while not (here / "go").exists():
        time.sleep(0.01)
    assert not (here / "fail").exists()

from merlin.loader.kernels.compiler import kernel, stand_in

@kernel
def who(unused):
    return "kernel"

@stand_in(who)
def _who():
    return "stand-in"
"""
PRELUDE = """
import multiprocessing, sys, time
from merlin.loader.kernels import background
sys.path.insert(0, sys.argv[1])
import numba, slow
numba.config.CACHE_DIR, background._GATHER_SECONDS = sys.argv[1], 0
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(MODULE)
    (tmp_path / "children").mkdir()
    monkeypatch.setenv("MERLIN_LOADER_COMPILE", "background")
    return tmp_path


@pytest.fixture
def new_run(folder, monkeypatch):
    """Gives the kernel as a new process would have it."""
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(folder))
    monkeypatch.setattr(background, "_GATHER_SECONDS", 0)

    def new_run():
        monkeypatch.setattr(background, "_compiler", background._Compiler())
        monkeypatch.setattr(background, "_STARTED", time.time())
        sys.modules.pop("slow", None)
        return importlib.import_module("slow").who

    yield new_run
    background._compiler.finish()
    sys.modules.pop("slow", None)


def until(condition):
    deadline = time.monotonic() + 100
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def children(folder):
    return [int(path.name) for path in (folder / "children").iterdir()]


def test_ranks_share_one_compilation_and_change_over(folder):
    rank = f"""{PRELUDE}
assert slow.who(1) == "stand-in"
(slow.here / f"{{multiprocessing.current_process().pid}}.asked").touch()
while slow.who(1) != "kernel":
    time.sleep(0.01)
assert slow.who.stats.cache_hits and not slow.who.stats.cache_misses
"""
    with processes.started(["-c", rank, folder], folder, size=3) as job:
        until(lambda: len(list(folder.glob("*.asked"))) == 3 or any(p.exitcode for p in job))
        (folder / "go").touch()
        processes.finish(job, folder)
    assert len(children(folder)) == 1


@pytest.mark.parametrize("asker", ["slow.who(1)", "worker.start(); worker.join()"])
def test_the_child_outlives_a_worker_but_not_a_job_that_is_killed(folder, asker):
    program = f"""{PRELUDE}
def work():
    slow.who(1)
    while not any((slow.here / "children").iterdir()):
        time.sleep(0.01)
worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
{asker}
(slow.here / "asked").touch()
time.sleep(100)
"""
    with processes.started(["-c", program, folder], folder) as [job]:
        until((folder / "asked").exists)
        with open(os.pidfd_open(until(lambda: children(folder))[0])) as ended:
            assert not wait([ended], 0.3)
            job.kill()
            job.join()
            assert wait([ended], 30)


def test_a_fork_can_use_kernels_though_another_thread_was_loading_one(folder):
    program = f"""{PRELUDE}
import threading
loading = threading.Event()
def load_slowly(signature, context):
    loading.set()
    time.sleep(0.3)
slow.who._cache.load_overload = load_slowly
with background.compiling_in_place():
    threading.Thread(target=slow.who, args=[1]).start()
    loading.wait()
    worker = multiprocessing.get_context("fork").Process(target=slow.who, args=[1], daemon=True)
    worker.start()
worker.join(30)
assert worker.exitcode == 0
"""
    with processes.started(["-c", program, folder], folder) as job:
        processes.finish(job, folder)


def test_the_child_compiles_though_it_may_not_open_the_lock(folder, new_run):
    (cache.writable_folder() / "compiling.lock").mkdir()  # As if it were another user's.
    (folder / "go").touch()
    who = new_run()
    until(lambda: who(1) == "kernel")
    assert not who.stats.cache_misses


def test_the_caller_compiles_if_the_child_fails(folder, new_run):
    (folder / "fail").touch()
    who = new_run()
    assert who(1) == "stand-in"
    (folder / "go").touch()
    until(lambda: who(1) == "kernel")
    assert who.stats.cache_misses


def test_short_runs_stop_their_child_until_the_third_waits_for_it(folder, new_run, capsys):
    for run in 1, 2, 3:
        assert new_run()(1) == "stand-in"
        until(lambda: len(children(folder)) == run)  # noqa: B023
        if run == 3:
            (folder / "go").touch()
        background._compiler.finish()
        assert not any(os.path.exists(f"/proc/{pid}") for pid in children(folder))
        assert bool(capsys.readouterr().err) == any(folder.rglob("*.kernel")) == (run == 3)
    assert new_run()(1) == "kernel"
    assert not any(folder.rglob(child.RUNS))


def test_a_caller_may_choose_to_wait(new_run, monkeypatch):
    who = new_run()
    with background.compiling_in_place():
        assert who(1) == "kernel"
    monkeypatch.setenv("MERLIN_LOADER_COMPILE", "yes")
    with pytest.raises(ValueError, match="must be 'background' or 'wait', got 'yes'"):
        who(1.5)


def test_a_read_only_install_falls_back_on_a_folder_that_is_private(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()  # Not even root can make a folder in it.
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr(cache, "_HERE", file)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert cache.writable_folder().is_relative_to(tmp_path / "home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    folder = cache.writable_folder()
    assert folder.parent.parent == tmp_path
    folder.parent.chmod(0o777)
    assert cache.writable_folder() is None
    assert folder not in cache.folders()
