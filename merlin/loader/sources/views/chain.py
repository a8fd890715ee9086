"""Several sources, one after another, with the columns that their folders' names give."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import Field, fields_of
from merlin.loader.arrow.sizes import MISJUDGED, decoded_bytes, spread
from merlin.loader.arrow.times import are_iso_times
from merlin.loader.arrow.widen import merge_fields
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Group, Leaf, Source, ValueRange
from merlin.loader.threads import map_in_threads


class Chain(Source):
    """`labels` name the parts in messages. Each of `constants` has one value for each part,
    and becomes a column unless the parts store one of that name."""

    def __init__(
        self,
        parts: Sequence[Source],
        labels: Sequence[str],
        constants: Mapping[str, pa.Array] | None = None,
    ) -> None:
        self.parts, self._labels = parts, labels
        self.group_rows = [rows for part in parts for rows in part.group_rows]
        self.concurrency = max(part.concurrency for part in parts)
        self.device = next((part.device for part in parts if part.device), None)
        self._row_bytes: dict[tuple[str, ...], HostArray] = {}
        self._starts = [0, *accumulate(len(part.group_rows) for part in parts)]
        # Writers guess the types of a part with no rows, so it has no say.
        self._filled = [number for number, part in enumerate(parts) if any(part.group_rows)]
        stored = merge_fields((labels[i], parts[i].fields) for i in self._filled or [0])
        self._constants = {
            name: values for name, values in (constants or {}).items() if name not in stored
        }
        added = pa.schema([(name, values.type) for name, values in self._constants.items()])
        self.fields: Mapping[str, Field] = stored | {
            name: replace(field, spells_times=are_iso_times(self._constants[name]))
            for name, field in fields_of(added).items()
        }
        first = parts[next(iter(self._filled), 0)].fields
        self.later_names = [name for name in stored if name not in first]
        self.redraws = any(part.redraws for part in parts)
        self.takes_rows = not self._constants and any(part.takes_rows for part in parts)
        self.seeks = all(parts[number].seeks for number in self._filled)
        limits = (part.origin_limit or sum(part.group_rows) for part in parts)
        *self._first_origins, limit = accumulate(limits, initial=0)
        self.origin_limit = limit if any(part.origin_limit for part in parts) else 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_row_bytes": {}}

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        part, local = self._find(group)
        stored = [name for name in names if name not in self._constants]
        table = self.parts[part].read(local, stored) if stored else None
        return self._complete(table, part, names, self.group_rows[group])

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        part, local = self._find(group)
        if stored := [name for name in names if name not in self._constants]:
            for table in self.parts[part].stream(local, stored, rows):
                yield self._complete(table, part, names, table.num_rows)
        else:
            for left in range(self.group_rows[group], 0, -rows):
                yield self._complete(None, part, names, min(left, rows))

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        part, local = self._find(group)
        stored = [name for name in names if name not in self._constants]
        table = self.parts[part].take(local, stored, rows) if stored else None
        return self._complete(table, part, names, len(rows))

    def origins(self, group: int) -> HostArray:
        part, local = self._find(group)
        return self.parts[part].origins(local) + self._first_origins[part]

    def redrawn(self, epoch: int) -> Source:
        return self.copy_with(parts=[part.redrawn(epoch) for part in self.parts])

    def resolve(self, group: int) -> Group:
        part, local = self._find(group)
        found = self.parts[part].resolve(local)
        added = {name: values[part] for name, values in self._constants.items()}
        return found._replace(constants={**found.constants, **added})

    def stored_rows(self, group: int) -> int:
        part, local = self._find(group)
        return self.parts[part].stored_rows(local)

    def leaves(self) -> Sequence[Leaf]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def row_bytes(self, names: Sequence[str]) -> float:
        stored = [name for name in names if name not in self._constants]
        added = [self._constants[name] for name in names if name in self._constants]
        size = sum(decoded_bytes(values) / len(values) for values in added)
        parts = [self.parts[self._filled[i]] for i in spread(len(self._filled), 3)]
        if not (stored and parts):
            return size
        total = sum(part.row_bytes(stored) * sum(part.group_rows) for part in parts)
        sampled = total / sum(sum(part.group_rows) for part in parts)
        # Three parts can miss those whose lists are long, but every footer counts its values.
        counted = np.average(self.row_bytes_by_group(stored), weights=self.group_rows)
        return size + (float(counted) if counted > MISJUDGED * sampled else sampled)

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        def of(part: Source) -> HostArray:
            stored = [name for name in names if name in part.fields]
            return part.row_bytes_by_group(stored if any(part.group_rows) else [])

        if (key := tuple(names)) not in self._row_bytes:  # Footers may have to be fetched again.
            found = map_in_threads(of, self.parts, self.concurrency)
            self._row_bytes[key] = np.concatenate(found)
        return self._row_bytes[key]

    def bounds(self, group: int, name: str) -> ValueRange | None:
        part, local = self._find(group)
        if name in self._constants:
            value = self._constants[name][part].as_py()
            return None if value is None else ValueRange(value, value, False)
        kind, common = self.parts[part].fields[name].arrow_type, self.fields[name].arrow_type
        return self.parts[part].bounds(local, name) if kind == common else None

    def identity(self) -> Any:
        constants = {name: values.to_pylist() for name, values in self._constants.items()}
        return [[self.parts[number].identity() for number in self._filled], constants]

    def version(self, names: Sequence[str]) -> Any:
        stored = [name for name in names if name not in self._constants]
        added = {name: self._constants[name].to_pylist() for name in names if name not in stored}
        parts = [self.parts[number] for number in self._filled] if stored else []
        return [[part.version(stored) for part in parts], added, self.group_rows]

    def locate(self, group: int) -> str:
        part, local = self._find(group)
        place, label = self.parts[part].locate(local), self._labels[part]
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
        for name in self._constants.keys() & names:
            columns[name] = pa.repeat(self._constants[name][part], rows)
        return pa.table({name: columns[name] for name in names})
