"""How long a training loop waits, when its step takes twice the loader's time per batch."""

import time

from benchmarks.contenders import ours
from benchmarks.measure import timed_epoch
from benchmarks.workloads import WORKLOADS


def waiting_share(epoch, step_seconds):
    """Of the time after the first batch: the part spent getting batches, and blocked on threads."""
    loader, batches = epoch.__self__, epoch()
    next(batches)
    blocked, asleep, started = loader.stats()["wait_seconds"], 0.0, time.perf_counter()
    for _ in batches:
        before = time.perf_counter()
        time.sleep(step_seconds)  # Releases the GIL, as a step on an accelerator does.
        asleep += time.perf_counter() - before
    total = time.perf_counter() - started
    return 1 - asleep / total, (loader.stats()["wait_seconds"] - blocked) / total


def main():
    print("| workload | step | waiting for data | with making tensors |\n|---|--:|--:|--:|")
    for name in ("clicks", "clicks-65536", "sessions", "lookup", "bags"):
        epoch = ours.prepare(WORKLOADS[name])
        rate = max(timed_epoch(epoch)[0] for _ in range(3))
        step = 2 * WORKLOADS[name].batch_size / rate
        outside, blocked = sorted(waiting_share(epoch, step) for _ in range(3))[1]
        print(f"| {name} | {step * 1e3:.1f} ms | {blocked:.1%} | {outside:.1%} |")


if __name__ == "__main__":
    main()
