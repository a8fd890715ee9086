"""Starts programs, ranks and Dask workers as forks of a server that has imported the libraries.

A fork skips the imports and the interpreter's shutdown. A test of either needs `subprocess`.
"""

import contextlib
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def forks():
    """The `multiprocessing` context of that server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with contextlib.chdir(ROOT):  # It imports from the folder in which it starts.
        multiprocessing.forkserver.ensure_running()
    return context


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def _run(command, log, environment):
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(environment)
    for stream, suffix in (sys.stdout, ".out"), (sys.stderr, ".err"):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), stream.fileno())
    match command:
        case "-c", code, *arguments:
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
        case "-m", module, *arguments:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case path, *_:
            sys.argv = command
            sys.path.insert(0, str(Path(path).parent))
            runpy.run_path(path, run_name="__main__")


@contextlib.contextmanager
def started(command, folder, size=None, **variables):
    """`python COMMAND` alone, or as `size` ranks. Rank 0 prints into `0.out` and `0.err`."""
    job, shared = [], os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"} | variables
    try:
        for rank in map(str, range(size or 1)):
            own = {"WORLD_SIZE": str(size), "RANK": rank, "LOCAL_RANK": rank} if size else {}
            setting = list(map(str, command)), folder / rank, shared | own
            process = forks().Process(target=_run, args=setting)
            process.start()
            job.append(process)
        yield job
    finally:
        for process in job:
            process.terminate()  # A launcher then ends its ranks.
            process.join()


def finish(job, folder):
    """Wait until all have ended, and fail as soon as one has failed."""
    running = {process.sentinel: rank for rank, process in enumerate(job)}
    while running:
        rank = running.pop(multiprocessing.connection.wait(running)[0])
        job[rank].join()
        assert job[rank].exitcode == 0, "".join(map(Path.read_text, folder.glob(f"{rank}.*")))


def run(*command, size=None, **variables):
    """What the program or its first rank prints: its output and its errors."""
    with tempfile.TemporaryDirectory() as name:
        with started(command, folder := Path(name), size, **variables) as job:
            finish(job, folder)
        return (folder / "0.out").read_text(), (folder / "0.err").read_text()


@contextlib.contextmanager
def dask_client(**options):
    """A client of two worker processes."""
    dask, distributed = map(pytest.importorskip, ["dask", "distributed"])
    forks()
    workers = {"n_workers": 2, "threads_per_worker": 1, "env": dict(os.environ), "silence_logs": 50}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        distributed.LocalCluster(host="127.0.0.1", dashboard_address=None, **workers) as cluster,
        distributed.Client(cluster, **options) as client,
    ):
        yield client
