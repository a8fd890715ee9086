"""Brings every kind of input to one form: flat ids, and the bounds of the bags to pool."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader.columns import Column
from merlin.loader.columns.flat import ROW_MASK, unflatten
from merlin.loader.columns.leaves import all_offsets, leaf, valid_values
from merlin.loader.columns.marks import checked_valid_of
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.ids import TableIds
from merlin.loader.sharded.routing.forms import host_column, is_sparse, regular_offsets
from merlin.loader.sharded.routing.sequences import Cut, first_kept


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
    inputs: Mapping[str, Any],
    name: str,
    weights: Any,
    table: int | TableIds,
    length: int | None,
    cut: Cut | None,
) -> FeatureBags:
    """Feature `name` of `inputs`, for a table of that size or ids. `weights` may name an input."""
    column = host_column(given := _find(inputs, name), is_sequence=bool(length))
    levels, values = _levels(column), leaf(column)
    present = _present(inputs, name, column)
    if weights is not None and length and len(levels) < 2:
        raise ValueError("a sequence is not pooled, so it takes no weights.")
    if isinstance(table, TableIds):
        ids = table.rows(values).ravel() if values.stored.size else np.empty(0, np.int64)
    else:
        numbers = values.values
        ids = _checked_ids(numbers if present is None else np.where(present, numbers, 0), table)
    if present is not None:
        ids = np.where(present.ravel(), ids, -1)
    first = None
    if length and cut and levels and np.diff(levels[0]).max(initial=0) > length:
        is_id = ids >= 0
        if isinstance(table, TableIds) and not table.unknown_row and len(ids):
            is_id = table.rows(values, unknown=0).ravel() >= 0  # An unknown id is no padding.
            is_id &= True if present is None else present.ravel()
        skips = not cut.counts_padding and column.offsets is None and not is_sparse(given)
        first = first_kept(levels, is_id, length, cut.keep, skips)
    starts, stops, shape = _bounds(levels, column, length, first)
    if ROW_MASK in inputs:
        rows = host_column(inputs[ROW_MASK]).values
        if rows.shape != (len(column),):
            raise ValueError(f"it has {len(column)} rows, but {ROW_MASK} has shape {rows.shape}.")
        stops = np.where(rows[:, None], stops, starts)
    if weights is not None:
        given = _find(inputs, weights) if isinstance(weights, str) else weights
        weights = _checked_weights(host_column(given, bool(length)), levels, ids)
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
    return all_offsets(column) + regular_offsets(leaf(column).stored.shape)


def _present(inputs: Mapping[str, Any], name: str, column: Column) -> HostArray | None:
    valid, shape = valid_values(column), leaf(column).stored.shape
    if f"{name}__mask" not in inputs:
        return _marked(inputs, name, column) if valid is None else valid
    mask = leaf(host_column(inputs[f"{name}__mask"])).values
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(f"{name}__mask has shape {mask.shape}, but the ids have {shape}.")
    mask = mask.astype(bool).reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
    return np.broadcast_to(mask if valid is None else mask & valid, shape)


def _marked(inputs: Mapping[str, Any], name: str, column: Column) -> HostArray | None:
    """What a loader or `to_dict` knew of these ids."""
    given = inputs[f"{name}__values" if f"{name}__values" in inputs else name]
    if isinstance(given, Column | list) or is_sparse(given):
        return None
    if getattr(given, "is_nested", False):
        given = leaf(column).stored
    valid = checked_valid_of(name, getattr(given, "flat_values", given))
    return None if valid is None or valid.all() else valid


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
    levels: list[HostArray], column: Column, length: int | None, first: HostArray | None
) -> tuple[HostArray, HostArray, tuple[int, ...]]:
    """Follow each sample down through the levels, to the bags on the last.

    A sequence begins at the item `first` of its list, if that is given.
    """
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
    skipped = 0 if first is None else first
    for offsets, size in zip(outer, shape, strict=True):
        bounds = np.append(offsets, offsets[-1])
        inner = (bounds[lists] + skipped)[..., None] + np.arange(size)
        skipped = 0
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
