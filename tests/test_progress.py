import multiprocessing
import sys
import threading
from contextlib import contextmanager

import pytest
from tqdm import tqdm

from merlin.loader import Dataset, LoaderBase, Workflow, progress
from merlin.loader.events import engine
from merlin.loader.ops import Normalize
from merlin.loader.progress import Bar
from merlin.loader.storage import cache


def work(folder):
    """Converts, sorts, fits and writes, each of which has a bar."""
    (folder / "log.csv").write_text("user,time,item\n1,1,5\n1,2,6\n2,1,7\n")
    log = Dataset(folder / "log.csv", cache_dir=folder / "cache")
    log.with_history("item", by="user", order_by="time", length=2)
    Workflow(["item"] >> Normalize()).fit(log)
    log.to_parquet(folder / "written")


@pytest.mark.parametrize(
    ("terminal", "disable", "shown"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_bars_are_drawn_only_on_a_terminal_unless_disabled(
    tmp_path, monkeypatch, capsys, terminal, disable, shown
):
    monkeypatch.setattr(cache, "QUIET_BYTES", 0)
    monkeypatch.setattr(engine, "_QUIET_ROWS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TQDM_DISABLE", disable)
    work(tmp_path)
    drawn = capsys.readouterr().err
    assert [label in drawn for label in ("Converting", "histories", "Reading")] == [shown] * 3
    assert bool(drawn) == shown


def test_the_variable_hides_even_a_bar_that_was_asked_for(monkeypatch, capsys):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    list(LoaderBase({"id": range(4)}, 2, progress=True))
    assert capsys.readouterr().err == ""


@contextmanager
def held_by_another_thread(lock):
    taken, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            done.wait()

    holder = threading.Thread(target=hold)
    holder.start()
    taken.wait()
    try:
        yield
    finally:
        done.set()
        holder.join()


def count(shown):
    with Bar("Counting", 2, "row", shown=shown) as bar:
        bar.update(2)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("shown", [False, True])
def test_no_bar_waits_for_the_lock_that_tqdm_shares_with_forks(shown):
    with held_by_another_thread(tqdm.get_lock()):
        count(shown)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_draws_though_a_thread_of_its_parent_was_drawing():
    child = multiprocessing.get_context("fork").Process(target=count, args=[True], daemon=True)
    with held_by_another_thread(progress._tqdm().get_lock()):
        child.start()
    child.join(60)
    assert child.exitcode == 0
