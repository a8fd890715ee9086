"""Several sources, one after another, with the columns that their folders' names give."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

from merlin.loader.io.fields import Field, fields_of
from merlin.loader.io.sizes import decoded_bytes, spread
from merlin.loader.io.source import Bounds, Source
from merlin.loader.io.widen import merge_fields


class Chain(Source):
    """`labels` name the parts in messages. Each of `constants` has one value for each part,
    and becomes a column unless the parts store one of that name."""

    def __init__(
        self,
        parts: Sequence[Source],
        labels: Sequence[str],
        constants: Mapping[str, pa.Array] | None = None,
    ) -> None:
        self.parts, self.labels = parts, labels
        self.group_rows = [rows for part in parts for rows in part.group_rows]
        self.concurrency = max(part.concurrency for part in parts)
        self._starts = [0, *accumulate(len(part.group_rows) for part in parts)]
        # Writers guess the types of a part with no rows, so it has no say.
        self._filled = [number for number, part in enumerate(parts) if any(part.group_rows)]
        stored = merge_fields((labels[i], parts[i].fields) for i in self._filled or [0])
        self.constants = {
            name: values for name, values in (constants or {}).items() if name not in stored
        }
        added = pa.schema([(name, values.type) for name, values in self.constants.items()])
        self.fields: Mapping[str, Field] = stored | fields_of(added)
        first = parts[next(iter(self._filled), 0)].fields
        self.later_names = [name for name in stored if name not in first]

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        part, local = self._find(group)
        stored = [name for name in names if name not in self.constants]
        table = self.parts[part].read(local, stored) if stored else None
        return self._complete(table, part, names, self.group_rows[group])

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        part, local = self._find(group)
        if stored := [name for name in names if name not in self.constants]:
            for table in self.parts[part].stream(local, stored, rows):
                yield self._complete(table, part, names, table.num_rows)
        else:
            for left in range(self.group_rows[group], 0, -rows):
                yield self._complete(None, part, names, min(left, rows))

    def row_bytes(self, names: Sequence[str]) -> float:
        stored = [name for name in names if name not in self.constants]
        added = [self.constants[name] for name in names if name in self.constants]
        size = sum(decoded_bytes(values) / len(values) for values in added)
        parts = [self.parts[self._filled[i]] for i in spread(len(self._filled), 3)]
        if not (stored and parts):
            return size
        total = sum(part.row_bytes(stored) * sum(part.group_rows) for part in parts)
        return size + total / sum(sum(part.group_rows) for part in parts)

    def bounds(self, group: int, name: str) -> Bounds | None:
        part, local = self._find(group)
        if name in self.constants:
            value = self.constants[name][part].as_py()
            return None if value is None else Bounds(value, value, False)
        kind, common = self.parts[part].fields[name].kind, self.fields[name].kind
        return self.parts[part].bounds(local, name) if kind == common else None

    def identity(self) -> Any:
        constants = {name: values.to_pylist() for name, values in self.constants.items()}
        return [[self.parts[number].identity() for number in self._filled], constants]

    def locate(self, group: int) -> str:
        part, local = self._find(group)
        place, label = self.parts[part].locate(local), self.labels[part]
        return place if label in place else f"{label} ({place})"

    def _find(self, group: int) -> tuple[int, int]:
        part = bisect_right(self._starts, group) - 1
        return part, group - self._starts[part]

    def _complete(
        self, table: pa.Table | None, part: int, names: Sequence[str], rows: int
    ) -> pa.Table:
        if table is not None and table.num_columns == len(names):
            return table
        columns = {} if table is None else {name: table[name] for name in table.column_names}
        for name in self.constants.keys() & names:
            columns[name] = pa.repeat(self.constants[name][part], rows)
        return pa.table({name: columns[name] for name in names})
