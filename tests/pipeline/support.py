"""Data sets whose rows have ids from 0, in any layout, and ways to read the ids back."""

import json
import threading
from itertools import accumulate, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader import Dataset, LoaderBase
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.memory import MemorySource

ROW_BYTES = 12
"""What a row of one int64 takes of `buffer_size`."""


def numbered(rows):
    return pa.table({"id": np.arange(rows, dtype=np.int64)})


def write_files(folder, layout, table=None):
    """Write a Parquet file for each list of row-group sizes in `layout`."""
    table = numbered(sum(map(sum, layout))) if table is None else table
    folder.mkdir(exist_ok=True)
    start = 0
    for number, groups in enumerate(layout):
        with pq.ParquetWriter(folder / f"part-{number:02}.parquet", table.schema) as writer:
            for rows in groups:
                writer.write_table(table.slice(start, rows), row_group_size=max(rows, 1))
                start += rows
    return folder


class Watched(MemorySource):
    """A table in groups of chosen sizes, which notes each read and first calls `on_read`."""

    def __init__(self, group_rows, on_read):
        super().__init__(numbered(sum(group_rows)))
        self.group_rows, self.starts = list(group_rows), [0, *accumulate(group_rows)]
        self.reads, self.on_read = [], on_read

    def read(self, group, names):
        self.reads.append(group)
        if self.on_read:
            self.on_read(group)
        return self._slice(self.starts[group], self.group_rows[group], names)

    def locate(self, group):
        return f"group {group}"


def grouped(group_rows, on_read=None):
    return Dataset(contents_of(Dataset(numbered(0))).with_rows(Watched(group_rows, on_read)))


def reads(dataset):
    return contents_of(dataset).source.reads


def ids(step):
    """The ids of one step's real rows."""
    features = step[0]
    values = features["id"].values
    return (values[features["__mask__"].values] if "__mask__" in features else values).tolist()


def batches(loader, steps=None):
    return [ids(step) for step in islice(loader, steps)]


def flat(lists):
    return [item for each in lists for item in each]


def on_ranks(dataset, ranks, batch_size, **options):
    return [
        LoaderBase(dataset, batch_size, global_size=ranks, global_rank=rank, **options)
        for rank in range(ranks)
    ]


def stored(loader):
    return json.loads(json.dumps(loader.state_dict()))


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("merlin-loader")}
