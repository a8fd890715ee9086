"""Threads and memory are released, errors arrive, and nothing hangs."""

import gc
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
from tests.pipeline.support import (
    ROW_BYTES,
    batches,
    flat,
    grouped,
    ids,
    loader_threads,
    stored,
    write_files,
)


@pytest.fixture
def in_use():
    """With the cyclic collector off, gives the threads and pooled bytes added since the start."""
    gc.collect()
    gc.disable()
    threads, memory = loader_threads(), pa.total_allocated_bytes()
    yield lambda: (len(loader_threads() - threads), pa.total_allocated_bytes() - memory)
    gc.enable()


def fail_on(row):
    def fragile(batch):
        if row in batch["id"].values:
            raise KeyError("bad row")
        return batch

    return fragile


def failure(loader):
    """Run into an error, and let go of it, as `pytest.raises` does not."""
    try:
        batches(loader)
    except (KeyError, OSError) as error:
        return type(error)


def test_thirty_passes_leave_no_thread_or_buffer_behind(in_use):
    def unreadable(group):
        if group == 3:
            raise OSError("gone")

    groups, options = [10_000] * 6, {"shuffle": True, "buffer_size": 20_000 * ROW_BYTES}
    loader = LoaderBase(grouped(groups), 8000, **options)
    bad_operator = LoaderBase(grouped(groups), 8000, transforms=[fail_on(34_567)], **options)
    bad_read = LoaderBase(grouped(groups, unreadable), 8000, **options)
    for _ in range(6):
        for steps in (None, 1, 3):
            batches(loader, steps)
            assert in_use() == (0, 0)
        assert (failure(bad_operator), in_use()) == (KeyError, (0, 0))
        assert (failure(bad_read), in_use()) == (OSError, (0, 0))


@pytest.mark.parametrize("start", [next, LoaderBase.peek])
def test_stopping_leaving_or_dropping_a_loader_releases_it(in_use, start):
    loader = LoaderBase(grouped([10_000] * 6), 100, shuffle=True)
    with loader:
        start(loader)
        assert min(in_use()) > 0
    assert in_use() == (0, 0)
    start(loader)
    del loader
    assert in_use() == (0, 0)


def test_memory_is_bounded_by_the_buffer_rather_than_the_data(in_use):
    loader = LoaderBase(grouped([10_000] * 100), 5000, shuffle=True, buffer_size="500kB")
    assert 250_000 < max(in_use()[1] for _ in loader) < 4 * 500_000


def test_a_huge_row_group_is_streamed_when_it_is_not_shuffled(tmp_path, in_use):
    rows = 2_000_000
    dataset = Dataset(write_files(tmp_path, [[rows]]))
    with warnings.catch_warnings(action="error"):
        loader = LoaderBase(dataset, 30_000, global_size=2, global_rank=1, buffer_size="1MB")
    start = rows // 2
    for step, (features, _) in enumerate(loader):
        assert in_use()[1] < rows * 8 / 2
        assert np.array_equal(features["id"].values, np.arange(start, start + features.num_rows))
        start += features.num_rows
        if step == 20:
            state = stored(loader)
    assert start == rows
    loader.load_state_dict(state)
    assert ids(next(loader))[0] == rows // 2 + 21 * 30_000


def test_a_file_that_is_damaged_after_opening_is_named(tmp_path):
    loader = LoaderBase(write_files(tmp_path, [[9], [9]]), 4)
    (tmp_path / "part-01.parquet").write_bytes(b"PAR1")
    with pytest.raises((OSError, ValueError, RuntimeError), match=r"part-01\.parquet"):
        batches(loader)


def test_a_failed_read_loses_no_row_when_it_is_tried_again():
    faults = [OSError("for now")]

    def flaky(group):
        if group == 4 and faults:
            raise faults.pop()

    loader, seen = LoaderBase(grouped([5] * 8, flaky), 3, shuffle=True, buffer_size=1), []
    with pytest.raises(OSError, match="While reading group 4"):
        seen.extend(map(ids, loader))
    seen += [ids(next(loader)) for _ in range(len(loader) - len(seen))]
    assert seen == batches(LoaderBase(grouped([5] * 8), 3, shuffle=True, buffer_size=1))


def test_the_batches_before_an_operators_error_arrive_and_are_counted():
    loader, seen = LoaderBase(grouped([200]), 10, transforms=[fail_on(135)]), []
    with pytest.raises(KeyError, match="fragile"):
        seen.extend(map(ids, loader))
    assert flat(seen) == list(range(130))
    assert stored(loader)["stages"] == [[1, 10, 13]]


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_in_map_does_not_use_up_its_batch(raised, seen):
    faults = [raised()]

    def once(*step):
        if ids(step) == [2, 3] and faults:
            raise faults.pop()
        return step

    loader = LoaderBase(grouped([6]), 2).map(once)
    with pytest.raises(seen):
        batches(loader)
    assert ids(next(loader)) == [2, 3]


def test_stop_iteration_in_an_operator_does_not_pass_for_the_end():
    def exhausted(batch):
        return next(iter(())) if 135 in batch["id"].values else batch

    with pytest.raises(RuntimeError, match="StopIteration"):
        batches(LoaderBase(grouped([200]), 10, transforms=[exhausted]))


def test_another_thread_can_stop_a_loop_that_is_waiting(in_use):
    loader = LoaderBase(grouped([9], lambda _: stop_from_a_thread()), 2)

    def stop_from_a_thread():
        thread = threading.Thread(target=loader.stop)
        thread.start()
        thread.join()

    assert batches(loader) == []
    assert in_use()[0] == 0


SCRIPT = """
import os, sys, time
from merlin.loader import LoaderBase

def sleepy(batch):
    if sys.argv[2] == "stuck" and batch["id"].values[0] == 1000:
        time.sleep(600)
    return batch

loader = LoaderBase(sys.argv[1], 1000, sys.argv[2] != "stuck", transforms=[sleepy])
"""


@pytest.fixture
def script(tmp_path):
    write_files(tmp_path, [[50_000] * 20])
    processes = []

    def start(ending, mode="quick"):
        command = [sys.executable, "-W", "ignore", "-c", SCRIPT + ending, tmp_path, mode]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


@pytest.mark.heavy
@pytest.mark.parametrize("ending", ["next(loader)", "steps = iter(loader); next(steps)"])
def test_a_script_that_takes_one_batch_exits_cleanly(script, ending):
    process = script(ending)
    assert (process.communicate(timeout=120), process.returncode) == (("", ""), 0)


@pytest.mark.heavy
def test_a_script_waits_at_exit_for_an_operator_that_still_computes(script):
    """One that came back from a framework during the shutdown would abort the process."""
    process = script(
        "import merlin.loader.pipeline.workers as workers, threading\n"
        "workers._PATIENCE_SECONDS, began = 0, threading.Event()\n"
        "def busy(batch):\n"
        "    if batch['id'].values[0] == 1000:\n"
        "        began.set(); start = time.process_time()\n"
        "        while time.process_time() < start + 1.2: pass\n"
        "        print('finished', flush=True)\n"
        "    return batch\n"
        "loader = LoaderBase(sys.argv[1], 1000, transforms=[busy])\n"
        "next(loader); began.wait(); sys.exit(3)"
    )
    assert (process.communicate(timeout=120), process.returncode) == (("finished\n", ""), 3)


@pytest.mark.heavy
def test_ctrl_c_ends_a_loop_whose_operator_is_stuck(script):
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    process = script(handler + "for _ in loader: print('waiting', flush=True)", "stuck")
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
    assert process.returncode == -signal.SIGINT


@pytest.mark.heavy
def test_a_forked_child_can_go_on_with_its_parents_pass(script):
    process = script(
        "next(loader)\n"
        "child = os.fork()\n"
        "if child: os.waitpid(child, 0)\n"
        "print(sum(int(next(loader)[0]['id'].values[0]) for _ in range(999)))"
    )
    child, parent = process.communicate(timeout=120)[0].split()
    assert child == parent
