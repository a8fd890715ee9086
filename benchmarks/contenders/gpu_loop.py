"""By hand, for a GPU: threads decode whole files and copy them from pinned memory on a side
stream. The GPU shuffles them, holds the table, and finds and pools the ids."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.workloads import table_ids, table_vectors
from merlin.loader.threads import in_order


def prepare(workload):
    device, size, key = workload.device, workload.batch_size, workload.lookup
    ahead, side = max(2, os.cpu_count() // 4), torch.cuda.Stream()
    pool = ThreadPoolExecutor(ahead)
    if key:
        known, order = torch.from_numpy(table_ids()).to(device).sort()
        vectors = torch.from_numpy(table_vectors()).to(device)[order]
        torch.cuda.synchronize()

    def upload(*chunks):
        dtype = torch.from_numpy(chunks[0]).dtype
        pinned = torch.empty(sum(map(len, chunks)), dtype=dtype, pin_memory=True)
        np.concatenate(chunks, out=pinned.numpy())
        return pinned.to(device, non_blocking=True)

    def pooled(lists, rows):
        ids, bounds = upload(lists.values.to_numpy()), upload(lists.offsets.to_numpy()).long()
        lengths = bounds.diff()[rows]
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        shifts = (bounds[rows] - offsets[:-1]).repeat_interleave(lengths, output_size=len(ids))
        ids = ids[shifts + torch.arange(len(ids), device=device)]
        means = torch.nn.functional.embedding_bag(
            torch.searchsorted(known, ids), vectors, offsets[:-1], mode="mean"
        )
        steps = [offsets[start : start + size + 1] for start in range(0, len(rows), size)]
        return {
            f"{key}__values": ids.tensor_split(offsets[size:-1:size].tolist()),
            f"{key}__offsets": [each - each[0] for each in steps],
            "vectors": means.split(size),
        }

    def load(path):
        table, columns = pq.ParquetFile(path).read(), {}
        with torch.cuda.stream(side):
            rows = torch.randperm(len(table), device=device)
            for name, column in zip(table.column_names, table.columns, strict=True):
                if name == key:
                    columns |= pooled(column.combine_chunks(), rows)
                else:
                    chunks = (chunk.to_numpy() for chunk in column.chunks)
                    columns[name] = upload(*chunks)[rows].split(size)
            return columns, side.record_event()

    def epoch():
        paths = np.random.default_rng().permutation(workload.files)
        for columns, arrived in in_order((pool.submit(load, str(path)) for path in paths), ahead):
            stream = torch.cuda.current_stream()
            stream.wait_event(arrived)
            for name, steps in columns.items():
                for tensor in steps if name.endswith("__offsets") else steps[:1]:
                    tensor.record_stream(stream)
            for tensors in zip(*columns.values(), strict=True):
                batch = dict(zip(columns, tensors, strict=True))
                label = batch.pop("label")
                yield batch, label

    return epoch
