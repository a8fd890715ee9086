"""What the process can find out about its job and its machine."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from merlin.loader.arguments import check_integer


def resolve_ranks(global_size: Any, global_rank: Any) -> tuple[int, int]:
    """The number of ranks and this one's number."""
    if global_size == "auto" or (global_size is None and global_rank == "auto"):
        global_size, found = _find_ranks()
        global_rank = found if global_rank in (None, "auto") else global_rank
    size = 1 if global_size is None else check_integer("global_size", global_size, 1)
    if global_rank == "auto":
        global_rank = _find_ranks()[1]
    if global_rank is None and size > 1:
        raise ValueError(f"global_size={size} needs a global_rank; or pass global_size='auto'.")
    rank = 0 if global_rank is None else check_integer("global_rank", global_rank, 0)
    if rank >= size:
        raise ValueError(f"global_rank must be below global_size, {size}, got {rank}.")
    return size, rank


def check_alone() -> None:
    """For a loader that found no other ranks when it was made."""
    if (size := _find_ranks()[0]) > 1:
        raise RuntimeError(
            f"This loader was made with global_size='auto' before its job of {size} ranks began, "
            "so every rank would read all the rows. Make it once the process group has been "
            "initialised; under Lightning, in train_dataloader()."
        )


def _find_ranks() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size(), distributed.get_rank()
    # Asking JAX for its processes starts its backends, so ask only within a distributed job.
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        return jax.process_count(), jax.process_index()
    size, rank = os.environ.get("WORLD_SIZE", "1"), os.environ.get("RANK")
    if size == "1":
        return 1, 0
    if not (size.isdigit() and rank and rank.isdigit()):
        raise ValueError(
            f"global_size='auto' found WORLD_SIZE={size!r} and RANK={rank!r}. Set both to numbers, "
            "or make the loader once the process group has been initialised."
        )
    return int(size), int(rank)


def default_threads() -> int:
    """The cores that this process may use, divided among the ranks on this machine."""
    machine = os.cpu_count() or 1
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else machine
    with suppress(OSError, ValueError):  # A container's quota, which reads "max" if unlimited.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        machine = min(machine, math.ceil(int(quota) / int(period)))
    if ranks := _count("LOCAL_WORLD_SIZE"):  # torchrun's ranks share one set of cores.
        return max(1, min(allowed, machine) // ranks)
    # These launchers bind each rank to cores of its own, which must not be divided again.
    ranks = _count("OMPI_COMM_WORLD_LOCAL_SIZE") or _count("SLURM_NTASKS_PER_NODE") or 1
    return max(1, min(allowed, machine // ranks))


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
