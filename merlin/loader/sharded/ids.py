"""The ids that a table's rows belong to."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.convert import all_null
from merlin.loader.kernels.hashing import hash_strings
from merlin.loader.kernels.lookup import ABSENT, UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.files import read_ids
from merlin.loader.tables.index import IdIndex

# Seeds the unknown row, which must start alike however many ids come before it.
_UNKNOWN_KEY = np.int64(-0x6A09E667F3BCC909)


class TableIds:
    """Row `i` belongs to `values[i]`. With `unknown_row`, all other ids share the row after those.

    It never changes, so routing is pure. `what` names the ids in errors.
    """

    def __init__(self, ids: Any, unknown_row: bool, what: str) -> None:
        self.index, self.unknown_row, self._what = IdIndex(read_ids(ids), what), unknown_row, what
        self.are_strings = isinstance(self.index.ids, pa.Array)
        self.index.detach()

    def __len__(self) -> int:
        return len(self.index)

    def __reduce__(self) -> tuple[Any, ...]:
        return TableIds, (self.values, self.unknown_row, self._what)

    @property
    def values(self) -> HostArray | pa.Array:
        """An int64 or uint64 array, or an Arrow array of strings."""
        return self.index.ids

    @property
    def row_of_others(self) -> int:
        """What a lookup reads for an id that is not among these."""
        return len(self) if self.unknown_row else ABSENT

    @cached_property
    def digest(self) -> str:
        """The same for the same ids in the same order, whatever type held them. Files store it."""
        if self.are_strings:
            text = Strings.from_arrow(self.values)
            kind = "strings"
            parts = [np.diff(text.offsets), text.data[text.offsets[0] : text.offsets[-1]]]
        else:
            kind, parts = "huge" if self.values.max(initial=0) >= 2**63 else "signed", [self.values]
        digest = hashlib.sha256(f"{kind} {len(self)} {self.unknown_row}".encode())
        for part in parts:
            digest.update(part.data)
        return digest.hexdigest()

    def find(self, ids: ScalarColumn) -> HostArray:
        """The row of each id, `UNKNOWN`, or `ABSENT` where it is not valid."""
        kinds = "O" if self.are_strings else "iu"
        if ids.dtype.kind not in (kinds if len(self) else "iuO") and not all_null(ids):
            raise TypeError(
                f"the table's ids are {'strings' if self.are_strings else 'integers'}, but these "
                f"are {'strings' if ids.dtype.kind == 'O' else ids.dtype}. Convert one to the "
                "other's type, for example with Dataset(dtypes=...)."
            )
        return np.asarray(self.index.find(ids))

    def rows(self, ids: ScalarColumn, unknown: int | None = None) -> HostArray:
        """The row that a lookup reads for each id, or `ABSENT`. Others get `unknown`, if given."""
        rows = self.find(ids)
        if len(others := np.flatnonzero(rows == UNKNOWN)):
            unknown = self.row_of_others if unknown is None else unknown
            is_padding = ids.dtype.kind == "i" and ids.numbers.take(others) == -1
            rows.put(others, np.where(is_padding, ABSENT, unknown))
        return rows

    def keys(self, rows: range) -> HostArray:
        """For each of these rows, an int64 that follows its id and seeds its initial values."""
        known = rows[:-1] if len(self) in rows else rows
        if self.are_strings:
            text = Strings.from_arrow(
                self.values.take(np.arange(known.start, known.stop, known.step))
            )
            keys = hash_strings(text.data, text.offsets)
        else:
            keys = self.values[known.start : known.stop : known.step]
        return np.append(keys.view(np.int64), np.full(len(rows) - len(known), _UNKNOWN_KEY))
