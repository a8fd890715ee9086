"""torch's DataLoader: the hand-written pyarrow loop in persistent workers that share the files."""

import os

import pyarrow.parquet as pq
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.contenders.by_hand import Batcher


class Files(IterableDataset):
    def __init__(self, workload):
        self.batcher, self.files = Batcher(workload), workload.files

    def __iter__(self):
        worker = get_worker_info()
        return self.batcher.epoch(_shuffled, self.files[worker.id :: worker.num_workers])


def _shuffled(path, rng):
    table = pq.ParquetFile(path).read(use_threads=False)
    return table.take(rng.permutation(len(table)))


def prepare(workload):
    workers = min(os.cpu_count(), len(workload.files))
    return DataLoader(Files(workload), None, num_workers=workers, persistent_workers=True).__iter__
