"""The memory that our page decoder fills, and the columns that are made of it."""

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.arrays.strings import LARGE_TEXT
from merlin.loader.columns import Column, ListColumn, ScalarColumn
from merlin.loader.columns.backends import HOST
from merlin.loader.columns.encoded import Picked
from merlin.loader.columns.leaves import owned
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet.format import TEXT
from merlin.loader.kernels.parquet.group import reserve
from merlin.loader.kernels.parquet.thinning import keep_lists
from merlin.loader.sources.parquet.decodable import PICK
from merlin.loader.sources.specs import ColumnSpec


class Results:
    """Gives each of `columns` room for its validity, and those in `whole` for all the rest.

    `chunks` bound each column's size. Of the `rows` that are wanted, those `kept` are given out.
    The pages of a column may hold others too, before and after those.
    As from pyarrow, a column has a `valid` only if one of those has a null.
    """

    def __init__(
        self,
        columns: HostArray,
        chunks: HostArray,
        whole: list[int],
        rows: int,
        kept: HostArray | None,
    ) -> None:
        self._columns, self._rows, self._kept = columns, rows, kept
        levels = chunks["levels"].sum(axis=0)
        self._decoded_rows = columns["before"] + rows + columns["after"]
        # A view keeps all the memory alive, so it must be of most of it.
        self._is_tight = 2 * self._decoded_rows[whole].max(initial=0) <= 3 * rows
        # Apart from the values, which outlive it. Little of it is ever touched.
        self._valid, columns["valid"] = reserve(levels)
        # A window copies dense lists and keeps ragged ones, which must not keep the dense alive.
        self._memory: dict[bool, pa.Buffer] = {}
        numbers = np.array(whole, np.int64)
        are_dense = columns["length"][numbers] > 0
        for is_dense in set(are_dense.tolist()):
            some = numbers[are_dense == is_dense]
            items, is_list = levels[some], columns["item_level"][some] > 0
            offsets = 8 * (np.minimum(self._decoded_rows[some], items) + 1) * is_list
            sizes = np.append(items * columns["width"][some], offsets)
            self._memory[is_dense], starts = reserve(sizes)
            columns["values"][some], columns["offsets"][some] = starts.reshape(2, -1)
        if len(texts := np.flatnonzero(columns["type"] == TEXT)):
            columns["text_room"][texts] = room = chunks["size"][:, texts].sum(axis=0)
            self._pools, starts = reserve(np.append(room, 8 * (levels[texts] + 2)))
            columns["text"][texts], columns["bounds"][texts] = starts.reshape(2, -1)

    def valid(self, number: int) -> HostArray | None:
        """Of a column that has nulls and went to its destination."""
        valid = self._validity(number)[self._wanted(number)]
        valid = valid if self._kept is None else valid[self._kept]
        return None if valid.all() else valid

    def column(self, number: int, spec: ColumnSpec) -> Column | Picked | None:
        """None for text that is not UTF-8."""
        numbers = self._numbers(number, spec)
        if spec.dtype != object:
            return numbers
        if (pool := self._pool(number, spec)) is None:
            return None
        valid = None if numbers.valid is None else np.arange(len(pool)) > 0
        if valid is not None and spec.fill:
            pool = pool.where(valid, spec.fill)
        return Picked(ScalarColumn.unchecked(pool, valid), _all_valid(numbers))

    def _pool(self, number: int, spec: ColumnSpec) -> Strings | None:
        found, memory = self._columns[number], self._pools
        count, is_binary = int(found["strings"]), LARGE_TEXT[spec.kind.id] == pa.large_binary()
        data = np.frombuffer(memory, np.uint8, found["text_bytes"], found["text"] - memory.address)
        bounds = np.frombuffer(memory, np.int64, count + 1, found["bounds"] - memory.address)
        pool = Strings(data, bounds, (count,), is_binary)
        if not (is_binary or found["is_ascii"]):
            try:
                pool.to_arrow().validate(full=True)
            except pa.ArrowInvalid:
                return None
        return pool

    def _numbers(self, number: int, spec: ColumnSpec) -> Column:
        kept, decoded = self._kept, self._decoded_rows[number]
        if kept is not None and len(spec.shape) > 1 and 2 * decoded <= 3 * len(kept):
            column = self._thinned(number, spec, kept)
        else:
            column = self._column(number, spec, decoded)
            if decoded > self._rows:
                column = column[self._wanted(number)]
                column = column if self._is_tight or kept is not None else owned(column)
            elif kept is None:
                return column
            if kept is not None:
                column = HOST.take(column, kept)
        return column if column.valid is None or not column.valid.all() else _all_valid(column)

    def _wanted(self, number: int) -> slice:
        before = int(self._columns["before"][number])
        return slice(before, before + self._rows)

    def _thinned(self, number: int, spec: ColumnSpec, kept: HostArray) -> Column:
        """The lists `kept`, moved together in the memory that they were decoded to."""
        found, decoded = self._columns[number], self._decoded_rows[number]
        if spec.shape[1] is None:
            offsets = self._offsets(number, decoded)
        else:
            offsets = np.arange(decoded + 1) * spec.shape[1]
        valid = int(found["valid"]) if found["nulls"] else 0
        rows = kept + int(found["before"])
        found["items"] = keep_lists(int(found["values"]), valid, int(found["width"]), offsets, rows)
        return self._column(number, spec, len(kept))

    def _offsets(self, number: int, rows: int) -> HostArray:
        found = self._columns[number]
        memory = self._memory[bool(found["length"])]
        return np.frombuffer(memory, np.int64, rows + 1, found["offsets"] - memory.address)

    def _column(self, number: int, spec: ColumnSpec, rows: int) -> Column:
        found = self._columns[number]
        memory = self._memory[bool(found["length"])]
        dtype = PICK if spec.dtype == object else spec.dtype
        values = np.frombuffer(memory, dtype, found["items"], found["values"] - memory.address)
        valid = self._validity(number).copy() if found["nulls"] else None
        if spec.shape[1:] == (None,):
            return ListColumn.unchecked(values, valid, self._offsets(number, rows))
        shape = (rows, -1)[: len(spec.shape)]
        return ScalarColumn.unchecked(
            values.reshape(shape), None if valid is None else valid.reshape(shape)
        )

    def _validity(self, number: int) -> HostArray:
        found, memory = self._columns[number], self._valid
        return np.frombuffer(memory, bool, found["items"], found["valid"] - memory.address)


def _all_valid(column: Column) -> Column:
    if column.offsets is None:
        return ScalarColumn.unchecked(column.stored)
    return ListColumn.unchecked(column.stored, None, column.offsets)
