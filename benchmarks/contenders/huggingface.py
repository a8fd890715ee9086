"""Hugging Face streaming, with its shuffle buffer, in Arrow batches to avoid Python rows."""

import datasets

from benchmarks.contenders.by_hand import Batcher


def prepare(workload):
    stream = datasets.IterableDataset.from_parquet(workload.files).with_format("arrow")
    stream, batcher = stream.shuffle(seed=0, buffer_size=10_000), Batcher(workload)

    def epoch():
        for table in stream.iter(workload.batch_size):
            yield from batcher.batches(table)

    return epoch
