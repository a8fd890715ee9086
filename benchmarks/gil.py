"""The share of an epoch's CPU time in which the running thread holds the GIL.

The profiling timer interrupts whichever thread is using the processor, and a compiled handler asks
Python whether that thread has the GIL. So time that the holder waits for a core does not count.
"""

import argparse
import ctypes
import importlib
import signal
import time

import numba
import numpy as np

from benchmarks.workloads import WORKLOADS

SECONDS = 8


def start_counting():
    """The handler, which must stay alive, and its counts: without the GIL, and with it."""
    has_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    counts = np.zeros(2, np.int64)
    place = counts.ctypes.data
    pointer = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
    as_pointer = pointer(("labs", ctypes.CDLL(None)))  # numba has no cast of its own for that.

    @numba.cfunc("void(intc)")
    def handler(_):
        as_pointer(place)[has_gil()] += 1

    ctypes.CDLL(None).signal(signal.SIGPROF, handler.ctypes)
    return handler, counts


def measure(epoch, counts):
    """Nanoseconds of CPU time a row, and the share of it with the GIL."""
    sum(1 for _ in epoch())
    counts[:], rows, started = 0, 0, time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    while (seconds := time.process_time() - started) < SECONDS:
        rows += sum(len(label) for _, label in epoch())
    signal.setitimer(signal.ITIMER_PROF, 0)
    return seconds / rows * 1e9, counts[1] / counts.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["clicks", "dlrm", "history"])
    parser.add_argument("--contender", choices=["ours", "release"], default="ours")
    arguments = parser.parse_args()
    prepare = importlib.import_module(f"benchmarks.contenders.{arguments.contender}").prepare
    _handler, counts = start_counting()
    print("| Workload | CPU, ns a row | With the GIL | Share |\n|---|--:|--:|--:|")
    for name in arguments.workloads:
        cpu, share = measure(prepare(WORKLOADS[name]), counts)
        print(f"| {name} | {cpu:.0f} | {cpu * share:.1f} | {share:.1%} |")


if __name__ == "__main__":
    main()
