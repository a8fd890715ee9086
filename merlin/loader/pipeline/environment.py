"""What the process can find out about its job and its machine."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from merlin.loader.arguments import check_integer

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def resolve_ranks(global_size: Any, global_rank: Any) -> tuple[int, int]:
    """The number of ranks and this one's number."""
    if global_size == "auto":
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
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container's quota, which reads "max" if unlimited.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = next((int(count) for count in counts if count.isdigit()), 1)
    return max(1, cores // max(1, ranks))
