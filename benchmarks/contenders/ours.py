"""merlin-loader, with its defaults."""

import importlib

from benchmarks.workloads import table_ids, table_vectors
from merlin.loader import Dataset
from merlin.loader.ops import EmbeddingOperator, Padding


def prepare(workload):
    transforms = [Padding(workload.pad_to)] if workload.pad_to else []
    if workload.lookup:
        combiner = "mean" if workload.data == "bags" else None
        table, ids = table_vectors(), table_ids()
        transforms = [EmbeddingOperator(table, workload.lookup, "vectors", ids, combiner=combiner)]
    dataset = Dataset(workload.files, targets="label", cache="memory" if workload.cached else None)
    loader_class = importlib.import_module(f"merlin.loader.{workload.framework}").Loader
    loader = loader_class(dataset, workload.batch_size, shuffle=True, transforms=transforms)
    return loader.__iter__
