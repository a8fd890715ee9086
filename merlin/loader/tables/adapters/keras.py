"""Tables in Keras `Embedding` layers and variables, on any backend."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.adapters.framework import FrameworkTable, padded
from merlin.loader.tables.adapters.numpy import NumpyTable
from merlin.loader.tables.adapters.tensorflow import TensorFlowVectors
from merlin.loader.tables.table import Bags, Table, describe


def adapt(source: Any) -> Table | None:
    keras: Any = sys.modules.get("keras")
    if not hasattr(keras, "Variable"):  # Not imported, or older than Keras 3.
        return None
    if isinstance(source, keras.layers.Embedding):
        # A call, unlike the weights, includes quantisation and LoRA, and builds a new layer.
        take = source
        shape, dtype = describe((source.input_dim, source.output_dim), source.compute_dtype)
    elif isinstance(source, keras.Variable):
        take = partial(_take, source)
        shape, dtype = describe(source.shape, source.dtype)
    else:
        return None
    on_tensorflow = keras.backend.backend() == "tensorflow"
    vectors = TensorFlowVectors(take, dtype) if on_tensorflow else _HostVectors(take, dtype)
    return FrameworkTable(vectors, shape, dtype, live=True)


def _take(variable: Any, rows: HostArray) -> Any:
    return arrays.take(variable.value, rows)


@dataclass(frozen=True, eq=False)
class _HostVectors:
    take: Callable[[HostArray], Any]
    dtype: np.dtype[Any]

    def read(self, rows: HostArray) -> HostArray:
        return arrays.to_numpy(self.take(padded(rows)))[: len(rows)].astype(self.dtype)

    def add(self, bags: Bags) -> HostArray:
        wanted, places = np.unique(bags.rows, return_inverse=True)
        table = NumpyTable(self.read(wanted))
        return table.pool(replace(bags, rows=places), np.zeros(table.shape[1], self.dtype))
