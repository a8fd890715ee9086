import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"


@pytest.fixture
def launch(tmp_path):
    """Starts a job. Rank 0 prints into a pipe, and so cannot run far ahead of the test."""
    started = []

    def start(size):
        command = [sys.executable, EXAMPLE, tmp_path, "--epochs=1", "--save-every=20"]
        command += ["--print-rows", f"--rendezvous=file://{tmp_path}/rendezvous-{size}"]
        loopback = "lo" if sys.platform == "linux" else "lo0"
        shared = {"WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        for rank in range(size):
            with open(tmp_path / f"{size}-{rank}.log", "w") as log:
                environment = os.environ | shared | {"RANK": str(rank)}
                output = log if rank else subprocess.PIPE
                started.append(subprocess.Popen(command, env=environment, stdout=output, text=True))
        return started[-size:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def batches_by_rank(folder, size, first_log):
    logs = [first_log, *((folder / f"{size}-{rank}.log").read_text() for rank in range(1, size))]
    lines = ([line for line in log.splitlines() if line.startswith("rows")] for log in logs)
    return [[line.split()[2:] for line in each] for each in lines]


@pytest.mark.heavy
def test_a_killed_job_of_three_goes_on_as_two_and_trains_on_each_row_once(tmp_path, launch):
    torch = pytest.importorskip("torch")
    job = launch(3)
    printed = "".join(job[0].stdout.readline() for _ in range(50))
    for process in job:
        process.send_signal(signal.SIGKILL)
    assert job[0].wait() == -signal.SIGKILL
    before = batches_by_rank(tmp_path, 3, printed + job[0].stdout.read())
    [[ranks, _, steps]] = torch.load(tmp_path / "checkpoint.pt")["loader"]["stages"]
    assert ranks == 3
    assert 40 <= steps <= min(map(len, before))

    job = launch(2)
    printed = job[0].stdout.read()
    assert [process.wait() for process in job] == [0, 0]
    after = batches_by_rank(tmp_path, 2, printed)
    assert len(after[0]) == len(after[1]) > 0

    kept = [batches[:steps] for batches in before] + after
    trained = sorted(int(row) for batches in kept for batch in batches for row in batch)
    assert trained == pq.read_table(tmp_path / "data")["row"].to_pylist()
    final = torch.load(tmp_path / "checkpoint.pt")
    assert (final["loader"]["epoch"], final["loader"]["stages"]) == (1, [])
    assert final["optimizer"]["state"][0]["step"] == steps + len(after[0])
