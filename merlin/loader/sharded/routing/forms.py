"""The frameworks' ragged, nested and sparse tensors, as columns on the host."""

import math
import sys
from typing import Any

import numpy as np

from merlin.loader.arrays import to_numpy
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.columns import Column, ListColumn, ScalarColumn
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.leaves import nest
from merlin.loader.kernels.memory import HostArray


def host_column(value: Any, is_sequence: bool = False) -> Column:
    """Any kind of input as a column. The entries of a sparse tensor are its values."""
    if isinstance(value, np.ndarray | Column):
        return as_column(value).cpu()
    if is_instance(value, "tensorflow", "RaggedTensor"):
        return ListColumn(_values(value.values), to_numpy(value.row_splits))
    if is_instance(value, "tensorflow", "SparseTensor"):
        shape = to_numpy(value.dense_shape).tolist()
        return _from_sparse(to_numpy(value.indices), to_numpy(value.values), shape, is_sequence)
    if is_instance(value, "jax.experimental.sparse", "BCOO"):
        value = value.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
        indices = to_numpy(value.indices)
        stored = (indices < value.shape).all(axis=1)  # JAX pads with indices past the end.
        values = to_numpy(value.data)[stored]
        return _from_sparse(indices[stored], values, value.shape, is_sequence)
    if is_instance(value, "torch", "Tensor") and value.is_nested:
        return _from_nested(value)
    if is_sparse(value):
        value = value.to_sparse_coo()  # Not coalesced, which would add ids together.
        indices, values = to_numpy(value._indices()).T, to_numpy(value._values())
        return _from_sparse(indices, values, value.shape[: indices.shape[1]], is_sequence)
    return as_column(value).cpu()


def is_sparse(value: Any) -> bool:
    if is_instance(value, "torch", "Tensor"):
        return not value.is_nested and value.layout != sys.modules["torch"].strided
    kinds = ("tensorflow", "SparseTensor"), ("jax.experimental.sparse", "BCOO")
    return any(is_instance(value, *kind) for kind in kinds)


def _values(value: Any) -> Any:
    return (
        host_column(value) if is_instance(value, "tensorflow", "RaggedTensor") else to_numpy(value)
    )


def _from_nested(tensor: Any) -> Column:
    torch = sys.modules["torch"]
    if tensor.layout == torch.jagged and tensor.lengths() is None:
        offsets = to_numpy(tensor.offsets())
        return ListColumn(to_numpy(tensor.values())[offsets[0] : offsets[-1]], offsets - offsets[0])
    rows = tensor.unbind()
    return ListColumn(to_numpy(torch.cat(rows)), np.cumsum([0, *map(len, rows)]))


def _from_sparse(indices: HostArray, values: HostArray, shape: Any, is_sequence: bool) -> Column:
    if ((indices < 0) | (indices >= tuple(shape))).any():
        raise ValueError(f"a sparse tensor has indices outside its shape {tuple(shape)}.")
    if is_sequence and len(shape) == 2:  # An entry's place matters, gaps included.
        places, length = tuple(indices.T), indices[:, 1].max(initial=0) + 1
        dense = np.zeros((shape[0], length, *values.shape[1:]), values.dtype)
        if values.dtype == object:  # A gap must hold a string too.
            dense[:] = type(values.flat[0])() if values.size else ""
        valid = np.zeros(dense.shape[:2], bool)
        dense[places], valid[places] = values, True
        return ScalarColumn(dense, valid)
    outer = tuple(shape[:-1]) or tuple(shape)
    bags = np.ravel_multi_index(tuple(indices.T[: len(outer)]), outer) if len(values) else []
    offsets = np.concatenate([[0], np.cumsum(np.bincount(bags, minlength=math.prod(outer)))])
    column = ListColumn(values[np.lexsort(indices.T[::-1])], offsets)
    return nest(column, regular_offsets(outer))


def regular_offsets(shape: tuple[int, ...]) -> list[HostArray]:
    """The offsets that describe each axis but the first of a dense array."""
    axes = range(1, len(shape))
    return [np.arange(math.prod(shape[:axis]) + 1, dtype=np.int64) * shape[axis] for axis in axes]
