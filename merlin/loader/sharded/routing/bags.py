"""Brings every kind of input to one form: flat ids, and the bounds of the bags to pool."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader.arrays import to_numpy
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.columns import Column, ListColumn, ScalarColumn
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.flat import ROW_MASK, unflatten
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.ids import TableIds


@dataclass(frozen=True, eq=False)
class FeatureBags:
    """Bag `j` of a sample is `ids[starts[sample, j]:stops[sample, j]]`.

    `ids` are int64 rows of the table, and negative where absent. `weights` is float32 and
    parallel to it. `shape` is how one sample's bags are arranged: `()` for a single bag.
    """

    ids: HostArray
    weights: HostArray | None
    starts: HostArray
    stops: HostArray
    shape: tuple[int, ...]


def read_bags(
    inputs: Mapping[str, Any], name: str, weights: Any, table: int | TableIds, length: int | None
) -> FeatureBags:
    """Feature `name` of `inputs`, for a table of that size or ids. `weights` may name an input."""
    column = _host_column(_find(inputs, name), length)
    levels, values = _levels(column), leaf(column)
    present = _present(inputs, name, column)
    if weights is not None and length and len(levels) < 2:
        raise ValueError("a sequence is not pooled, so it takes no weights.")
    starts, stops, shape = _bounds(levels, column, length)
    if ROW_MASK in inputs:
        rows = _host_column(inputs[ROW_MASK]).values
        if rows.shape != (len(column),):
            raise ValueError(f"it has {len(column)} rows, but {ROW_MASK} has shape {rows.shape}.")
        stops = np.where(rows[:, None], stops, starts)
    if isinstance(table, TableIds):
        ids = table.rows(values).ravel() if values.stored.size else np.empty(0, np.int64)
    else:
        numbers = values.values
        ids = _checked_ids(numbers if present is None else np.where(present, numbers, 0), table)
    if present is not None:
        ids = np.where(present.ravel(), ids, -1)
    if weights is not None:
        given = _find(inputs, weights) if isinstance(weights, str) else weights
        weights = _checked_weights(_host_column(given, length), levels, ids)
    return FeatureBags(ids, weights, starts, stops, shape)


def _find(inputs: Mapping[str, Any], name: str) -> Any:
    if f"{name}__values" in inputs:
        flat = (f"{name}__values", f"{name}__offsets")
        inputs = unflatten({key: inputs[key] for key in inputs if key.startswith(flat)})
    if name not in inputs:
        raise ValueError(f"the inputs have no {name!r}, only {list(inputs)}.")
    return inputs[name]


def _levels(column: Column) -> list[HostArray]:
    """The offsets of every axis after the first, dense or ragged."""
    return all_offsets(column) + _regular_offsets(leaf(column).stored.shape)


def _present(inputs: Mapping[str, Any], name: str, column: Column) -> HostArray | None:
    valid, shape = valid_values(column), leaf(column).stored.shape
    if f"{name}__mask" not in inputs:
        return valid
    mask = leaf(_host_column(inputs[f"{name}__mask"])).values
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(f"{name}__mask has shape {mask.shape}, but the ids have {shape}.")
    mask = mask.astype(bool).reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
    return np.broadcast_to(mask if valid is None else mask & valid, shape)


def _checked_ids(ids: HostArray, size: int) -> HostArray:
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(
            f"ids must be integers, got {ids.dtype}. Give the table its ids=, or turn them "
            "into row numbers first, with negative numbers for those that are absent."
        )
    if ids.size and int(ids.max()) >= size:
        raise ValueError(
            f"ids {np.unique(ids[ids >= size])[:5].tolist()} are out of range for a table of "
            f"{size} rows. Give the table its ids=, raise vocabulary_size, or hash the ids."
        )
    return np.require(ids.ravel(), np.int64, ["C", "A"])


def _checked_weights(column: Column, levels: list[HostArray], ids: HostArray) -> HostArray:
    values, own = leaf(column).values, _levels(column)
    if values.size and values.dtype.kind in "Oc":
        raise TypeError(f"weights must be real numbers, got {values.dtype}.")
    alike = len(own) == len(levels) and all(map(np.array_equal, own, levels))
    if not alike or values.size != ids.size:
        raise ValueError(
            f"weights must have the shape and list lengths of the ids, but {values.size} weights "
            f"of shape {column.shape} do not match its {ids.size} ids."
        )
    valid = valid_values(column)
    weights = (values if valid is None else np.where(valid, values, 0)).astype(np.float32)
    flat: HostArray = weights.ravel()
    if not (np.isfinite(flat) | (ids < 0)).all():
        raise ValueError("some ids have a weight that is NaN or infinite. Fill those in.")
    return flat


def _bounds(
    levels: list[HostArray], column: Column, length: int | None
) -> tuple[HostArray, HostArray, tuple[int, ...]]:
    """Follow each sample down through the levels, to the bags on the last."""
    rows = len(column)
    if not levels:
        levels = [np.arange(rows + 1)]
    if length and len(levels) == 1:  # Each id of a sequence is a bag of its own.
        levels = [*levels, np.arange(levels[0][-1] + 1)]
    *outer, last = levels
    if not outer:
        return last[:-1, None].copy(), last[1:, None].copy(), ()
    sizes = [length, *column.shape[2:]] if length else column.shape[1:]
    shape = tuple(size or _common_length(level) for level, size in zip(outer, sizes, strict=False))
    # Past the end of a sequence there is no list: the index one past the last stands for that.
    lists: HostArray = np.arange(rows)
    for offsets, size in zip(outer, shape, strict=True):
        bounds = np.append(offsets, offsets[-1])
        inner = bounds[lists][..., None] + np.arange(size)
        lists = np.where(inner < bounds[lists + 1][..., None], inner, offsets[-1])
    lists, bounds = lists.reshape(rows, math.prod(shape)), np.append(last, last[-1])
    return bounds[lists], bounds[lists + 1], shape


def _common_length(offsets: HostArray) -> int:
    lengths = np.diff(offsets)
    lengths = lengths[lengths > 0]  # A null row, or one that fills a batch, has only empty slots.
    if lengths.size and lengths.min() != lengths.max():
        raise ValueError(
            f"its rows hold from {lengths.min()} to {lengths.max()} lists of ids. Give every row "
            "the same number of slots, or set max_sequence_length."
        )
    return int(lengths[0]) if lengths.size else 0


def _host_column(value: Any, sequence_length: int | None = None) -> Column:
    """Any kind of input as a column. The entries of a sparse tensor are its values."""
    if isinstance(value, np.ndarray | Column):
        return as_column(value).cpu()
    if is_instance(value, "tensorflow", "RaggedTensor"):
        return ListColumn(_values(value.values), to_numpy(value.row_splits))
    if is_instance(value, "tensorflow", "SparseTensor"):
        shape = to_numpy(value.dense_shape).tolist()
        return _from_sparse(to_numpy(value.indices), to_numpy(value.values), shape, sequence_length)
    if is_instance(value, "jax.experimental.sparse", "BCOO"):
        value = value.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
        indices = to_numpy(value.indices)
        stored = (indices < value.shape).all(axis=1)  # JAX pads with indices past the end.
        values = to_numpy(value.data)[stored]
        return _from_sparse(indices[stored], values, value.shape, sequence_length)
    if is_instance(value, "torch", "Tensor") and value.is_nested:
        return _from_nested(value)
    if is_instance(value, "torch", "Tensor") and value.layout != sys.modules["torch"].strided:
        value = value.to_sparse_coo()  # Not coalesced, which would add ids together.
        indices, values = to_numpy(value._indices()).T, to_numpy(value._values())
        return _from_sparse(indices, values, value.shape[: indices.shape[1]], sequence_length)
    return as_column(value).cpu()


def _values(value: Any) -> Any:
    return (
        _host_column(value) if is_instance(value, "tensorflow", "RaggedTensor") else to_numpy(value)
    )


def _from_nested(tensor: Any) -> Column:
    torch = sys.modules["torch"]
    if tensor.layout == torch.jagged and tensor.lengths() is None:
        offsets = to_numpy(tensor.offsets())
        return ListColumn(to_numpy(tensor.values())[offsets[0] : offsets[-1]], offsets - offsets[0])
    rows = tensor.unbind()
    return ListColumn(to_numpy(torch.cat(rows)), np.cumsum([0, *map(len, rows)]))


def _from_sparse(indices: HostArray, values: HostArray, shape: Any, length: int | None) -> Column:
    if ((indices < 0) | (indices >= tuple(shape))).any():
        raise ValueError(f"a sparse tensor has indices outside its shape {tuple(shape)}.")
    if length and len(shape) == 2:  # In a sequence an entry's place matters, gaps included.
        places = tuple(indices[indices[:, 1] < length].T)
        dense = np.zeros((shape[0], length, *values.shape[1:]), values.dtype)
        if values.dtype == object:  # A gap must hold a string too.
            dense[:] = type(values.flat[0])() if values.size else ""
        valid = np.zeros(dense.shape[:2], bool)
        dense[places], valid[places] = values[indices[:, 1] < length], True
        return ScalarColumn(dense, valid)
    outer = tuple(shape[:-1]) or tuple(shape)
    bags = np.ravel_multi_index(tuple(indices.T[: len(outer)]), outer) if len(values) else []
    offsets = np.concatenate([[0], np.cumsum(np.bincount(bags, minlength=math.prod(outer)))])
    column = ListColumn(values[np.lexsort(indices.T[::-1])], offsets)
    return nest(column, _regular_offsets(outer))


def _regular_offsets(shape: tuple[int, ...]) -> list[HostArray]:
    """The offsets that describe each axis but the first of a dense array."""
    axes = range(1, len(shape))
    return [np.arange(math.prod(shape[:axis]) + 1, dtype=np.int64) * shape[axis] for axis in axes]
