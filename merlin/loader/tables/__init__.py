"""The id index, and one small adapter for each kind of embedding table."""

import os
from typing import Any

import numpy as np

from merlin.loader.tables.numpy import NpyFileTable, NumpyTable
from merlin.loader.tables.table import Table


def as_table(embeddings: Any, mmap: bool = False) -> Table:
    if isinstance(embeddings, str | os.PathLike):
        return NpyFileTable(embeddings, mmap)
    if isinstance(embeddings, np.ndarray):
        return NumpyTable(embeddings)
    if isinstance(embeddings, Table):
        return embeddings
    raise TypeError(
        f"embeddings must be an array or the path of a .npy file, got {type(embeddings).__name__}."
    )
