"""The hand-written pyarrow loop, with threads that read, permute and prepare two files ahead."""

import functools
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq

from benchmarks.contenders.by_hand import Batcher

AHEAD = 2


def read(path):
    return pq.ParquetFile(path).read(use_threads=False)


def ahead(function, items):
    pending = deque()
    with ThreadPoolExecutor(AHEAD) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prepare(workload, read=read):
    load = functools.cache(lambda path: read(path).combine_chunks()) if workload.cached else read
    batcher = Batcher(workload)

    def prepared(path):
        table = load(path)
        return batcher.arrays(table.take(np.random.default_rng().permutation(len(table))))

    def epoch():
        for arrays in ahead(
            prepared, map(str, np.random.default_rng().permutation(workload.files))
        ):
            yield from batcher.cut(*arrays)

    return epoch
