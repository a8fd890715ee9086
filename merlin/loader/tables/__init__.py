"""The id index, and one small adapter for each kind of embedding table."""

import os
from typing import Any

import numpy as np

from merlin.loader.arrays import standard
from merlin.loader.tables import jax, keras, tensorflow, torch
from merlin.loader.tables.numpy import NpyFileTable, NumpyTable
from merlin.loader.tables.shards import join_shards
from merlin.loader.tables.table import Table


def as_table(embeddings: Any, mmap: bool = False) -> Table:
    if isinstance(embeddings, str | os.PathLike):
        return NpyFileTable(embeddings, mmap)
    if isinstance(embeddings, np.ndarray):
        return NumpyTable(embeddings)
    if isinstance(embeddings, list | tuple):
        if embeddings and isinstance(embeddings[0], list | tuple):
            return NumpyTable(np.array(embeddings))
        if any(map(standard.owns, embeddings)):
            raise TypeError("A CuPy table cannot be in shards. Join them with cupy.concatenate.")
        return join_shards([as_table(shard, mmap) for shard in embeddings])
    for adapt in (keras.adapt, torch.adapt, tensorflow.adapt, jax.adapt):
        if (table := adapt(embeddings)) is not None:
            return table
    if isinstance(embeddings, Table):
        return embeddings
    raise TypeError(
        "embeddings must be an array, a tensor, a variable, an Embedding layer, the path of a .npy "
        f"file, sharded.table(name) or a list of row shards; got {type(embeddings).__name__}."
    )
