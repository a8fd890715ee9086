"""Peak memory and speed at 10 and 100 times the rows, each size in a process of its own."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import reset_peak, resident_bytes, timed_epoch
from benchmarks.workloads import WORKLOADS
from merlin.loader import Dataset
from merlin.loader.torch import Loader

BUFFER_BYTES = 256_000_000


def measure(copies):
    before = reset_peak()
    with tempfile.TemporaryDirectory() as folder:
        for index, path in enumerate(WORKLOADS["clicks"].files * copies):
            (Path(folder) / f"{index}.parquet").symlink_to(path)
        loader = Loader(Dataset(folder, targets="label"), 4096, shuffle=True)
        rate = statistics.median(timed_epoch(loader.__iter__)[0] for _ in range(3))
    print(json.dumps([loader.dataset.num_rows, rate, resident_bytes("VmHWM") - before]))


def main():
    print("| rows | million rows/s | peak MB above imports | over buffer_size |\n|--:|--:|--:|--:|")
    for copies in ("1", "10", "100"):
        command = [sys.executable, "-m", "benchmarks.scaling", copies]
        rows, rate, peak = json.loads(subprocess.check_output(command))
        print(f"| {rows:,} | {rate / 1e6:.1f} | {peak / 1e6:.0f} | {peak / BUFFER_BYTES:.1f}x |")


if __name__ == "__main__":
    measure(int(sys.argv[1])) if sys.argv[1:] else main()
