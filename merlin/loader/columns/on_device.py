"""The twins of the column helpers, for columns whose arrays are all on one device.

They use the array API standard, which has no scatter, so everything is a gather. Only sizes come
back to the host. Functions that are given a `device` expect it to be active.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, standard
from merlin.loader.arrays.device import Device
from merlin.loader.columns.checks import as_offsets
from merlin.loader.columns.column import Column, ListColumn, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest


def device_of(column: Column) -> Device | None:
    data = column._data
    while isinstance(data, Column):
        data = data._data
    return standard.device_of(data) if standard.owns(data) else None


def first_device(columns: Iterable[Column]) -> Device | None:
    return next(filter(None, map(device_of, columns)), None)


def to_device(column: Column, device: Device) -> Column:
    """`column` with every array on `device` and int64 offsets. Strings stay on the host."""
    if column.dtype == object:
        return column.cpu()

    def move(array: Array) -> Array:
        there = standard.owns(array) and standard.device_of(array) == device
        return array if there else device.put(arrays.to_numpy(array))

    moved = map_arrays(column, move)
    with device.active() as xp:
        levels = [xp.astype(offsets, xp.int64, copy=False) for offsets in all_offsets(moved)]
    return nest(leaf(moved), levels)


def to_host(column: Column) -> Column:
    return column.cpu() if device_of(column) else column


def spread(device: Device, mask: Array, shape: tuple[int, ...]) -> Array:
    """A view of `mask`, which covers the leading axes of `shape`, over all of them."""
    extra_axes = (1,) * (len(shape) - mask.ndim)
    return device.xp.broadcast_to(device.xp.reshape(mask, (*mask.shape, *extra_axes)), shape)


def valid_values(device: Device, values: ScalarColumn) -> Array:
    """Whether each value is valid, even where all are."""
    if values._valid is None:
        return ~device.zeros(values._data.shape, bool)
    return spread(device, values._valid, values._data.shape)


def lengths_of(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def offsets_of(device: Device, lengths: Array) -> Array:
    return device.xp.cumulative_sum(device.concat([device.zeros((1,), np.int64), lengths]))


def owners_of(device: Device, offsets: Array) -> Array:
    """The list that each value belongs to."""
    return device.xp.searchsorted(offsets, device.arange(int(offsets[-1])), side="right") - 1


def take(device: Device, column: Column, rows: Array) -> Column:
    """The rows at these int64 positions, which are trusted."""
    xp, levels = device.xp, []
    for bounds in all_offsets(column):
        starts = xp.take(bounds, rows)
        offsets = offsets_of(device, xp.take(bounds, rows + 1) - starts)
        owners = owners_of(device, offsets)
        rows = xp.take(starts - offsets[:-1], owners) + device.arange(owners.shape[0])
        levels.append(offsets)
    return nest(map_arrays(leaf(column), lambda array: xp.take(array, rows, axis=0)), levels)


def take_or(device: Device, array: Array, rows: Array, found: Array, other: Array) -> Array:
    """`array[rows]` where `found`, and elsewhere `other`, whatever the row."""
    xp, shape = device.xp, (*rows.shape, *array.shape[1:])
    if array.shape[0]:
        picks = xp.reshape(rows * device.cast(found, np.int64), (rows.size,))
        taken = xp.reshape(xp.take(array, picks, axis=0), shape)
    else:
        taken = device.zeros(shape, standard.dtype_of(array))
    return xp.where(spread(device, found, shape), taken, other)


def concatenate(device: Device, columns: Sequence[Column]) -> Column:
    """The rows of columns of one type, one after another. Any on the host are moved first."""
    columns = [to_device(column, device) for column in columns]
    leaves, valid = [leaf(column) for column in columns], None
    with device.active():
        if any(part._valid is not None for part in leaves):
            valid = device.concat([valid_values(device, part) for part in leaves])
        levels = [
            offsets_of(device, device.concat([lengths_of(offsets) for offsets in level]))
            for level in zip(*map(all_offsets, columns), strict=True)
        ]
        return nest(ScalarColumn._of(device.concat([part._data for part in leaves]), valid), levels)


def pad_column(
    device: Device, column: Column, size: int, fill: Any = 0, left: bool = False, last: bool = False
) -> ScalarColumn:
    """Every ragged axis padded or cut to `size`. The padding is not valid."""
    xp, dense = device.xp, leaf(column)
    filler, false = device.scalar(fill, dense.dtype), device.scalar(False, bool)
    for offsets in reversed(all_offsets(column)):
        counts = xp.minimum(lengths_of(offsets), device.scalar(size, np.int64))[:, None]
        starts = offsets[1:][:, None] - counts if last else offsets[:-1][:, None]
        positions = device.arange(size)[None, :] - (size - counts if left else 0)
        rows, inside = starts + positions, (positions >= 0) & (positions < counts)
        valid = dense._valid
        valid = inside if valid is None else take_or(device, valid, rows, inside, false)
        dense = ScalarColumn._of(take_or(device, dense._data, rows, inside, filler), valid)
    return dense


def blank_after(data: Array, rows: int) -> ScalarColumn:
    """A column of `data` that holds zeros, which are not valid, after its first `rows`."""
    device = standard.device_of(data)
    with device.active() as xp:
        valid = spread(device, device.arange(data.shape[0]) < rows, data.shape)
        return ScalarColumn._of(xp.where(valid, data, xp.zeros_like(data)), valid)


def as_lists(device: Device, column: Column, depth: int) -> Column:
    """`column` with `depth` ragged levels, made of its first dense axes if it has fewer."""
    xp, items, levels = device.xp, leaf(column), all_offsets(column)
    while len(levels) < depth:
        rows, size, *rest = items._data.shape
        shape = (rows * size, *rest)
        valid = None if items._valid is None else xp.reshape(valid_values(device, items), shape)
        items = ScalarColumn._of(xp.reshape(items._data, shape), valid)
        levels.append(device.arange(rows + 1) * size)
    return nest(items, levels)


def same_lists(device: Device, one: Column, other: Column) -> bool:
    """Whether two columns have a value at just the same places."""
    left, right = all_offsets(one), all_offsets(other)
    if len(left) != len(right) or leaf(one).shape != leaf(other).shape:
        return False
    pairs = zip(left, right, strict=True)
    return all(a is b or (a.shape == b.shape and bool(device.xp.all(a == b))) for a, b in pairs)


def adopt(column: Column, device: Device) -> Column:
    """A user's column on `device`. Its constructor could not check offsets that were there."""
    column = level = to_device(column, device)
    with device.active() as xp:
        while isinstance(level, ListColumn):
            offsets, count = level._offsets, level._data.shape[0]
            ends = offsets.ndim == 1 and offsets.size and (int(offsets[0]), int(offsets[-1]))
            if ends != (0, count) or bool(xp.any(lengths_of(offsets) < 0)):
                as_offsets(arrays.to_numpy(offsets), count)  # Raises.
            level = level._data
    return column
