"""The hand-written loop with Polars, which reads and permutes on all cores."""

import functools

import polars as pl

from benchmarks.contenders.by_hand import Batcher


def prepare(workload):
    load = pl.read_parquet
    if workload.cached:
        load = functools.cache(lambda path: pl.read_parquet(path).rechunk())

    def shuffled(path, rng):
        frame = load(path)
        return frame[rng.permutation(len(frame))].to_arrow()

    return functools.partial(Batcher(workload).epoch, shuffled, workload.files)
