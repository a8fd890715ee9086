"""Every kind of table, made from a NumPy array, and every loader."""

import importlib

import numpy as np
import pytest

from merlin.loader import LoaderBase
from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig

LOADERS = ["numpy", "torch", "tensorflow", "jax"]


def loader_class(name):
    if name == "numpy":
        return LoaderBase
    pytest.importorskip(name)
    return importlib.import_module(f"merlin.loader.{name}").Loader


def flat(features):
    return features.to_dict() if hasattr(features, "to_dict") else features


def torch_tensor(array, dtype="float32"):
    torch = pytest.importorskip("torch")
    return torch.tensor(array).to(getattr(torch, dtype))


def torch_embedding(array, dtype="float32", **options):
    modules = pytest.importorskip("torch").nn
    return modules.Embedding.from_pretrained(torch_tensor(array, dtype), freeze=False, **options)


def torch_shards(array, dtype="float32"):
    return [torch_embedding(part, dtype) for part in np.array_split(array, 3)]


def tf_tensor(array, dtype="float32"):
    return pytest.importorskip("tensorflow").cast(array, dtype)


def tf_variable(array, dtype="float32"):
    return pytest.importorskip("tensorflow").Variable(tf_tensor(array, dtype))


def tf_sharded_variable(array, dtype="float32"):
    shards = [tf_variable(part, dtype) for part in np.array_split(array, 3)]
    sharded = importlib.import_module("tensorflow.python.distribute.sharded_variable")
    return sharded.ShardedVariable(shards)


def keras_embedding(array, dtype="float32"):
    layer = pytest.importorskip("keras").layers.Embedding(*array.shape, dtype=dtype)
    layer.build()
    layer.set_weights([array])
    return layer


def keras_variable(array, dtype="float32"):
    return keras_embedding(array, dtype).embeddings


def jax_array(array, dtype="float32"):
    return pytest.importorskip("jax").numpy.asarray(array, dtype)


def jax_row_sharded(array, dtype="float32", axes=("rows",)):
    jax = pytest.importorskip("jax")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 2)), ("rows", "columns"))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
    return jax.device_put(jax_array(array, dtype), sharding)


def jax_blocks(array, dtype="float32"):
    """On a CPU, only these take the compiled path that every table on an accelerator takes."""
    return jax_row_sharded(array, dtype, ("rows", "columns"))


def numpy_array(array, dtype="float32"):
    return array.astype(pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)


def numpy_shards(array, dtype="float32"):
    return np.split(numpy_array(array, dtype), [0, 1, 5])


def mixed_shards(array, dtype="float32"):
    makers = numpy_array, tf_variable, torch_tensor, jax_array
    return [make(part, dtype) for make, part in zip(makers, np.array_split(array, 4), strict=True)]


def sharded_table(array):
    table = TableConfig("table", *array.shape, initializer=array, sharding="mod")
    return ShardedEmbedding([FeatureConfig("id", table)], shards=3).table("table")


OF_ANY_TYPE = [
    *(numpy_array, numpy_shards, mixed_shards),
    *(torch_tensor, torch_embedding, torch_shards),
    *(tf_tensor, tf_variable, tf_sharded_variable, keras_embedding, keras_variable),
    *(jax_array, jax_row_sharded, jax_blocks),
]
TABLES = [*OF_ANY_TYPE, sharded_table]
