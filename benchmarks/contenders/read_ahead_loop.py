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


def prepare(workload, read=read):
    load = functools.cache(lambda path: read(path).combine_chunks()) if workload.cached else read
    batcher, pool = Batcher(workload), ThreadPoolExecutor(AHEAD)

    def prepared(path):
        table = load(path)
        return batcher.arrays(table.take(np.random.default_rng().permutation(len(table))))

    def epoch():
        pending = deque()
        for path in np.random.default_rng().permutation(workload.files):
            pending.append(pool.submit(prepared, str(path)))
            if len(pending) > AHEAD:
                yield from batcher.cut(*pending.popleft().result())
        while pending:
            yield from batcher.cut(*pending.popleft().result())

    return epoch
