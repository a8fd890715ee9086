"""The best that we can write by hand for the workloads that encode ids.

For files, two threads read ahead, and look each distinct string of a row group up once. For
histories, the log is sorted and encoded once in memory, and two threads copy the rows' windows.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from benchmarks.contenders.by_hand import padded
from benchmarks.contenders.read_ahead_loop import ahead
from benchmarks.workloads import BUCKETS, DATA, DENSE, IDS

BLOCK_ROWS = 4096  # So that the work on a block stays in the processor's cache.


def prepare(workload):
    make, tasks = histories(workload) if workload.history else files(workload)

    def epoch():
        for arrays in ahead(make, tasks()):
            for start in range(0, len(arrays["label"]), workload.batch_size):
                rows = slice(start, start + workload.batch_size)
                batch = {name: torch.from_numpy(array[rows]) for name, array in arrays.items()}
                label = batch.pop("label")
                yield batch, label

    return epoch


def vocabulary(workload, name):
    """The ids, the most frequent first."""
    path = DATA / f"vocabulary-{workload.data}-{name}.parquet"
    if not path.exists():
        ids = pq.read_table(workload.files, columns=[name])[name]
        counts = pc.value_counts(pc.list_flatten(ids) if pa.types.is_list(ids.type) else ids)
        order = [("counts", "descending"), ("values", "ascending")]
        pq.write_table(pa.Table.from_struct_array(counts).sort_by(order), path)
    ids = pq.read_table(path)["values"].to_numpy()
    return pd.Index(ids, dtype=ids.dtype)


def histories(workload):
    log, length = pq.read_table(workload.files), workload.history
    log = log.sort_by([("user", "ascending"), ("time", "ascending")])
    user, item, label = (log[name].to_numpy() for name in ("user", "item", "label"))
    codes = vocabulary(workload, "item").get_indexer(item) + 1
    counts = np.minimum(np.arange(len(log)) - np.searchsorted(user, user), length)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(codes, (0, length)), length)
    masks = np.arange(length) < np.arange(length + 1)[:, None]
    step = workload.batch_size * max(1, 200 // length)

    def make(rows):
        count = counts[rows]
        history = windows[rows - count]
        history *= masks[count]
        return {"item": codes[rows], "item_history": history, "label": label[rows]}

    def tasks():
        return np.split(np.random.default_rng().permutation(len(log)), range(step, len(log), step))

    return make, tasks


def files(workload):
    names = IDS if workload.stacked else ["items"]
    indexes = {name: vocabulary(workload, name) for name in names if workload.fitted}
    texts = [] if workload.data == "dlrm" else IDS if workload.stacked else ["items.list.element"]
    mean, deviation = np.float32(0), np.float32(1)
    if workload.stacked and workload.fitted:
        logs = [np.log1p(one.to_numpy()) for one in pq.read_table(workload.files, columns=DENSE)]
        mean, deviation = np.float32([[one.mean(), one.std()] for one in logs]).T

    def encode(name, ids):
        if pa.types.is_dictionary(ids.type):
            return encode(name, ids.dictionary)[ids.indices.to_numpy()]
        ids = ids.to_numpy(zero_copy_only=False)
        if workload.fitted:
            return indexes[name].get_indexer(ids) + 1
        return (pd.util.hash_array(ids, categorize=False) % np.uint64(BUCKETS)).view(np.int64)

    def rows_of(group):
        arrays = {"label": group["label"].to_numpy()}
        if not workload.stacked:
            lists = group["items"].chunk(0)
            codes = encode("items", lists.flatten())
            return arrays | {"items": padded(codes, lists.offsets.to_numpy(), workload.pad_to)}
        dense = np.log1p(stacked([group[name].to_numpy() for name in DENSE]))
        ids = [np.concatenate([encode(name, one) for one in group[name].chunks]) for name in IDS]
        return arrays | {"dense": (dense - mean) / deviation, "sparse": stacked(ids)}

    def make(path):
        file = pq.ParquetFile(path, read_dictionary=texts)
        numbers = range(file.num_row_groups)
        groups = [rows_of(file.read_row_group(number, use_threads=False)) for number in numbers]
        order = np.random.default_rng().permutation(file.metadata.num_rows)
        return {
            name: np.concatenate([group[name] for group in groups]).take(order, axis=0)
            for name in groups[0]
        }

    return make, lambda: map(str, np.random.default_rng().permutation(workload.files))


def stacked(columns):
    out = np.empty((len(columns[0]), len(columns)), columns[0].dtype)
    for start in range(0, len(out), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        out[block] = np.stack([column[block] for column in columns]).T
    return out
