"""NVIDIA's merlin-dataloader 23.8. It runs in an environment of its own."""

from torch import segment_reduce

from benchmarks.workloads import table_ids, table_vectors
from merlin.dataloader.ops.embeddings import EmbeddingOperator
from merlin.dataloader.ops.padding import Padding
from merlin.dataloader.torch import Loader
from merlin.io import Dataset
from merlin.schema import Tags


def prepare(workload):
    dataset = Dataset(workload.files, engine="parquet", cpu=True)
    dataset.schema["label"] = dataset.schema["label"].with_tags(Tags.TARGET)
    transforms = None
    if workload.pad_to:
        lists = [column.name for column in dataset.schema if column.is_list]
        transforms = lists >> Padding(workload.pad_to, 0)
    if workload.lookup:
        table, ids = table_vectors(), table_ids()
        transforms = [EmbeddingOperator(table, workload.lookup, "vectors", id_lookup_table=ids)]
    loader = Loader(dataset, workload.batch_size, shuffle=True, transforms=transforms, device="cpu")
    return (loader.map(_pool) if workload.data == "bags" else loader).__iter__


def _pool(features, label):
    vectors, offsets = features.pop("vectors__values"), features.pop("vectors__offsets")
    return features | {"vectors": segment_reduce(vectors, "mean", offsets=offsets)}, label
