"""`merlin-loader warm`."""

import argparse
import os
import subprocess
import sys
from time import perf_counter

from merlin.loader.dataset.inspection.advice import counted
from merlin.loader.kernels.cache import folders, portable_processors, writable_folder

SUMMARY = "Compile the kernels now, as when building an image."
_SAMPLES = "merlin.loader.cli.samples"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--native", action="store_true", help="for this very processor, and not for its family"
    )


def run(arguments: argparse.Namespace) -> None:
    if (folder := writable_folder()) is None:
        raise PermissionError(
            f"The kernels cannot be written to {' or '.join(map(str, folders()))}. Set "
            "NUMBA_CACHE_DIR to a folder that can be, here and where they are used."
        )
    # An image seldom runs on the processor that built it. numba reads its target at import.
    family, started = portable_processors()[0], perf_counter()
    target = {} if arguments.native else {"NUMBA_CPU_NAME": family, "NUMBA_CPU_FEATURES": ""}
    environment = os.environ | target | {"MERLIN_LOADER_COMPILE": "wait"}
    # It must import this very package, though a Dockerfile is often in a checkout of the source.
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", "-m", _SAMPLES]
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise RuntimeError(f"The kernels could not be compiled: {reason}")
    kernels = counted(len(list(folder.glob("*.kernel"))), "kernel")
    print(f"{kernels} in {folder}, after {perf_counter() - started:.0f} s")
