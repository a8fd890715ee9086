"""NVIDIA's merlin-dataloader 23.8. It runs in an environment of its own."""

from functools import partial

from torch import from_numpy, segment_reduce

from benchmarks.contenders.by_hand import padded
from benchmarks.workloads import table_ids, table_vectors
from merlin.dataloader.ops.embeddings import EmbeddingOperator
from merlin.dataloader.torch import Loader
from merlin.io import Dataset
from merlin.schema import Tags


def prepare(workload):
    dataset = Dataset(workload.files, engine="parquet", cpu=True)
    dataset.schema["label"] = dataset.schema["label"].with_tags(Tags.TARGET)
    transforms = None
    if workload.lookup:
        table, ids = table_vectors(), table_ids()
        transforms = [EmbeddingOperator(table, workload.lookup, "vectors", id_lookup_table=ids)]
    loader = Loader(dataset, workload.batch_size, shuffle=True, transforms=transforms, device="cpu")
    if workload.pad_to:
        loader = loader.map(partial(_pad, workload.pad_to))
    return (loader.map(_pool) if workload.data == "bags" else loader).__iter__


def _pad(size, features, label):
    """Merlin's own Padding fails on lists that are longer than `size`."""
    names = [key.removesuffix("__values") for key in features if key.endswith("__values")]
    parts = {name: (features[f"{name}__values"], features[f"{name}__offsets"]) for name in names}
    return {
        name: from_numpy(padded(values.numpy(), offsets.numpy(), size))
        for name, (values, offsets) in parts.items()
    }, label


def _pool(features, label):
    vectors, offsets = features.pop("vectors__values"), features.pop("vectors__offsets")
    return features | {"vectors": segment_reduce(vectors, "mean", offsets=offsets)}, label
