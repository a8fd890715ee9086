"""Awkward files: a shuffled epoch, opening included, against pyarrow only reading them."""

import argparse
import importlib
import statistics
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders.release import use_release
from benchmarks.workloads import DATA, WORKLOADS

ROWS, WIDE_ROWS, WIDE_COLUMNS, BATCH_SIZE = 2_000_000, 20_000, 5_000, 4096


def clicks():
    return pq.read_table(WORKLOADS["clicks"].files).slice(0, ROWS)


def wide():
    rng = np.random.default_rng(0)
    columns = (rng.integers(0, 1000, WIDE_ROWS, np.int32) for _ in range(WIDE_COLUMNS))
    return pa.table({f"id_{number}": values for number, values in enumerate(columns)})


SHAPES = {
    "31-groups": (clicks, 65_536),
    "10000-groups": (clicks, ROWS // 10_000),
    "5000-columns": (wide, WIDE_ROWS // 4),
}


def file_of(shape: str) -> str:
    path = DATA / "shapes" / f"{shape}.parquet"
    if not path.exists():
        make, group_rows = SHAPES[shape]
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(make(), path.with_suffix(".partial"), group_rows)
        path.with_suffix(".partial").rename(path)
    return str(path)


def epoch(path: str) -> int:
    loader = importlib.import_module("merlin.loader").LoaderBase(path, BATCH_SIZE, shuffle=True)
    return sum(batch.num_rows for batch, _ in loader)


def read(path: str) -> int:
    """On all cores. `pq.read_table` takes several times as long over many groups."""
    return pq.ParquetFile(path, pre_buffer=False).read().num_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", action="store_true", help="measure the last release")
    arguments = parser.parse_args()
    if arguments.release:
        use_release()
    epoch(file_of("31-groups"))  # Loads the kernels.
    print("| file | loader, s | pyarrow, s | ratio |\n|---|--:|--:|--:|")
    for shape in arguments.shapes:
        path, seconds, rows = file_of(shape), {epoch: [], read: []}, set()
        for reader in [*seconds] * arguments.rounds:
            started = time.perf_counter()
            rows.add(reader(path))
            seconds[reader].append(time.perf_counter() - started)
        assert len(rows) == 1
        ours, theirs = map(statistics.median, seconds.values())
        print(f"| {shape} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
