"""merlin-loader, with its defaults."""

import importlib

from benchmarks.workloads import BUCKETS, DENSE, IDS, table_ids, table_vectors
from merlin.loader import Dataset
from merlin.loader.ops import EmbeddingOperator, HashBucket, LogOp, Padding, Stack


def prepare(workload):
    transforms = [Padding(workload.pad_to)] if workload.pad_to else []
    if workload.lookup:
        combiner = "mean" if workload.data == "bags" else None
        table, ids = table_vectors(), table_ids()
        if workload.cupy_table:
            table = importlib.import_module("cupy").asarray(table)
        transforms = [EmbeddingOperator(table, workload.lookup, "vectors", ids, combiner=combiner)]
    if workload.stacked:
        dense = DENSE >> LogOp() >> Stack("dense")
        transforms = dense + (IDS >> HashBucket(BUCKETS) >> Stack("sparse"))
    cache = "memory" if workload.cached else None
    fills = dict.fromkeys(IDS, 0) if workload.data == "spark" else None  # As the peers do.
    dataset = Dataset(
        workload.files, workload.engine, targets="label", cache=cache, fill_null=fills
    )
    if workload.width:
        dataset.schema["vector"] = dataset.schema["vector"].with_shape((None, workload.width))
    loader_class = importlib.import_module(f"merlin.loader.{workload.framework}").Loader
    loader = loader_class(
        dataset, workload.batch_size, shuffle=True, transforms=transforms, device=workload.device
    )
    return loader.__iter__
