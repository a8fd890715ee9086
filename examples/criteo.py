"""Click logs in the shape of Criteo's: a label, 13 counts and 26 hexadecimal ids.

`write_criteo` makes some up. As a script, this converts Criteo's own days for dlrm.py's --data:

    python examples/criteo.py day_0.gz day_1.gz clicks/
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader import Dataset

COUNTS = [f"I{number}" for number in range(1, 14)]
IDS = [f"C{number}" for number in range(1, 27)]


def read_criteo(days: list[Path]) -> Dataset:
    """The types are given, so that a day whose ids happen to be all digits reads like any other."""
    dtypes = dict.fromkeys(COUNTS, "int64") | dict.fromkeys(IDS, "hex")
    return Dataset(days, names=["label", *COUNTS, *IDS], dtypes=dtypes, targets="label")


def write_criteo(folder: Path, rows: int, files: int = 4) -> None:
    """A click follows from two counts and from every id's own appeal. A twentieth are null."""
    rng = np.random.default_rng(0)
    columns, odds = {}, np.full(rows, -1.0)
    for name, effect in zip(COUNTS, [0.5, -0.5] + [0] * 11, strict=True):
        counts, null = rng.lognormal(1, 1, rows).astype(np.int32) - 1, rng.random(rows) < 0.05
        columns[name] = pa.array(counts, mask=null)
        odds += effect * np.log1p(counts.clip(0)) * ~null
    for name, size in zip(IDS, np.geomspace(3, 5000, len(IDS)).astype(int), strict=True):
        ids, null = rng.zipf(1.3, rows) % size, rng.random(rows) < 0.05
        names = pa.array(np.char.mod("%08x", rng.integers(0, 2**32, size)))
        columns[name] = names.take(pa.array(ids, mask=null))
        odds += rng.normal(0, 0.5, size)[ids] * ~null
    table = pa.table({"label": (odds > rng.logistic(size=rows)).astype(np.int32), **columns})

    unfinished, each = folder.with_suffix(".unfinished"), -(-rows // files)
    unfinished.mkdir(parents=True, exist_ok=True)
    for day in range(files):
        part = table.slice(day * each, each)
        pq.write_table(part, unfinished / f"day-{day}.parquet", row_group_size=20_000)
    unfinished.rename(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Convert Criteo's raw days to Parquet.")
    parser.add_argument("days", type=Path, nargs="+")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    print(read_criteo(options.days).to_parquet(options.folder))
