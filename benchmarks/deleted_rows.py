"""A Delta table with 1% of its rows deleted, against the same files read as plain Parquet."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import deltalake
import numpy as np
import pyarrow.parquet as pq

from benchmarks.workloads import WORKLOADS
from merlin.loader import Dataset, LoaderBase
from tests.lakehouse.tables import live_adds, set_vector

BATCH_SIZE, DELETED = 4096, 0.01


def make_table(files: list[str], folder: Path) -> None:
    for file in files:
        os.symlink(file, folder / Path(file).name)
    deltalake.convert_to_deltalake(folder, configuration={"delta.enableDeletionVectors": "true"})
    rng = np.random.default_rng(0)
    for add in live_adds(folder):
        rows = pq.read_metadata(folder / add["path"]).num_rows
        set_vector(folder, add, rng.choice(rows, round(DELETED * rows), replace=False))


def rows_a_second(source: list[str] | Path, shuffle: bool) -> float:
    """Of one epoch. Making the data set is not timed."""
    dataset = Dataset(source)
    started = time.perf_counter()
    with LoaderBase(dataset, BATCH_SIZE, shuffle=shuffle) as loader:
        rows = sum(batch.num_rows for batch, _ in loader)
    assert rows == dataset.num_rows
    return rows / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["clicks", "sessions"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| data | shuffle | files, M rows/s | table, M rows/s | ratio |\n|---|---|--:|--:|--:|")
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            make_table(files := WORKLOADS[name].files, Path(folder))
            for shuffle in True, False:
                pairs = [
                    [rows_a_second(source, shuffle) for source in (files, Path(folder))]
                    for _ in range(1 + arguments.rounds)
                ]
                plain, table = map(statistics.median, zip(*pairs[1:], strict=True))  # Warm ones.
                rates = f"{plain / 1e6:.1f} | {table / 1e6:.1f}"
                print(f"| {name} | {shuffle} | {rates} | {table / plain:.2f} |")


if __name__ == "__main__":
    main()
