"""Finds the table row of each id."""

import hashlib
import itertools
import os
from collections.abc import Mapping, Set
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import pyarrow as pa

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.backends import Backend, backend_of
from merlin.loader.columns.convert import all_null
from merlin.loader.columns.leaves import leaf
from merlin.loader.kernels.hashing import hash_strings
from merlin.loader.kernels.lookup import (
    ABSENT,
    TOO_LONG,
    UNKNOWN,
    as_words,
    build_slots,
    confirm_strings,
    find_rows,
)
from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.schema import ColumnSchema
from merlin.loader.tables.adapters.numpy import load_npy
from merlin.loader.tables.vocabulary import Vocabulary

_UINT64 = np.dtype(np.uint64)
_sorted_ids: "WeakKeyDictionary[IdIndex, dict[Backend, tuple[Array, Array]]]" = WeakKeyDictionary()
"""Each index's ids in order, and their rows, on each device. Kept apart so as not to be pickled."""
# Indexes of the same ids share their arrays, which are found by a digest.
_ids_in_use: "WeakValueDictionary[bytes, HostArray]" = WeakValueDictionary()
_slots_in_use: "WeakValueDictionary[bytes, HostArray]" = WeakValueDictionary()


class IdIndex:
    """Row `i` has id `ids[i]`: integers, strings, or floats that hold whole numbers.

    `ids` is an array, a list or the path of a `.npy` file; `what` names it in errors.
    """

    def __init__(self, ids: Any, what: str) -> None:
        self._ids, self._what = _as_ids(ids, what), what
        # Two strings with one hash are all but impossible, and another salt parts them.
        for self._salt in itertools.count():
            keys = self._keys(self._ids)
            self._slots, repeat = _shared_slots(keys)
            if repeat < 0:
                break
            first = int(np.flatnonzero(keys == keys[repeat])[0])
            one, other = np.asarray(arrays.take(self._ids, np.array([first, repeat]))).tolist()
            if one == other:
                raise ValueError(
                    f"{what} has the id {one!r} twice, at rows {first} and {repeat}. Keep one."
                )

    def __getstate__(self) -> dict[str, Any]:
        """Without the hash table, which is several times the size of the ids."""
        return {name: value for name, value in vars(self).items() if name != "_slots"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._slots, _ = _shared_slots(self._keys(self._ids))

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> HostArray | pa.Array:
        """The ids, without a copy, in a form that the constructor takes."""
        return self._ids.to_arrow() if isinstance(self._ids, Strings) else self._ids

    @property
    def signed_slots(self) -> HostArray | None:
        """The table of `build_slots`, if a kernel can look signed integers up in it as they are."""
        return self._slots if self._ids.dtype == np.int64 else None

    def detach(self) -> None:
        """Hold integer ids in a read-only array of its own, whatever becomes of the caller's."""
        if not isinstance(self._ids, Strings):
            own = np.array(self._ids)
            own.flags.writeable = False
            self._ids = _ids_in_use.setdefault(own.dtype.char.encode() + _digest(own), own)

    @cached_property
    def _has_words(self) -> bool:
        """Whether its strings are so short that they are their own keys, and need no hash."""
        ids = self._ids
        return isinstance(ids, Strings) and TOO_LONG not in as_words(ids.data, ids.offsets)

    def check(self, key: ColumnSchema) -> None:
        """Raise unless a column like `key` can be looked up."""
        ours = "strings" if isinstance(self._ids, Strings) else "integers"
        if key.dtype is not None and len(self) and id_kind(key) != ours:
            raise TypeError(
                f"Column {key.name!r} holds {id_kind(key)}, but {self._what} holds {ours}. Convert "
                "one to the other's type, for example with Dataset(dtypes=...)."
            )

    def find(self, ids: ScalarColumn) -> Array:
        """The row of each id, `UNKNOWN`, or `ABSENT` where it is not valid.

        The rows have the ids' shape, and are on their backend.
        """
        data = ids.stored
        is_plain = type(data) is np.ndarray and ids.valid is None and data.ndim == 1
        if is_plain and data.dtype.kind == "i" == self._ids.dtype.kind:
            # For one row, the questions below would take longer than the search.
            return find_rows(self._slots, np.ascontiguousarray(data, np.int64))
        if type(data) is Strings and ids.valid is None and isinstance(self._ids, Strings):
            return self._probe(ids)
        backend = backend_of(ids)
        if not len(self) or (all_null(ids) if backend.on_host else not data.size):
            rows = backend.device.put(np.full(data.shape, UNKNOWN, np.int64))
        else:
            rows = self._probe(ids) if backend.on_host else self._search(backend, ids.numbers)
            if (ids.dtype == _UINT64) != (self._ids.dtype == _UINT64):
                with backend.active():  # The same bits are negative here and huge there.
                    rows = backend.fill(rows, backend.device.cast(data, np.int64) < 0, UNKNOWN)
        return _mark_absent(backend, rows, ids)

    def _probe(self, column: ScalarColumn) -> HostArray:
        ids = column.stored if isinstance(column.stored, Strings) else column.numbers
        rows, known = find_rows(self._slots, self._keys(ids)), self._ids
        if isinstance(known, Strings) and isinstance(ids, Strings) and not self._has_words:
            confirm_strings(
                address(known.data), known.offsets, address(ids.data), ids.offsets, rows
            )
        return rows.reshape(ids.shape)

    def _search(self, backend: Backend, ids: Array) -> Array:
        """The array API has no hash table, so a device searches the sorted ids."""
        device, copies = backend.device, _sorted_ids.setdefault(self, {})
        if backend not in copies:
            order = np.argsort(keys := self._keys(self._ids))
            copies[backend] = device.put(keys[order]), device.put(order)
        known, rows = copies[backend]
        with backend.active() as xp:
            flat = xp.reshape(device.cast(ids, np.int64), (ids.size,))
            last = device.scalar(len(self) - 1, np.int64)
            places = xp.minimum(xp.searchsorted(known, flat), last)
            found = backend.fill(xp.take(rows, places), xp.take(known, places) != flat, UNKNOWN)
            return xp.reshape(found, ids.shape)

    def _keys(self, ids: HostArray | Strings) -> HostArray:
        if isinstance(ids, Strings) and self._has_words:
            return as_words(ids.data, ids.offsets)
        if isinstance(ids, Strings):
            return hash_strings(ids.data, ids.offsets, self._salt).view(np.int64)
        return np.ascontiguousarray(ids, np.int64).ravel()


def ids_as_rows(ids: ScalarColumn, size: int, name: str) -> Array:
    """For a table without an index, where an id is its row and a negative id is absent."""
    backend = backend_of(ids)
    with backend.active():
        rows = backend.device.cast(ids.values, np.int64)
        if ids.dtype == _UINT64:  # Huge ids have turned negative.
            rows = backend.fill(rows, rows < 0, size)
        rows = _mark_absent(backend, rows, ids)
        if not rows.size:
            return rows
        if backend.device.greatest(rows) >= size:
            largest = ids.cpu().values[arrays.to_numpy(rows) >= size].max()
            raise IndexError(
                f"Column {name!r} has the id {largest}, but the table has {size} rows. If ids are "
                "not row numbers, pass each row's id as id_lookup_table=."
            )
        return backend.fill(rows, rows < 0, ABSENT) if backend.device.least(rows) < 0 else rows


def id_kind(key: ColumnSchema) -> str:
    assert key.dtype is not None
    if key.dtype.kind not in "iuO":
        raise TypeError(
            f"Column {key.name!r} is {key.dtype}, but ids are integers or strings. If it holds "
            f"whole numbers, read it with Dataset(dtypes={{{key.name!r}: 'int64'}})."
        )
    return "strings" if key.dtype.kind == "O" else "integers"


def _shared_slots(keys: HostArray) -> tuple[HostArray, int]:
    """`build_slots`, but all indexes of the same keys hold one table."""
    if (slots := _slots_in_use.get(digest := _digest(keys))) is not None:
        return slots, -1
    slots, repeat = build_slots(keys)
    if repeat < 0:
        _slots_in_use[digest] = slots
    return slots, repeat


def _digest(keys: HostArray) -> bytes:
    return hashlib.sha256(keys.data).digest()


def _mark_absent(backend: Backend, rows: Array, ids: ScalarColumn) -> Array:
    if ids.valid is None:
        return rows
    with backend.active():
        return backend.fill(rows, ~ids.valid, ABSENT)


def _as_ids(source: Any, what: str) -> HostArray | Strings:
    if isinstance(source, Mapping | Set):
        raise TypeError(
            f"{what} must list the ids in the order of their rows, got a {type(source).__name__}. "
            "For a dict of id to row, pass sorted(ids, key=ids.get)."
        )
    if isinstance(source, Vocabulary):
        source = source.to_arrow()
    try:
        column = as_column(load_npy(source) if isinstance(source, str | os.PathLike) else source)
    except (TypeError, ValueError) as error:
        error.add_note(f"In {what}.")
        raise
    if len(column.shape) != 1 or (column.valid is not None and not column.valid.all()):
        raise ValueError(f"{what} needs one id for each row, and no nulls; got {column!r}.")
    if isinstance(column.stored, Strings):
        return column.stored
    ids = leaf(column.cpu()).numbers
    if ids.dtype.kind == "f":
        exact = 2.0 ** (np.finfo(ids.dtype).nmant + 1)
        if len(wrong := ids[~((ids == np.floor(ids)) & (np.abs(ids) < exact))]):
            raise ValueError(
                f"{what} has {ids.dtype} values such as {wrong[0]}, which are not whole or are "
                "too large to be exact. Store the ids as integers."
            )
    elif ids.dtype.kind not in "biu":
        raise TypeError(f"{what} must hold integers or strings, got {ids.dtype}.")
    integers: HostArray = ids if ids.dtype == np.uint64 else ids.astype(np.int64, copy=False)
    return integers
