"""Has kernels compiled into the cache by a child process, which cannot hold the caller's GIL.

One thread runs a child for the kernels that were asked for, and ends when none are left. A kernel
is *pending* until it is in the cache or its child has ended. The caller then loads it, or compiles
it itself if the child failed.
"""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from merlin.loader.kernels import child
from merlin.loader.kernels.cache import writable_folder

Job = tuple[Any, tuple[Any, ...]]
"""A kernel, and the types of its arguments."""

_VARIABLE = "MERLIN_LOADER_COMPILE"
_GATHER_SECONDS = 1.0  # A pipeline asks for most of its kernels, and has its first batch, by then.
_LIMIT_SECONDS = 600
_PATIENT_RUN = 3  # After two runs that ended before their kernels were ready, this one waits.
_STARTED = time.time()


class _Compiler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[Job, Path] = {}
        self._settled: set[Job] = set()
        self._thread: threading.Thread | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._is_stopped = False

    def is_pending(self, job: Job) -> bool:
        with self._lock:
            if job not in self._pending and job not in self._settled:
                self._order(job)
            path = self._pending.get(job)
        return path is not None and not path.exists()

    def finish(self) -> None:
        """At exit. A script that is always shorter than a compilation would never get kernels."""
        try:
            thread = self._thread
            if thread and not hasattr(sys, "last_value") and _is_overdue(self._folder):
                print("merlin-loader: compiling kernels for later runs, once.", file=sys.stderr)
                with contextlib.suppress(KeyboardInterrupt):
                    thread.join()
        finally:
            self._is_stopped = True
            if self._child is not None:
                self._child.kill()
                self._child.wait()

    def _order(self, job: Job) -> None:
        kernel, signature = job
        if not kernel._cache.has(signature) and (self._thread or self._start()):
            self._pending[job] = self._folder / kernel._cache.name(signature)
        else:
            self._settled.add(job)

    def _start(self) -> bool:
        if not _has_python() or (folder := writable_folder()) is None:
            return False
        _count_run(folder)
        self._folder = folder
        thread = threading.Thread(target=self._run, name="merlin-loader-compiler", daemon=True)
        with contextlib.suppress(RuntimeError):  # There is no thread to be had.
            thread.start()
            self._thread = thread
        return self._thread is not None

    def _run(self) -> None:
        time.sleep(_GATHER_SECONDS)
        jobs: dict[Job, Path] = {}
        while jobs := self._next_jobs(done=jobs):
            with contextlib.suppress(Exception):  # The caller will meet it, and can report it.
                self._compile(jobs)

    def _next_jobs(self, done: dict[Job, Path]) -> dict[Job, Path]:
        with self._lock:
            self._settled.update(done)
            self._pending = {job: path for job, path in self._pending.items() if job not in done}
            if self._pending and not self._is_stopped:
                return dict(self._pending)
            self._thread = None
            return {}

    def _compile(self, jobs: dict[Job, Path]) -> None:
        orders = [
            (path, kernel.__module__, kernel.__name__, pickle.dumps(signature))
            for (kernel, signature), path in jobs.items()
        ]
        # Not `multiprocessing`, which would import the user's script, and refuses a daemon.
        with tempfile.TemporaryFile(dir=self._folder) as file:
            pickle.dump((sys.path, self._folder, orders), file)
            file.seek(0)
            self._child = process = subprocess.Popen(
                [sys.executable, "-P", child.__file__, str(_owner())],
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"NUMBA_CACHE_DIR": numba.config.CACHE_DIR},
                start_new_session=True,  # Interrupting a notebook's cell leaves it running.
            )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_LIMIT_SECONDS)
        process.kill()
        process.wait()


_compiler = _Compiler()
_in_place = False


def is_pending(job: Job) -> bool:
    """Whether a child is to compile it, which asking brings about if it is not in the cache."""
    choice = os.environ.get(_VARIABLE) or "background"
    if choice not in ("background", "wait"):
        raise ValueError(f"{_VARIABLE} must be 'background' or 'wait', got {choice!r}.")
    return choice == "background" and not _in_place and _compiler.is_pending(job)


@contextlib.contextmanager
def compiling_in_place() -> Iterator[None]:
    """Meanwhile every thread waits for its kernels, as it must if they are to be timed."""
    global _in_place
    before, _in_place = _in_place, True
    try:
        yield
    finally:
        _in_place = before


def _has_python() -> bool:
    """In a frozen or embedded interpreter, `sys.executable` is the user's own program."""
    is_python = Path(sys.executable or "").name.startswith("python")
    return os.name == "posix" and is_python and not hasattr(sys, "frozen")


def _owner() -> int:
    """The process that the child ends with. A DataLoader's workers last only for one epoch."""
    return os.getppid() if multiprocessing.current_process().daemon else os.getpid()


def _count_run(folder: Path) -> None:
    """Processes that are alive together, as ranks are, count as one run."""
    runs = folder / child.RUNS
    with contextlib.suppress(OSError):
        if not runs.exists() or runs.stat().st_mtime < _STARTED:
            with open(runs, "ab") as file:
                file.write(b".")


def _is_overdue(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / child.RUNS).stat().st_size >= _PATIENT_RUN
    return False


def _before_fork() -> None:
    """If another thread were using numba, its locks would stay taken in the fork for ever."""
    _compiler._lock.acquire()
    global_compiler_lock.acquire()


def _after_fork() -> None:
    global_compiler_lock.release()
    _compiler._lock.release()


def _start_afresh() -> None:
    """A fork has neither the thread nor the child."""
    global _compiler
    _after_fork()
    _compiler = _Compiler()


atexit.register(lambda: _compiler.finish())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_afresh
    )
