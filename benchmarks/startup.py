"""Seconds to import the package, and then to the first batch of a small file."""

import os
import statistics
import subprocess
import sys
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq

SCRIPT = """
import time
started = time.perf_counter()
from merlin.loader import Dataset, LoaderBase
imported = time.perf_counter()
next(LoaderBase(Dataset("small.parquet"), 256, shuffle=True))
print(imported - started, time.perf_counter() - imported)
"""


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory() as folder:
        ids = range(10_000)
        table = pa.table({"id": ids, "history": [[i] * (i % 5) for i in ids]})
        pq.write_table(table, f"{folder}/small.parquet", row_group_size=2500)
        options = {"cwd": folder, "env": os.environ | {"NUMBA_CACHE_DIR": f"{folder}/kernels"}}
        runs = [
            subprocess.check_output([sys.executable, "-c", SCRIPT], **options) for _ in range(6)
        ]
    imports, firsts = zip(*(map(float, run.split()) for run in runs), strict=True)
    print("| import | first batch, compiling | first batch, kernels cached |\n|--:|--:|--:|")
    cached = statistics.median(firsts[1:])
    print(f"| {statistics.median(imports):.2f} s | {firsts[0]:.1f} s | {cached:.2f} s |")


if __name__ == "__main__":
    main()
