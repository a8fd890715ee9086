"""torch's DataLoader: the hand-written pyarrow loop in persistent workers that share the files."""

import os
from dataclasses import replace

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
    # Each tensor from a worker costs a segment of shared memory, so few large ones are sent.
    is_dense = workload.data != "bags"
    sent = replace(workload, batch_size=65_536) if is_dense else workload
    workers = min(os.cpu_count(), len(workload.files))
    loader = DataLoader(Files(sent), None, num_workers=workers, persistent_workers=True)

    def epoch():
        for features, label in loader:
            parts = (each.split(workload.batch_size) for each in (*features.values(), label))
            for *tensors, labels in zip(*parts, strict=True):
                yield dict(zip(features, tensors, strict=True)), labels

    return epoch if is_dense else loader.__iter__
