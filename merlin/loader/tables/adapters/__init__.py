"""One file for each kind of table. Its `adapt(source)` gives a `Table`, or None for other kinds."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from merlin.loader.tables.adapters import cupy, jax, keras, numpy, tensorflow, torch
from merlin.loader.tables.adapters.framework import join_shards
from merlin.loader.tables.table import Table

_ADAPTERS: tuple[Callable[[Any], Table | None], ...] = (
    numpy.adapt,
    cupy.adapt,
    keras.adapt,  # Before the frameworks, since a Keras variable can pass for TensorFlow's.
    torch.adapt,
    tensorflow.adapt,
    jax.adapt,
)


def load_source(source: object, mmap: bool) -> object:
    """`source` with its files read in, or with `mmap` mapped."""
    if isinstance(source, str | os.PathLike):
        if mmap:
            return as_table(source)
        return numpy.NpyFileTable(source, mapped=False).array
    if isinstance(source, list | tuple):
        if source and isinstance(source[0], list | tuple):
            return np.array(source)
        return [load_source(shard, mmap) for shard in source]
    # An array whose rows are not contiguous is copied, and only the copy should be kept.
    return numpy.NumpyTable(source).array if isinstance(source, np.ndarray) else source


def as_table(source: object) -> Table:
    """A list is row shards, and a path is mapped."""
    if isinstance(source, list | tuple):
        return join_shards([as_table(shard) for shard in source])
    for adapt in _ADAPTERS:
        if (table := adapt(source)) is not None:
            return table
    if isinstance(source, Table):
        return source
    raise TypeError(
        "embeddings must be an array, a tensor, a variable, an Embedding layer, the path of a .npy "
        f"file, sharded.table(name) or a list of row shards; got {type(source).__name__}."
    )
