"""What the hand-written loops share: from a shuffled Arrow table to batches of tensors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from benchmarks.workloads import table_ids, table_vectors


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
        size, key = self.workload.batch_size, self.workload.lookup
        dense, bags = {}, None
        for name, column in zip(table.column_names, table.columns, strict=True):
            array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            if not pa.types.is_nested(array.type):
                dense[name] = array.to_numpy()
            elif self.workload.pad_to:
                dense[name] = padded(*_ragged(array), self.workload.pad_to)
            else:
                bags = _ragged(array)
        if key:
            rows = torch.from_numpy(self.index.get_indexer(bags[0] if bags else dense[key]))
        for start in range(0, len(table), size):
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
