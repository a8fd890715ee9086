"""What cutting large row groups into runs gains and costs, on data that is sorted by its label.

Whole groups are what a loader gives once it has loaded a state of version 1.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader import LoaderBase

ROWS, COLUMNS, BATCH_SIZE, EPOCHS = 2**23, 24, 4096, 3
DISTINCT = (10, 1_000, 30_000, 2**40)  # The last outgrows its dictionary.


def write(path: Path, group_rows: int) -> None:
    rng = np.random.default_rng(0)
    ids = {f"id{at}": rng.integers(DISTINCT[at % 4], size=2**20) for at in range(COLUMNS - 1)}
    tables = [
        pa.table({"label": np.full(2**20, 2 * at // ROWS), **ids}) for at in range(0, ROWS, 2**20)
    ]
    pq.write_table(pa.concat_tables(tables), path, group_rows)


def measure(path: Path, cuts_groups: bool) -> str:
    loader = LoaderBase(path, BATCH_SIZE, shuffle=True)
    runtime, seconds, rates = loader._runtime, [], []
    runtime.restored(replace(runtime.config.plan, cuts_groups=cuts_groups))
    for _ in range(EPOCHS):
        started = time.perf_counter()
        rates += [features["label"].values.sum() / BATCH_SIZE for features, _ in loader]
        seconds.append(time.perf_counter() - started)
    error = np.sqrt(np.mean(np.square(np.array(rates) - 0.5)))
    return f"{error:.3f} | {seconds[0]:.2f} | {min(seconds[1:]):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group_rows", type=int, nargs="*", default=[2**20])
    print("| rows in a group | read as | label-rate error | first epoch, s | later epochs, s |")
    print("|--:|---|--:|--:|--:|")
    for group_rows in parser.parse_args().group_rows:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "sorted.parquet", group_rows)
            with LoaderBase(path, BATCH_SIZE, shuffle=True) as warming:
                next(warming)  # Loads the kernels.
            for name, cuts_groups in {"whole groups": False, "runs": True}.items():
                print(f"| {group_rows:,} | {name} | {measure(path, cuts_groups)} |", flush=True)


if __name__ == "__main__":
    main()
