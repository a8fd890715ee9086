"""The program that `background.py` runs: it compiles kernels into the cache, and ends.

It imports only the standard library until it has its turn, so it costs next to nothing where
another rank's child has done the work.
"""

import contextlib
import importlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

RUNS = "compiling.runs"
"""Has a byte for each run that has wanted kernels since a child last finished."""


@contextlib.contextmanager
def turn(folder: Path) -> Iterator[None]:
    """One process compiles at a time. The system frees this lock however its holder ends."""
    with contextlib.ExitStack() as stack:
        # Not every file system has locks, and in a shared folder the file may be another user's.
        with contextlib.suppress(OSError):
            file = stack.enter_context(open(folder / "compiling.lock", "ab"))
            os.lockf(file.fileno(), os.F_LOCK, 0)
        yield


def _end_with(owner: int) -> None:
    """Even if that is killed. As a zombie it can still be signalled, but it is nobody's parent."""
    is_parent = os.getppid() == owner
    with contextlib.suppress(OSError):
        while not is_parent or os.getppid() == owner:
            os.kill(owner, 0)
            time.sleep(0.1)
    os._exit(1)


def _main() -> None:
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    sys.path[:], folder, orders = pickle.load(sys.stdin.buffer)
    with turn(folder):
        for path, module, name, signature in orders:
            if not path.exists():
                getattr(importlib.import_module(module), name).compile(pickle.loads(signature))
        (folder / RUNS).unlink(missing_ok=True)


if __name__ == "__main__":
    _main()
