"""Tables in TensorFlow tensors, variables and sharded variables."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays.libraries import TENSORFLOW
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.adapters.framework import FrameworkTable, join_shards
from merlin.loader.tables.adapters.numpy import NumpyTable
from merlin.loader.tables.table import Bags, Table, describe, pooled_dtype


def adapt(source: Any) -> Table | None:
    # TensorFlow exports no name for what its TPU and parameter-server tables have in common.
    sharded = sys.modules.get("tensorflow.python.distribute.sharded_variable")
    if sharded and isinstance(source, sharded.ShardedVariableMixin):
        return join_shards([_framework_table(shard) for shard in source.variables])
    if not TENSORFLOW.owns(source):
        return None
    tf = sys.modules["tensorflow"]
    if not isinstance(source, tf.Variable) and "CPU" in source.device:
        return NumpyTable(np.asarray(source))  # A view, on which our kernels are faster.
    return _framework_table(source)


def _framework_table(source: Any) -> Table:
    shape, dtype = describe(source.shape, source.dtype.name)
    live = isinstance(source, sys.modules["tensorflow"].Variable)
    return FrameworkTable(
        TensorFlowVectors(partial(arrays.take, source), dtype), shape, dtype, live
    )


@dataclass(frozen=True, eq=False)
class TensorFlowVectors:
    take: Callable[[HostArray], Any]
    dtype: np.dtype[Any]

    def read(self, rows: HostArray) -> Any:
        tf = sys.modules["tensorflow"]
        return tf.stop_gradient(tf.cast(self.take(rows), self.dtype))

    def add(self, bags: Bags) -> Any:
        tf, dtype = sys.modules["tensorflow"], pooled_dtype(self.dtype)
        # Using a whole variable as an operand can copy it, so its rows are read first.
        wanted, places = np.unique(bags.rows, return_inverse=True)
        entries = np.stack([bags.owners(), places], axis=1)
        shape = len(bags.offsets) - 1, len(wanted)
        matrix = tf.SparseTensor(entries, bags.weights_as(dtype), shape)
        return tf.sparse.sparse_dense_matmul(matrix, tf.cast(self.read(wanted), dtype))
