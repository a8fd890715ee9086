"""What the process can find out about its job and its machine."""

import json
import os
import re
import sys
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from merlin.loader.arguments import check_integer
from merlin.loader.limits import cpu_quotas

RankArgument = int | Literal["auto", "launcher"] | None


class _Job(NamedTuple):
    size: int
    rank: int | None  # None where only the size is set, as by Lightning before its group exists.
    source: str


class RankChoice:
    """A loader's number of ranks and its own rank, and the check that these fit its job."""

    def __init__(self, global_size: RankArgument, global_rank: RankArgument) -> None:
        if global_size is None and isinstance(global_rank, str):
            global_size = global_rank
        self._asked = global_size
        if isinstance(global_size, str):
            global_size, found = _find_ranks("global_size", global_size)
            global_rank = found if global_rank is None else global_rank
        if isinstance(global_rank, str):
            global_rank = _find_ranks("global_rank", global_rank)[1]
        size = 1 if global_size is None else check_integer("global_size", global_size, 1)
        if global_rank is None and size > 1:
            raise ValueError(f"global_size={size} needs a global_rank; or pass global_size='auto'.")
        rank = 0 if global_rank is None else check_integer("global_rank", global_rank, 0)
        if rank >= size:
            raise ValueError(f"global_rank must be below global_size, {size}, got {rank}.")
        self.size, self.rank = size, rank
        self.check()

    def check(self) -> None:
        """Raise if every rank would read every row. A job can begin after its loader is made."""
        if self.size > 1 or not isinstance(self._asked, str | None):
            return
        job = _framework_job()
        if job.size > 1 and self._asked is not None:
            raise RuntimeError(
                f"This loader was made with global_size={self._asked!r} before its job of "
                f"{job.size} ranks began, so every rank would read all the rows. Make it once the "
                "process group has been initialised; under Lightning, in train_dataloader()."
            )
        remedy = "auto" if job.size > 1 else "launcher"
        if job.size == 1:
            with suppress(ValueError):  # A variable that was not asked for must not stop a job.
                job = _launcher_job()
        if job.size > 1:
            raise ValueError(
                f"This process is one of {job.size}, according to {job.source}, and each would "
                f"read every row. Pass global_size={remedy!r} to divide the rows among them, or "
                "global_size=1 if this loader is meant to read them all."
            )


def _find_ranks(argument: str, word: str) -> tuple[int, int]:
    if word not in ("auto", "launcher"):
        raise TypeError(f"{argument} must be an integer, 'auto' or 'launcher', got {word!r}.")
    job = _framework_job()
    if job.size == 1 and word == "launcher":
        job = _launcher_job()
    if job.rank is None:
        raise ValueError(
            f"{argument}={word!r} found {job.source}. Set both to numbers, or make the loader "
            "once the process group has been initialised."
        )
    return job.size, job.rank


def torch_distributed() -> Any:
    """That module, if this process is in a group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _framework_job() -> _Job:
    if distributed := torch_distributed():
        return _Job(distributed.get_world_size(), distributed.get_rank(), "torch.distributed")
    # Asking JAX for its processes starts its backends, so ask only within a distributed job.
    # Another library may have imported a JAX that is too old to say.
    jax = sys.modules.get("jax")
    if jax and hasattr(jax.distributed, "is_initialized") and jax.distributed.is_initialized():
        return _Job(jax.process_count(), jax.process_index(), "jax.distributed")
    return _job_in("WORLD_SIZE", "RANK")


def _launcher_job() -> _Job:
    """The innermost launcher's. `mpirun` and TensorFlow's workers can run within Slurm's tasks."""
    jobs = [
        _tensorflow_job(),
        _job_in("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
        _job_in("PMI_SIZE", "PMI_RANK"),
        _slurm_job(),
    ]
    return next((job for job in jobs if job.size > 1 or job.rank is None), jobs[0])


def _slurm_job() -> _Job:
    if _is_batch_script():
        return _Job(1, 0, "Slurm")
    size_name = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    return _job_in(size_name, "SLURM_PROCID")


def _is_batch_script() -> bool:
    """Such a script has the variables of its allocation's tasks, though it is one process."""
    return "SLURM_JOB_NODELIST" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ


def _job_in(size_name: str, rank_name: str) -> _Job:
    size, rank = os.environ.get(size_name, "1"), os.environ.get(rank_name)
    source = f"{size_name}={size!r} and {rank_name}={rank!r}"
    if size == "1" or not size.isdecimal():
        return _Job(1, 0 if size == "1" else None, source)
    return _Job(int(size), int(rank) if rank and rank.isdecimal() else None, source)


def _tensorflow_job() -> _Job:
    """The chief and the workers train. An evaluator or a parameter server is by itself."""
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
        cluster = config.get("cluster", {})
        kinds = ("chief", "master", "worker")
        trainers = [(kind, index) for kind in kinds for index in range(len(cluster.get(kind, ())))]
        if len(trainers) < 2 or config["task"]["type"] not in kinds:
            return _Job(1, 0, "TF_CONFIG")
        own = config["task"]["type"], int(config["task"]["index"])
        return _Job(len(trainers), trainers.index(own), "TF_CONFIG")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"TF_CONFIG must be JSON with a cluster and a task that is in it, got {text!r}."
        ) from error


def default_threads() -> int:
    """The cores that this process may use, divided among the ranks that share them."""
    machine = os.cpu_count() or 1
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else machine
    limit = min([machine, *cpu_quotas()])
    ranks = _count("LOCAL_WORLD_SIZE") or _unreported_local_ranks() or 1
    tasks, own_cores = _local_tasks(ranks)
    if not own_cores:
        own_cores = allowed if allowed * tasks <= machine else limit // tasks
    # Several tasks are the ranks themselves, unless each has run torchrun.
    sharing = ranks if tasks == 1 or "TORCHELASTIC_RUN_ID" in os.environ else 1
    return max(1, min(own_cores, allowed, limit) // sharing)


def _local_tasks(ranks: int) -> tuple[int, int]:
    """The tasks that MPI or Slurm started on this machine, and the cores of each, or else 0."""
    if tasks := _count("OMPI_COMM_WORLD_LOCAL_SIZE") or _count("MPI_LOCALNRANKS"):
        return tasks, 0
    if _is_batch_script():
        return 1, 0
    tasks = _count("SLURM_STEP_TASKS_PER_NODE") or _count("SLURM_NTASKS_PER_NODE")
    are_ranks = _slurm_job().size >= max(ranks, _count("WORLD_SIZE"))
    return tasks or (ranks if are_ranks else 1), _count("SLURM_CPUS_PER_TASK")


def _unreported_local_ranks() -> int:
    """An estimate for launchers that give a rank its local number, but not how many there are."""
    if "LOCAL_RANK" not in os.environ:
        return 0
    most = _framework_job().size // (_count("NODE_RANK") + 1)
    torch = sys.modules.get("torch")
    gpus = torch.cuda.device_count() if torch else 0
    return max(_count("LOCAL_RANK") + 1, min(most, gpus or most))


def _count(variable: str) -> int:
    """The number that a variable starts with. Slurm writes `8(x2)` for 8 on each of 2 machines."""
    number = re.match(r"\d+", os.environ.get(variable, ""))
    return int(number[0]) if number else 0
