"""Filling out host columns: lists to one length, and batches to a number of rows."""

from typing import Any

import numpy as np

from merlin.loader.arrays import Strings, standard
from merlin.loader.columns import on_device
from merlin.loader.columns.batch import Batch
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.convert import blank
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.columns.parts import Parts, concatenate, picks_of
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pad import pad_lists


def pad_column(
    column: Column, size: int, fill: Any = 0, *, left: bool = False, last: bool = False
) -> ScalarColumn:
    """Every ragged axis padded or cut to `size`. The padding is not valid."""
    dense = leaf(column)
    for offsets in reversed(all_offsets(column)):
        dense = _pad_level(dense, offsets, size, fill, left, last)
    return dense


def _pad_level(
    items: ScalarColumn, offsets: HostArray, size: int, fill: Any, left: bool, last: bool
) -> ScalarColumn:
    data: Any = items._data
    if isinstance(data, Strings):
        # Pad the strings' picks instead, with the pick of a second part that holds the filling.
        items_picks, fill_pick = picks_of(0, len(data)), picks_of(1, 1)
        picks, valid = pad_lists(items_picks, offsets, size, fill_pick, left=left, last=last)
        text = fill.decode() if isinstance(fill, bytes) and not data.binary else fill or ""
        filler = ScalarColumn(np.full((1, *data.shape[1:]), text, object))
        taken = Parts([ScalarColumn._of(data), filler]).take(picks.ravel())
        data = taken._data.reshape((*picks.shape, *data.shape[1:]))
    else:
        data, valid = pad_lists(data, offsets, size, fill, left=left, last=last)
    if items._valid is not None:
        valid, _ = pad_lists(items._valid, offsets, size, False, left=left, last=last)
    return ScalarColumn._of(data, valid)


def as_lists(column: Column, depth: int) -> Column:
    """`column` with `depth` ragged levels, made of its first dense axes if it has fewer."""
    items, levels = leaf(column), all_offsets(column)
    while len(levels) < depth:
        rows, size, *rest = items._data.shape
        shape, valid = (rows * size, *rest), valid_values(items)
        levels.append(np.arange(rows + 1) * size)
        items = ScalarColumn._of(
            items._data.reshape(shape), None if valid is None else valid.reshape(shape)
        )
    return nest(items, levels)


def pad_rows(batch: Batch, rows: int) -> Batch:
    """`batch` filled to `rows` with empty lists, and with zeros or "" that are not valid."""
    missing = rows - batch.num_rows
    blanks = {name: _blank_rows(column, missing) for name, column in batch.items()}
    filled = concatenate([batch, Batch._of(blanks, missing)])
    filled._filler_rows = missing
    return filled


def without_filler(batch: Batch, data: Any) -> ScalarColumn:
    """The new array `data` as a column of `batch`, blank in the rows that `pad_rows` added."""
    if not batch._filler_rows:
        return ScalarColumn._of(data)
    if standard.owns(data):
        return on_device.blank_after(data, batch.num_rows - batch._filler_rows)
    valid = np.ones(data.shape, bool)
    valid[-batch._filler_rows :] = False
    if isinstance(data, Strings):
        return ScalarColumn._of(data.where(valid, ""), valid)
    data[-batch._filler_rows :] = 0
    return ScalarColumn._of(data, valid)


def _blank_rows(like: Column, rows: int) -> Column:
    data, depth = leaf(like)._data, len(all_offsets(like))
    shape = (0 if depth else rows, *data.shape[1:])
    values = ScalarColumn._of(blank(shape, like.dtype), None if depth else np.zeros(shape, bool))
    return nest(values, [np.zeros(1 if level else rows + 1, np.int64) for level in range(depth)])
