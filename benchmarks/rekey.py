"""Loads yesterday's table into today's ids, and measures the memory that this takes.

    python -m benchmarks.rekey

Today a twentieth of the ids are new, and all are in another order. Each load runs in a process of
its own, which reports its peak resident memory beyond the table's weights, mapped pages of the
checkpoint included. The peer reads the whole saved table, and joins the ids with pyarrow.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.measure import alone
from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig

SAMPLE = slice(0, None, 997)


def catalogue(rows, day):
    numbers = np.random.default_rng(day).permutation(rows) + day * (rows // 20)
    return numbers * 0x2545F4914F6CDD1D & (2**62 - 1)


def tables_for(ids, dim, shards, **options):
    config = TableConfig("item", dim=dim, ids=ids, **options)
    return ShardedEmbedding([FeatureConfig("item", config)], shards=shards)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def save(folder, rows, dim):
    tables_for(catalogue(rows, 0), dim, 1).save(folder)


def ours(folder, ids, dim):
    tables = tables_for(ids, dim, 4, initializer=0)
    tables.load(folder, strict=False)
    return tables.lookup({"item": ids[SAMPLE]})["item"]


def whole(folder, ids, dim):
    saved = np.load(folder / "save-0/table-0.weights.0.npy")
    saved_ids = pq.read_table(folder / "save-0/table-0.ids.parquet")["id"].combine_chunks()
    saved[-1] = 0  # New ids take this row.
    rows = pc.index_in(pa.array(ids), saved_ids).fill_null(-1).to_numpy()
    return saved.take(rows, axis=0)[SAMPLE]


def measure(contender, folder, rows, dim):
    contender(folder / "small", catalogue(100, 1), 1)  # Loads the compiled kernels.
    before, ids = peak_bytes(), catalogue(rows, 1)
    start = time.perf_counter()
    sample = contender(folder, ids, dim)
    return time.perf_counter() - start, peak_bytes() - before - 4 * rows * dim, sample


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--dims", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--folder", help="where the checkpoints go; by default a temporary one")
    options = parser.parse_args()

    print(f"{options.rows:,} rows; memory is the peak beyond the table")
    print(f"{'':16}{'dim':>5}{'table GB':>10}{'seconds':>9}{'memory GB':>11}{'bytes an id':>13}")
    for dim in options.dims:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            folder, samples = Path(name), []
            save(folder / "small", 100, 1)
            alone(save, folder, options.rows, dim)
            for label, contender in {"merlin-loader": ours, "whole, pyarrow": whole}.items():
                seconds, extra, sample = alone(measure, contender, folder, options.rows, dim)
                samples.append(sample)
                print(
                    f"{label:16}{dim:5}{4e-9 * options.rows * dim:10.2f}{seconds:9.1f}"
                    f"{extra / 1e9:11.2f}{extra / options.rows:13.0f}"
                )
            np.testing.assert_array_equal(*samples)


if __name__ == "__main__":
    main()
