"""What the hand-written loops share: from a shuffled Arrow table to batches of tensors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from benchmarks.workloads import BUCKETS, DENSE, IDS, table_ids, table_vectors


class Batcher:
    def __init__(self, workload):
        self.workload = workload
        if workload.lookup:
            self.index = pd.Index(table_ids())
            self.table = torch.from_numpy(table_vectors())

    def epoch(self, shuffled, files):
        """`shuffled(path, rng)` gives a file's rows in random order."""
        rng = np.random.default_rng()
        for path in rng.permutation(files):
            yield from self.batches(shuffled(str(path), rng))

    def batches(self, table):
        return self.cut(*self.arrays(table))

    def arrays(self, table):
        """The work that is done once a file: dense arrays, ragged ids and their table rows."""
        key = self.workload.lookup
        dense, bags = {}, None
        for name, column in zip(table.column_names, table.columns, strict=True):
            array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            if not pa.types.is_nested(array.type):
                dense[name] = (array.fill_null(0) if array.null_count else array).to_numpy()
            elif self.workload.width:
                dense[name] = array.flatten().to_numpy().reshape(-1, self.workload.width)
            elif self.workload.pad_to:
                dense[name] = padded(*_ragged(array), self.workload.pad_to)
            else:
                bags = _ragged(array)
        rows = key and torch.from_numpy(self.index.get_indexer(bags[0] if bags else dense[key]))
        return _stacked(dense) if self.workload.stacked else dense, bags, rows

    def cut(self, dense, bags, rows):
        size, key = self.workload.batch_size, self.workload.lookup
        for start in range(0, len(dense["label"]), size):
            stop = start + size
            batch = {name: torch.from_numpy(array[start:stop]) for name, array in dense.items()}
            if bags:
                batch |= self._pooled(rows, bags[0], bags[1][start : stop + 1])
            elif key:
                batch["vectors"] = torch.index_select(self.table, 0, rows[start:stop])
            label = batch.pop("label")
            yield batch, label

    def _pooled(self, rows, ids, bounds):
        key, span = self.workload.lookup, slice(bounds[0], bounds[-1])
        offsets = torch.from_numpy(bounds - bounds[0])
        vectors = torch.nn.functional.embedding_bag(
            rows[span], self.table, offsets, mode="mean", include_last_offset=True
        )
        values = torch.from_numpy(ids[span])
        return {f"{key}__values": values, f"{key}__offsets": offsets, "vectors": vectors}


def _stacked(columns):
    """With a remainder where we hash, and in blocks that stay in the processor's cache."""
    rows = len(columns["label"])
    dense, sparse = np.empty((rows, len(DENSE)), np.float32), np.empty((rows, len(IDS)), np.int64)
    for start in range(0, rows, 4096):
        block = slice(start, start + 4096)
        dense[block] = np.log1p(np.stack([columns[name][block] for name in DENSE])).T
        ids = np.stack([columns[name][block] for name in IDS])
        sparse[block] = (ids - ids // BUCKETS * BUCKETS).T  # NumPy vectorises //, but not %.
    return {"dense": dense, "sparse": sparse, "label": columns["label"]}


def _ragged(array):
    offsets = array.offsets.to_numpy().astype(np.int64)
    return array.flatten().to_numpy(), offsets - offsets[0]


def padded(values, offsets, size):
    lengths = np.diff(offsets)
    kept = np.minimum(lengths, size)
    out = np.zeros((len(lengths), size), values.dtype)
    runs = np.stack([kept, lengths - kept], 1).ravel()
    keep = np.repeat(np.tile([True, False], len(lengths)), runs)
    out[np.arange(size) < kept[:, None]] = values[keep]
    return out
