"""A file or a table with the index that pandas stored as a range, and not as a column."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import Field, named_range
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Leaf, Source, ValueRange
from merlin.loader.sources.views.projected import Projected


def with_range_index(leaf: Leaf) -> Source:
    """Like pandas, this passes over a range of another length, which was left by other rows."""
    index = named_range(leaf.stored_schema)
    if index is None or index[0] in leaf.fields or len(index[1]) != sum(leaf.group_rows):
        return leaf
    return Indexed(leaf, *index)


class Indexed(Projected):
    whole: Leaf

    def __init__(self, leaf: Leaf, name: str, values: range) -> None:
        super().__init__(leaf, {one: one for one in leaf.fields})
        self.fields = {**leaf.fields, name: Field(pa.int64(), path=(name,))}
        self.stored_schema = leaf.stored_schema.append(pa.field(name, pa.int64()))
        self.device, self._name, self._values = leaf.device, name, values
        self._starts = list(accumulate(leaf.group_rows, initial=0))

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        stored = self._stored(names)
        table = self.whole.read_stored(group, stored) if stored else None
        return self._with_index(table, self._of_group(group))

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        tables = self.stream_stored(group, names, rows)
        return (flat_table(table, self.fields, names) for table in tables)

    def stream_stored(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        if not (stored := self._stored(names)):
            yield from super().stream_stored(group, names, rows)
            return
        left = self._of_group(group)
        for table in self.whole.stream_stored(group, stored, rows):
            yield self._with_index(table, left[: len(table)])
            left = left[len(table) :]

    def row_bytes(self, names: Sequence[str]) -> float:
        stored = self._stored(names)
        return (self.whole.row_bytes(stored) if stored else 0) + 8 * (self._name in names)

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        return self.whole.row_bytes_by_group(self._stored(names))

    def bounds(self, group: int, name: str) -> ValueRange | None:
        if name == self._name and (values := self._of_group(group)):
            return ValueRange(min(values[0], values[-1]), max(values[0], values[-1]), False)
        return super().bounds(group, name)

    def version(self, names: Sequence[str]) -> Any:
        stored = self._stored(names)
        return [self.whole.version(stored) if stored else None, list(names), str(self._values)]

    def _stored(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name != self._name]

    def _of_group(self, group: int) -> range:
        return self._values[self._starts[group] : self._starts[group + 1]]

    def _with_index(self, table: pa.Table | None, values: range) -> pa.Table:
        index = pa.array(np.arange(values.start, values.stop, values.step, dtype=np.int64))
        return (
            pa.table({self._name: index})
            if table is None
            else table.append_column(self._name, index)
        )
