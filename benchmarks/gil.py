"""The share of an epoch's CPU time in which some thread holds the GIL.

A compiled thread without the GIL asks the interpreter who holds it, some thousands of times a
second. Only Python 3.11 answers that for the whole process.
"""

import argparse
import ctypes
import importlib
import sys
import threading
import time

import numba
import numpy as np

from benchmarks.workloads import WORKLOADS

EPOCHS = 5


def sampler():
    holder = ctypes.CFUNCTYPE(ctypes.c_int64)(("_PyThreadState_UncheckedGet", ctypes.pythonapi))
    sleep = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(("usleep", ctypes.CDLL(None)))

    @numba.njit("void(int64[:])", nogil=True)
    def sample(counts):
        while not counts[0]:
            sleep(200)
            counts[1] += 1
            counts[2] += holder() != 0

    return sample


def measure(epoch, sample):
    """Nanoseconds a row with the GIL, and of CPU time."""
    counts, own = np.zeros(3, np.int64), []
    thread = threading.Thread(target=lambda: (sample(counts), own.append(time.thread_time())))
    sum(1 for _ in epoch())
    wall, cpu = time.perf_counter(), time.process_time()
    thread.start()
    rows = sum(len(label) for _ in range(EPOCHS) for _, label in epoch())
    counts[0] = 1
    thread.join()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu - own[0]
    return wall * counts[2] / counts[1] / rows * 1e9, cpu / rows * 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["clicks", "dlrm", "sessions"])
    parser.add_argument("--contender", choices=["ours", "release"], default="ours")
    arguments = parser.parse_args()
    if sys.version_info[:2] != (3, 11):
        parser.error("this needs Python 3.11")
    prepare = importlib.import_module(f"benchmarks.contenders.{arguments.contender}").prepare
    sample = sampler()
    print("| Workload | CPU, ns a row | With the GIL | Share |\n|---|--:|--:|--:|")
    for name in arguments.workloads:
        held, cpu = measure(prepare(WORKLOADS[name]), sample)
        print(f"| {name} | {cpu:.0f} | {held:.1f} | {held / cpu:.1%} |")


if __name__ == "__main__":
    main()
