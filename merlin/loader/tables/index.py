"""Finds the table row of each id."""

import itertools
import os
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays.strings import Strings
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.convert import is_vacant
from merlin.loader.columns.leaves import valid_values
from merlin.loader.kernels.hashing import hash_strings
from merlin.loader.kernels.lookup import ABSENT, UNKNOWN, build_slots, confirm_strings, find_rows
from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.schema import ColumnSchema
from merlin.loader.tables.numpy import load_npy


class IdIndex:
    """Row `i` has id `ids[i]`: integers, strings, or floats that hold whole numbers.

    `ids` is an array, a list or the path of a `.npy` file; `what` names it in errors.
    """

    def __init__(self, ids: Any, what: str) -> None:
        self._ids, self._what = _as_ids(ids, what), what
        # Two strings with one hash are all but impossible, and another salt parts them.
        for self._salt in itertools.count():
            keys = self._keys(self._ids)
            self._slots, repeat = build_slots(keys)
            if repeat < 0:
                break
            first = int(np.flatnonzero(keys == keys[repeat])[0])
            one, other = np.asarray(arrays.take(self._ids, np.array([first, repeat]))).tolist()
            if one == other:
                raise ValueError(
                    f"{what} has the id {one!r} twice, at rows {first} and {repeat}. Keep one."
                )

    def __len__(self) -> int:
        return len(self._ids)

    def check(self, key: ColumnSchema) -> None:
        """Raise unless a column like `key` can be looked up."""
        ours = "strings" if isinstance(self._ids, Strings) else "integers"
        if key.dtype is not None and len(self) and id_kind(key) != ours:
            raise TypeError(
                f"Column {key.name!r} holds {id_kind(key)}, but {self._what} holds {ours}. Convert "
                "one to the other's type, for example with Dataset(dtypes=...)."
            )

    def find(self, ids: ScalarColumn) -> HostArray:
        """The row of each id, `UNKNOWN`, or `ABSENT` where it is not valid; in the ids' shape."""
        data, known = ids._data, self._ids
        if not data.size or not len(self) or is_vacant(ids):
            return _mark_absent(np.full(data.shape, UNKNOWN, np.int64), ids)
        rows = find_rows(self._slots, self._keys(data))
        if isinstance(known, Strings):
            confirm_strings(
                address(known.data), known.offsets, address(data.data), data.offsets, rows
            )
        elif (data.dtype == np.uint64) != (known.dtype == np.uint64):
            # The same 64 bits are a negative number on one side and a huge one on the other.
            rows[self._keys(data) < 0] = UNKNOWN
        return _mark_absent(rows.reshape(data.shape), ids)

    def _keys(self, ids: HostArray | Strings) -> HostArray:
        if isinstance(ids, Strings):
            return hash_strings(ids.data, ids.offsets, self._salt).view(np.int64)
        return np.ascontiguousarray(ids, np.int64).ravel()


def ids_as_rows(ids: ScalarColumn, size: int, name: str) -> HostArray:
    """For a table without an index, where an id is its row and a negative id is absent."""
    values = ids.values
    rows = _mark_absent(values.astype(np.int64, order="C"), ids)
    valid = valid_values(ids)
    largest = int(values.max(initial=0, where=True if valid is None else valid))
    if largest >= max(size, 1) or (size == 0 and (rows >= 0).any()):
        raise IndexError(
            f"Column {name!r} has the id {largest}, but the table has {size} rows. If ids are not "
            "row numbers, pass each row's id as id_lookup_table=."
        )
    if rows.min(initial=0) < 0:
        rows[rows < 0] = ABSENT
    return rows


def id_kind(key: ColumnSchema) -> str:
    assert key.dtype is not None
    if key.dtype.kind not in "iuO":
        raise TypeError(
            f"Column {key.name!r} is {key.dtype}, but ids are integers or strings. If it holds "
            f"whole numbers, read it with Dataset(dtypes={{{key.name!r}: 'int64'}})."
        )
    return "strings" if key.dtype.kind == "O" else "integers"


def _mark_absent(rows: HostArray, ids: ScalarColumn) -> HostArray:
    if ids.valid is not None:
        rows[~ids.valid] = ABSENT
    return rows


def _as_ids(source: Any, what: str) -> HostArray | Strings:
    if isinstance(source, Mapping | Set):
        raise TypeError(
            f"{what} must list the ids in the order of their rows, got a {type(source).__name__}. "
            "For a dict of id to row, pass sorted(ids, key=ids.get)."
        )
    try:
        column = as_column(load_npy(source) if isinstance(source, str | os.PathLike) else source)
    except (TypeError, ValueError) as error:
        error.add_note(f"In {what}.")
        raise
    if len(column.shape) != 1 or (column.valid is not None and not column.valid.all()):
        raise ValueError(f"{what} needs one id for each row, and no nulls; got {column!r}.")
    ids = column.cpu()._data
    if isinstance(ids, Strings):
        return ids
    if ids.dtype.kind == "f":
        exact = 2.0 ** (np.finfo(ids.dtype).nmant + 1)
        if len(wrong := ids[~((ids == np.floor(ids)) & (np.abs(ids) < exact))]):
            raise ValueError(
                f"{what} has {ids.dtype} values such as {wrong[0]}, which are not whole or are "
                "too large to be exact. Store the ids as integers."
            )
    elif ids.dtype.kind not in "iu":
        raise TypeError(f"{what} must hold integers or strings, got {ids.dtype}.")
    integers: HostArray = ids if ids.dtype == np.uint64 else ids.astype(np.int64, copy=False)
    return integers
