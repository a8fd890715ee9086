"""Lets the workers of a `DataLoader` find out how many passes came before theirs.

Each pass has new workers, with copies of a loader that never moves, and nothing tells the parent
that a pass has begun. So every worker signs a small file, and counts the passes that are in it.
"""

import atexit
import multiprocessing
import os
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

_counted: set[tuple[int, str]] = set()


def earlier_passes(placement: str, worker: int, workers: int, seed: int) -> int:
    """The passes since the loader was placed, the same for all workers of this one.

    A persistent worker counts by itself after its first pass, and is told 0.
    """
    parent = multiprocessing.parent_process()
    if parent is None or (os.getpid(), placement) in _counted:
        return 0
    _counted.add((os.getpid(), placement))
    group = f"{seed - worker}/{workers}"  # PyTorch adds the worker's number to the pass's seed.
    with open(Path(tempfile.gettempdir(), _file_name(parent.pid, placement)), "a+") as log:
        print(f"{group} {worker}\n", end="", file=log, flush=True)  # One write, which is atomic.
        log.seek(0)
        lines = [line.split() for line in log if line.endswith("\n")]
    # Passes can overlap, and can have one seed. A worker that signs again begins another.
    signed: Counter[tuple[str, str]] = Counter()
    passes: dict[tuple[str, int], int] = {}
    for each_group, each_worker in lines:
        signed[each_group, each_worker] += 1
        passes.setdefault((each_group, signed[each_group, each_worker]), len(passes))
    return passes[group, signed[group, str(worker)]]


def _file_name(process: int | None, placement: str) -> str:
    return f"merlin-loader-passes-{process}-{placement}"


@atexit.register
def _remove_files() -> None:
    with suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(_file_name(os.getpid(), "*")):
            path.unlink()
