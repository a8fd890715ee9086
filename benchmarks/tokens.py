"""Batches by a budget of tokens, on lengths from Zipf distributions, beside batches of one size.

python -m benchmarks.tokens [MILLIONS OF TOKENS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader import Dataset
from merlin.loader.torch import Loader

CAP, BUDGET, RANKS = 2048, 16384, (1, 3, 8)


def write(path, lengths):
    offsets = np.append(0, np.cumsum(lengths))
    items = np.random.default_rng(0).integers(50_000, size=offsets[-1])
    table = {"user": np.arange(len(lengths)), "item": pa.LargeListArray.from_arrays(offsets, items)}
    pq.write_table(pa.table(table), path, row_group_size=len(lengths) // 64 + 1)
    return Dataset(path, cache_dir=path.parent)


def tokens_by_step(loader):
    return [len(features["item__values"]) for features, _ in loader]


def spread(data, ranks, **options):
    """The mean tokens in a batch, and how much more the busiest ranks have than the mean."""
    loaders = (Loader(data, global_size=ranks, global_rank=at, **options) for at in range(ranks))
    tokens = np.array(list(map(tokens_by_step, loaders)))
    return tokens.mean(), tokens.max(0).sum() / tokens.mean(0).sum()


def speed_ratios(data, budget, fixed):
    """The budget's tokens a second over those of fixed batches: by the clock, and by CPU time."""
    loaders, ratios = [Loader(data, **options) for options in (budget, fixed)], []
    for _ in range(6):
        seconds = []
        for loader in loaders:
            started = np.array([time.perf_counter(), time.process_time()])
            tokens_by_step(loader)
            seconds.append([time.perf_counter(), time.process_time()] - started)
        ratios.append(seconds[1] / seconds[0])
    return map(statistics.median, zip(*ratios[1:], strict=True))


def main(millions=100.0):
    print("Full and busiest are for 1, 3 and 8 ranks. Speeds are over fixed batches', on 1 rank.\n")
    print("| power | rows | order | full | busiest | busiest, fixed | speed | speed by CPU time |")
    print("|--:|--:|---|---|---|---|--:|--:|")
    for power in 1.1, 1.5, 2.0:
        mean = np.minimum(np.random.default_rng(0).zipf(power, 10**6), CAP).mean()
        lengths = np.minimum(np.random.default_rng(1).zipf(power, int(millions * 1e6 / mean)), CAP)
        fixed = {"shuffle": True, "batch_size": round(BUDGET / mean)}
        budget = fixed | {"batch_size": 2 * fixed["batch_size"], "max_tokens": {"item": BUDGET}}
        for order in "mixed", "sorted":
            with tempfile.TemporaryDirectory() as folder:
                data = write(
                    Path(folder, "lists.parquet"),
                    np.sort(lengths) if order == "sorted" else lengths,
                )
                means, busiest = zip(
                    *(spread(data, ranks, **budget) for ranks in RANKS), strict=True
                )
                cells = [
                    f"{power} | {len(lengths):,} | {order}",
                    ", ".join(f"{each / BUDGET:.1%}" for each in means),
                    ", ".join(f"{each:.3f}" for each in busiest),
                    ", ".join(f"{spread(data, ranks, **fixed)[1]:.2f}" for ranks in RANKS),
                    *(f"{ratio:.2f}" for ratio in speed_ratios(data, budget, fixed)),
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
