"""Measures one contender on one workload in this process, and prints the result as JSON."""

import importlib
import json
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.workloads import WORKLOADS

SLOW_SECONDS = 10
"""A peer whose first epoch takes longer is timed on that epoch alone."""
TIMED_EPOCHS = 2


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes(field: str = "VmRSS") -> int:
    """From Linux; `VmHWM` is the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def on_host(tensor):
    return np.asarray(tensor.cpu() if getattr(tensor, "is_cuda", False) else tensor)


def delivered(epoch, device: str, arrives_there: bool):
    """`epoch` with its tensors on `device`. It ends only when the last copy has."""
    torch = importlib.import_module("torch")

    def move(tensor):
        return torch.as_tensor(tensor).to(device, non_blocking=True)

    def moved_epoch():
        for features, label in epoch():
            if not arrives_there:
                features, label = {name: move(each) for name, each in features.items()}, move(label)
            yield features, label
        torch.get_device_module(device).synchronize()

    return moved_epoch


def checked_epoch(epoch) -> dict:
    """One epoch, with sums that any order of the same rows gives. Summing is not timed."""
    sums, rows, seconds, first = Counter(), 0, 0.0, None
    resumed = time.perf_counter()
    for features, label in epoch():
        seconds += time.perf_counter() - resumed
        rows, first = rows + len(label), first or seconds
        chosen = on_host(label).ravel() == 1
        for name, tensor in features.items():
            values = on_host(tensor)
            if not name.endswith("__offsets"):
                sums[name] += np.nansum(values, dtype=np.float64)
            if "__" not in name:  # Shows that the features still belong to their labels.
                sums[f"{name} where label"] += np.nansum(values[chosen], dtype=np.float64)
        resumed = time.perf_counter()
    timing = {"rate": [rows / seconds], "first": [first], "slow": seconds > SLOW_SECONDS}
    return {"sums": {**sums, "rows": rows}, **timing}


def timed_epoch(epoch) -> tuple[float, float]:
    """Rows a second, and seconds to the first batch."""
    rows, first, started = 0, None, time.perf_counter()
    for _, label in epoch():
        rows += len(label)
        first = first or time.perf_counter() - started
    return rows / (time.perf_counter() - started), first


def main(contender: str, workload: str, warm_up: str = "check") -> None:
    warnings.simplefilter("ignore")  # The peers hand torch read-only memory.
    module = importlib.import_module(f"benchmarks.contenders.{contender}")
    epoch = module.prepare(WORKLOADS[workload])
    if device := WORKLOADS[workload].device:
        epoch = delivered(epoch, device, arrives_there=contender in ("ours", "release", "gpu_loop"))
    before = reset_peak()
    if warm_up == "check":
        result = checked_epoch(epoch)
    else:
        timed_epoch(epoch)
        result = {}
    if contender in ("ours", "release"):  # Their first epoch may have waited for the compiler.
        result["slow"] = False
    if not result.get("slow"):
        rates, firsts = zip(*(timed_epoch(epoch) for _ in range(TIMED_EPOCHS)), strict=True)
        result |= {"rate": rates, "first": firsts}
    print(json.dumps(result | {"memory": [resident_bytes("VmHWM") - before]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
