"""What a loader makes of the variables that launchers set, and of the machine's limits."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

from merlin.loader import LoaderBase, limits
from merlin.loader.pipeline.environment import default_threads
from tests.pipeline.support import batches, grouped
from tests.processes import finish, free_port, started


@pytest.fixture
def environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "OMPI", "PMI", "MPI", "LOCAL_", "TF_CONFIG", "WORLD", "RANK")):
            monkeypatch.delenv(name)
    return monkeypatch


def export(environment, variables):
    for name, value in variables.items():
        environment.setenv(name, str(value))


def tf_config(kind, index):
    cluster = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


ALLOCATION = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_NTASKS": 8, "SLURM_PROCID": 0}
SECOND_OF_THREE = [
    {"SLURM_NTASKS": 3, "SLURM_PROCID": 1},
    ALLOCATION | {"SLURM_STEP_NUM_TASKS": 3, "SLURM_PROCID": 1},
    ALLOCATION | {"SLURM_STEP_NUM_TASKS": 2, "OMPI_COMM_WORLD_SIZE": 3, "OMPI_COMM_WORLD_RANK": 1},
    {"PMI_SIZE": 3, "PMI_RANK": 1},
    tf_config("worker", 0),
]
ALL = [[0, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize("variables", SECOND_OF_THREE)
def test_a_launchers_tasks_share_the_rows_only_when_asked(environment, variables):
    export(environment, variables)
    assert batches(LoaderBase(grouped([6]), 6, global_size="launcher")) == [[2, 3]]
    assert batches(LoaderBase(grouped([6]), 6, global_size=1)) == ALL
    for size in (None, "auto"):
        with pytest.raises(ValueError, match=r"one of 3.*global_size='launcher'.*global_size=1"):
            LoaderBase(grouped([6]), 6, global_size=size)


@pytest.mark.parametrize("variables", [{}, ALLOCATION, tf_config("ps", 0), {"TF_CONFIG": "{}"}])
@pytest.mark.parametrize("size", [None, "auto", "launcher"])
def test_a_batch_script_or_a_task_that_does_not_train_is_alone(environment, variables, size):
    export(environment, variables)
    assert batches(LoaderBase(grouped([6]), 6, global_size=size)) == ALL


def test_torchruns_ranks_come_before_the_task_that_started_them(environment):
    export(environment, {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0, "WORLD_SIZE": 6, "RANK": 4})
    assert batches(LoaderBase(grouped([6]), 6, global_size="launcher")) == [[4]]


@pytest.mark.parametrize(
    "variables",
    [{"TF_CONFIG": "{"}, {"TF_CONFIG": "[]"}, tf_config("worker", 2), {"PMI_SIZE": "many"}],
)
def test_a_broken_variable_is_an_error_only_if_it_was_asked_for(environment, variables):
    export(environment, variables)
    assert batches(LoaderBase(grouped([6]), 6)) == ALL
    with pytest.raises(ValueError, match=next(iter(variables))):
        LoaderBase(grouped([6]), 6, global_size="launcher")


def test_an_unknown_word_is_answered_with_the_known_ones():
    with pytest.raises(TypeError, match="'auto' or 'launcher', got 'slurm'"):
        LoaderBase(grouped([6]), 6, global_size="slurm")


def test_a_loader_without_a_size_is_refused_in_a_job_even_one_that_began_later(environment):
    early, meant = LoaderBase(grouped([6]), 6), LoaderBase(grouped([6]), 6, global_size=1)
    export(environment, {"WORLD_SIZE": 2, "RANK": 1})
    for use in (lambda: LoaderBase(grouped([6]), 6), early.__iter__, early.__next__, early.peek):
        with pytest.raises(ValueError, match=r"one of 2.*global_size='auto'.*global_size=1"):
            use()
    assert batches(meant) == ALL


@pytest.mark.parametrize("argument", ["global_size", "global_rank"])
def test_auto_reads_the_launchers_variables(environment, argument):
    assert batches(LoaderBase(grouped([6]), 6, **{argument: "auto"})) == [[0, 1, 2, 3, 4, 5]]
    environment.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="WORLD_SIZE='3' and RANK=None"):
        LoaderBase(grouped([6]), 6, **{argument: "auto"})
    environment.setenv("RANK", "1")
    assert batches(LoaderBase(grouped([6]), 6, **{argument: "auto"})) == [[2, 3]]


def test_an_old_jax_that_another_library_imported_does_no_harm(environment):
    environment.setitem(sys.modules, "jax", SimpleNamespace(distributed=SimpleNamespace()))
    assert batches(LoaderBase(grouped([6]), 6)) == ALL


JAX_PROCESS = """
import os, sys, jax
from merlin.loader import LoaderBase
jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would leave the loopback.
address, rank = sys.argv[1], int(os.environ.pop("RANK"))
del os.environ["WORLD_SIZE"]
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
loader = LoaderBase({"id": range(4)}, 2, global_size="auto")
print(loader.global_size, loader.global_rank)
jax.distributed.shutdown()
"""


@pytest.mark.heavy
def test_auto_finds_jaxs_processes(tmp_path):
    pytest.importorskip("jax")
    with started(["-c", JAX_PROCESS, f"127.0.0.1:{free_port()}"], tmp_path, 2) as job:
        finish(job, tmp_path)
    printed = [(tmp_path / f"{rank}.out").read_text().split()[-2:] for rank in range(2)]
    assert printed == [["2", "0"], ["2", "1"]]


def test_a_loader_made_before_its_job_began_refuses_to_give_every_rank_all_rows(environment):
    loader = LoaderBase(grouped([6]), 2, global_size="auto")
    environment.setenv("WORLD_SIZE", "2")
    environment.setenv("RANK", "0")
    with pytest.raises(RuntimeError, match="before its job of 2 ranks began"):
        iter(loader)


@pytest.fixture
def machine(environment, tmp_path):
    """Has 96 cores, and takes the files of its cgroups."""
    environment.setattr(os, "cpu_count", lambda: 96)
    environment.setattr(os, "sched_getaffinity", lambda _: set(range(96)), raising=False)
    environment.setattr(limits, "_CGROUPS", tmp_path)
    environment.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    environment.setitem(sys.modules, "torch", None)
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "allowed", "threads"),
    [
        ({"LOCAL_WORLD_SIZE": 8}, 32, 4),
        ({"SLURM_NTASKS_PER_NODE": 8}, 6, 6),
        ({"SLURM_NTASKS_PER_NODE": 8, "LOCAL_RANK": 3, "WORLD_SIZE": 16}, 12, 12),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 96, 12),
        ({"MPI_LOCALNRANKS": 8}, 96, 12),
        ({"WORLD_SIZE": 8, "LOCAL_RANK": 0, "NODE_RANK": 0}, 96, 12),
        ({"WORLD_SIZE": 8, "LOCAL_RANK": 0, "SLURM_NTASKS_PER_NODE": 1}, 96, 12),
        ({"WORLD_SIZE": 16, "LOCAL_RANK": 2, "NODE_RANK": 1}, 96, 12),
        ({"WORLD_SIZE": 8, "RANK": 3}, 96, 96),
    ],
)
def test_the_ranks_on_a_machine_divide_its_cores_once(
    environment, machine, variables, allowed, threads
):
    environment.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    export(environment, variables)
    assert default_threads() == threads


EIGHT_TASKS = {"SLURM_NTASKS": 8, "SLURM_PROCID": 3, "SLURM_CPUS_PER_TASK": 8}
ON_ONE_NODE = EIGHT_TASKS | {"SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_TASKS_PER_NODE": 8}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": 4}


@pytest.mark.parametrize("slurm", [EIGHT_TASKS, ON_ONE_NODE])
@pytest.mark.parametrize("more", [{}, {"LOCAL_WORLD_SIZE": 8}, {"LOCAL_RANK": 3, "WORLD_SIZE": 8}])
@pytest.mark.parametrize("limit", ["affinity", "quota", "count"])
def test_a_slurm_task_keeps_the_cores_that_are_its_own(environment, machine, slurm, more, limit):
    export(environment, slurm | more)
    if limit == "quota":
        (machine / "cpu.max").write_text("800000 100000\n")
    else:
        environment.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
        environment.setattr(os, "cpu_count", lambda: 8 if limit == "count" else 64)
    assert default_threads() == 8


@pytest.mark.parametrize(
    ("variables", "allowed", "threads"),
    [
        (ON_ONE_NODE | TORCHRUN, 8, 2),
        (EIGHT_TASKS | TORCHRUN | {"WORLD_SIZE": 32}, 8, 2),
        (ALLOCATION | EIGHT_TASKS | TORCHRUN | {"SLURM_NTASKS_PER_NODE": 8}, 64, 16),
        ({"SLURM_NTASKS": 2, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}, 96, 12),
    ],
)
def test_ranks_within_one_task_divide_its_cores(environment, machine, variables, allowed, threads):
    environment.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    export(environment, variables)
    assert default_threads() == threads


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "max 100000\n"} | version_1("cpu", -1), 48),
        ({"cpu.max": "750000 100000\n"}, 4),
        (version_1("cpu", 800000) | {"own": "3:cpu,cpuacct:/docker/unmounted\n"}, 4),
        (version_1("cpu,cpuacct/jobs", 600000) | {"own": "3:cpu,cpuacct:/jobs/7\n0::/\n"}, 3),
        ({"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000", "own": "0::/a/b\n"}, 2),
    ],
)
def test_two_ranks_divide_the_least_quota_of_their_cgroups(environment, machine, files, threads):
    for name, text in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(text)
    environment.setenv("LOCAL_WORLD_SIZE", "2")
    assert default_threads() == threads
