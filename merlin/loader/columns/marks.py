"""Lets `valid` follow ids into plain arrays and tensors, which have no place for it.

Whoever hands ids over marks them, and whoever looks them up asks for the mark. A mark lasts as
long as its array. On the host it is on the memory, so one serves all the steps of a bundle, and
any view or tensor that shares them. A copy has no mark. So that padding is not then taken for ids,
graphs declare the columns that they pad.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.arrays.libraries import TORCH
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, spread
from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.schema import ColumnSchema, Schema

_PAGE_BITS = 20
_REMEDY = "Use Padding(mask=True), and pass its mask along with the ids."


@dataclass(frozen=True, eq=False, slots=True)
class _Memory:
    """Contiguous ids. `alive` calls back when the array that owns them goes."""

    addresses: range
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    valid: HostArray | None
    alive: object


_BY_PAGE: dict[int, dict[object, _Memory]] = {}
_BY_OBJECT: dict[int, tuple[Column | None, slice, object]] = {}
_PADDED: dict[str, weakref.WeakValueDictionary[int, ColumnSchema]]
_PADDED = defaultdict(weakref.WeakValueDictionary)


def needs_mark(column: Column) -> bool:
    """Whether it may hold ids that are absent. Dense lists without any are marked as that."""
    if type(column) is ScalarColumn and column.valid is None and len(column.stored.shape) < 2:
        return False
    inner = leaf(column)
    return inner.dtype.kind in "iuO" and (inner is column or inner.valid is not None)


def mark_memory(values: object, valid: HostArray | None) -> bool:
    """Mark an array that nothing else shares, and its views. Says whether that was possible."""
    if not isinstance(values, np.ndarray) or not values.flags.c_contiguous:
        return False
    key, start = object(), address(values)
    pages = range(start >> _PAGE_BITS, ((start + values.nbytes) >> _PAGE_BITS) + 1)
    held = [_BY_PAGE.setdefault(page, {}) for page in pages]

    def forget(_: object) -> None:
        for marks in held:
            del marks[key]

    alive = weakref.ref(values.base if isinstance(values.base, np.ndarray) else values, forget)
    mark = _Memory(range(start, start + values.nbytes), values.dtype, values.shape, valid, alive)
    for marks in held:
        marks[key] = mark
    return True


def flags_of(column: Column) -> Column | None:
    """`valid`, in the column's lists. Unlike the column, it keeps no values alive."""
    valid = leaf(column).valid
    return None if valid is None else nest(ScalarColumn.unchecked(valid), all_offsets(column))


def mark_object(flags: Column | None, rows: slice, values: Array) -> Array:
    """Mark the innermost `values` of some rows, which are in any library. Returns them."""
    key, known = id(values), _BY_OBJECT
    known[key] = flags, rows, weakref.ref(values, lambda _: known.pop(key, None))
    return values


def valid_of(values: Any) -> HostArray | None:
    """Which of the marked `values` exist, in their shape. None if they have no mark."""
    valid = _marked(values)
    is_changed = TORCH.owns(values) and not values.is_inference() and values._version
    if valid is not None and is_changed and not valid.all():
        raise ValueError(
            "its ids were changed in place, so which of them are padding or null is no longer "
            f"known. {_REMEDY}"
        )
    return valid


def declare_padding(schema: Schema) -> None:
    """Note the columns of ids that a graph pads, for as long as it holds their schemas."""
    for column in schema:
        if len(column.shape) == 2 and column.facts.is_padded:
            _PADDED[column.name][id(column)] = column


def padding_in_copies(name: str, shape: tuple[int | None, ...]) -> int | None:
    """What the padding holds, if unmarked ids of this name and shape may have been padded."""
    for column in filter(None, (each() for each in _PADDED[name].valuerefs())):
        padding = column.facts.padding or 0
        if column.shape[1:] == tuple(shape[1:]) and isinstance(padding, int) and padding >= 0:
            return padding
    return None


def copy_with_padding(padding: int) -> str:
    return (
        f"its ids seem to be a copy of a padded column, in which the padding, {padding}, cannot be "
        f"told from an id. {_REMEDY}"
    )


def checked_valid_of(name: str, values: Array) -> HostArray | None:
    """`valid_of` the ids of a column. Raises for a tensor whose padding has lost its mark."""
    if (valid := valid_of(values)) is None and arrays.library_of(values):
        padding = padding_in_copies(name, values.shape)
        if padding is not None and (arrays.to_numpy(values)[:, [0, -1]] == padding).any():
            raise ValueError(copy_with_padding(padding))
    return valid


def _marked(values: Any) -> HostArray | None:
    if id(values) in _BY_OBJECT:
        flags, rows, _ = _BY_OBJECT[id(values)]
        valid = np.True_ if flags is None else arrays.to_numpy(leaf(flags[rows]).stored)
        return np.asarray(spread(np.asarray(valid), tuple(values.shape)))
    if TORCH.owns(values) and values.is_cpu:
        values = arrays.to_numpy(values)
    if not isinstance(values, np.ndarray) or not values.size:
        return None
    start, size = address(values), values.itemsize
    for mark in reversed(list(_BY_PAGE.get(start >> _PAGE_BITS, {}).values())):
        if start in mark.addresses and values.dtype == mark.dtype:
            if mark.valid is None:
                return np.broadcast_to(np.True_, values.shape)
            whole = np.ascontiguousarray(spread(mark.valid, mark.shape))
            offset, strides = start - mark.addresses.start, [n // size for n in values.strides]
            return np.ndarray(values.shape, bool, whole, offset // size, strides)
    return None
