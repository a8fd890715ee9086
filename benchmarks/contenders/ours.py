"""merlin-loader, with its defaults."""

import importlib

from benchmarks.workloads import BUCKETS, DATA, DENSE, IDS, table_ids, table_vectors
from merlin.loader import Dataset, Workflow, ops


def prepare(workload, name="ours"):
    dataset, transforms = rows(workload), graph(workload)
    if workload.fitted:
        saved = DATA / f"workflow-{workload.data}-{name}"
        if not saved.exists():
            Workflow(transforms).fit(dataset).save(saved)
        transforms = Workflow.load(saved)
    loader_class = importlib.import_module(f"merlin.loader.{workload.framework}").Loader
    loader = loader_class(
        dataset, workload.batch_size, shuffle=True, transforms=transforms, device=workload.device
    )
    return loader.__iter__


def rows(workload):
    cache = "memory" if workload.cached else None
    fills = dict.fromkeys(IDS, 0) if workload.data == "spark" else None  # As the peers do.
    dataset = Dataset(
        workload.files, workload.engine, targets="label", cache=cache, fill_null=fills
    )
    if workload.width:
        dataset.schema["vector"] = dataset.schema["vector"].with_shape((None, workload.width))
    if workload.history:
        return dataset.with_history("item", by="user", order_by="time", length=workload.history)
    return dataset


def graph(workload):
    if workload.lookup:
        combiner = "mean" if workload.data == "bags" else None
        table, ids = table_vectors(), table_ids()
        if workload.cupy_table:
            table = importlib.import_module("cupy").asarray(table)
        return [ops.EmbeddingOperator(table, workload.lookup, "vectors", ids, combiner=combiner)]
    if workload.stacked:
        dense = DENSE >> ops.LogOp()
        dense = dense >> ops.Normalize() if workload.fitted else dense
        ids = IDS >> (ops.Categorify() if workload.fitted else ops.HashBucket(BUCKETS))
        return (dense >> ops.Stack("dense")) + (ids >> ops.Stack("sparse"))
    if workload.history:
        codes = ["item", "item_history"] >> ops.Categorify(shared="item", count_columns=["item"])
        return codes >> ops.Padding(workload.pad_to)
    if workload.fitted:
        return ["items"] >> ops.Categorify() >> ops.Padding(workload.pad_to)
    return [ops.Padding(workload.pad_to)] if workload.pad_to else []
