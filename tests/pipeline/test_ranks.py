import os
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader import Dataset, LoaderBase
from merlin.loader.pipeline.environment import default_threads
from tests.pipeline.support import ROW_BYTES, batches, flat, grouped, on_ranks, reads, write_files


@pytest.fixture
def environment(monkeypatch):
    local = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    for name in ("WORLD_SIZE", "RANK", *local):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.mark.parametrize("shuffle", [False, True])
def test_unequal_files_give_equal_steps(tmp_path, shuffle):
    dataset = Dataset(write_files(tmp_path, [[9], [10], [11], [12]]))
    epochs = [batches(each) for each in on_ranks(dataset, 4, 2, shuffle=shuffle, drop_last=True)]
    assert [list(map(len, epoch)) for epoch in epochs] == [[2] * 5] * 4
    assert len(set(flat(flat(epochs)))) == 40


def test_one_row_group_is_shared_among_ranks(tmp_path):
    loaders = on_ranks(Dataset(write_files(tmp_path, [[8]])), 4, 2)
    assert list(map(batches, loaders)) == [[[0, 1]], [[2, 3]], [[4, 5]], [[6, 7]]]


@pytest.mark.parametrize(("rows", "ranks", "batch"), [(5, 2, 2), (5, 2, 1), (2, 3, 4)])
def test_pad_last_fills_every_batch_and_masks_each_row_once(rows, ranks, batch):
    loaders = on_ranks(grouped([rows]), ranks, batch, shuffle=True, pad_last=True)
    assert sorted(flat(flat(map(batches, loaders)))) == list(range(rows))
    for loader in loaders:
        assert [features.num_rows for features, _ in loader] == [batch] * len(loaders[0])


@pytest.mark.parametrize(("rows", "ranks", "batch"), [(5, 2, 1), (2, 3, 4)])
def test_an_empty_batch_is_refused_on_every_rank(rows, ranks, batch):
    for rank in range(ranks):
        with pytest.raises(ValueError, match="Pass pad_last=True"):
            LoaderBase(grouped([rows]), batch, global_size=ranks, global_rank=rank)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 5), st.booleans())
def test_each_rank_decodes_only_its_share(groups, ranks, shuffle):
    dataset = grouped(groups)
    options = {"shuffle": shuffle, "pad_last": True, "buffer_size": 40 * ROW_BYTES}
    epochs = list(map(batches, on_ranks(dataset, ranks, 7, **options)))
    assert sorted(flat(flat(epochs))) == list(range(sum(groups)))
    assert len(reads(dataset)) <= len(groups) + ranks - 1


def test_drop_last_drops_other_rows_in_each_shuffled_epoch():
    loaders = on_ranks(grouped([20, 13, 20]), 2, 8, shuffle=True, drop_last=True)
    kept = [frozenset(flat(flat(map(batches, loaders)))) for _ in range(3)]
    assert list(map(len, set(kept))) == [48] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_size": 2}, "needs a global_rank"),
        ({"global_size": 2, "global_rank": 2}, "must be below global_size"),
        ({"global_rank": 1}, "must be below global_size"),
        ({"global_size": 0}, "at least 1"),
    ],
)
def test_ranks_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LoaderBase(grouped([9]), 2, **options)


@pytest.mark.parametrize("argument", ["global_size", "global_rank"])
def test_auto_reads_the_launchers_variables(environment, argument):
    assert batches(LoaderBase(grouped([6]), 6, **{argument: "auto"})) == [[0, 1, 2, 3, 4, 5]]
    environment.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="WORLD_SIZE='3' and RANK=None"):
        LoaderBase(grouped([6]), 6, **{argument: "auto"})
    environment.setenv("RANK", "1")
    assert batches(LoaderBase(grouped([6]), 6, **{argument: "auto"})) == [[2, 3]]


JAX_PROCESS = """
import sys, jax
from merlin.loader import LoaderBase
jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would leave the loopback.
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
loader = LoaderBase({"id": range(4)}, 2, global_size="auto")
print(loader.global_size, loader.global_rank)
"""


@pytest.mark.heavy
def test_auto_finds_jaxs_processes():
    pytest.importorskip("jax")
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", JAX_PROCESS, f"127.0.0.1:{free.getsockname()[1]}"]
    job = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        assert [each.communicate(timeout=200)[0].split()[-2:] for each in job] == [
            ["2", "0"],
            ["2", "1"],
        ]
    finally:
        for each in job:
            each.kill()


def test_a_loader_made_before_its_job_began_refuses_to_give_every_rank_all_rows(environment):
    loader = LoaderBase(grouped([6]), 2, global_size="auto")
    environment.setenv("WORLD_SIZE", "2")
    environment.setenv("RANK", "0")
    with pytest.raises(RuntimeError, match="before its job of 2 ranks began"):
        iter(loader)


@pytest.mark.skipif(sys.platform != "linux", reason="needs processor affinity")
@pytest.mark.parametrize(
    ("variable", "allowed", "threads"),
    [
        ("LOCAL_WORLD_SIZE", 32, 4),
        ("SLURM_NTASKS_PER_NODE", 6, 6),
        ("SLURM_NTASKS_PER_NODE", 64, 8),
    ],
)
def test_eight_ranks_on_a_machine_divide_its_cores_once(environment, variable, allowed, threads):
    environment.setattr(os, "cpu_count", lambda: 64)
    environment.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    environment.setattr("pathlib.Path.read_text", lambda _: "max 100000")
    environment.setenv(variable, "8")
    assert default_threads() == threads
