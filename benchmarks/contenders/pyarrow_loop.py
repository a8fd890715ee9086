"""By hand: pyarrow reads a file with its threads and takes a permutation, and NumPy slices."""

import functools

import pyarrow.parquet as pq

from benchmarks.contenders.by_hand import Batcher


def read(path):
    return pq.ParquetFile(path).read()


def prepare(workload):
    load = functools.cache(lambda path: read(path).combine_chunks()) if workload.cached else read

    def shuffled(path, rng):
        table = load(path)
        return table.take(rng.permutation(len(table)))

    return functools.partial(Batcher(workload).epoch, shuffled, workload.files)
