import os
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.processes import finish, started

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"


def launch(folder, size):
    command = [EXAMPLE, folder.parent, "--epochs=1", "--save-every=20", "--print-rows"]
    return started([*command, f"--rendezvous=file://{folder}/rendezvous"], folder, size)


def batches_in(logs):
    lines = ([line for line in log.splitlines() if line.startswith("rows")] for log in logs)
    return [[line.split()[2:] for line in each] for each in lines]


@pytest.mark.heavy
def test_a_killed_job_of_three_goes_on_as_two_and_trains_on_each_row_once(tmp_path):
    torch = pytest.importorskip("torch")
    for folder in (first := tmp_path / "first"), (second := tmp_path / "second"):
        folder.mkdir()
    os.mkfifo(first / "0.out")  # So that the job cannot run far ahead of the test.
    with launch(first, 3) as job, open(first / "0.out") as pipe:
        printed = "".join(pipe.readline() for _ in range(50))
        for process in job:
            process.kill()
        printed += pipe.read()
    assert job[0].exitcode == -signal.SIGKILL
    before = batches_in([printed, *((first / f"{rank}.out").read_text() for rank in (1, 2))])
    [[ranks, _, steps]] = torch.load(tmp_path / "checkpoint.pt")["loader"]["stages"]
    assert ranks == 3
    assert 40 <= steps <= min(map(len, before))

    with launch(second, 2) as job:
        finish(job, second)
    after = batches_in((second / f"{rank}.out").read_text() for rank in range(2))
    assert len(after[0]) == len(after[1]) > 0

    kept = [batches[:steps] for batches in before] + after
    trained = sorted(int(row) for batches in kept for batch in batches for row in batch)
    assert trained == pq.read_table(tmp_path / "data")["row"].to_pylist()
    final = torch.load(tmp_path / "checkpoint.pt")
    assert (final["loader"]["epoch"], final["loader"]["stages"]) == (1, [])
    assert final["optimizer"]["state"][0]["step"] == steps + len(after[0])
