"""One file of a table, with the table's columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.flatten import flat_table
from merlin.loader.arrow.nested import conform, whole_array
from merlin.loader.arrow.sizes import decoded_bytes
from merlin.loader.columns import Column
from merlin.loader.kernels.memory import HostArray
from merlin.loader.lakehouse.table_schema import Projection, Values
from merlin.loader.sources.source import FileSource, Group, ValueRange
from merlin.loader.sources.views.projected import Projected


class TableFile(Projected):
    """`file` through `projection`. What it lacks comes from `values`, or is null."""

    whole: FileSource

    def __init__(self, file: FileSource, projection: Projection, values: Values) -> None:
        super().__init__(file, projection.unchanged)
        self.fields, self.stored_schema = projection.table.fields, projection.table.arrow
        self.device, self._projection, self._values = file.device, projection, values
        self._constants = {
            path[0]: value
            for path, value in self._values.items()
            if len(path) == 1 and path[0] in self.fields and not projection.is_stored(path[0])
        }

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        needs = self._projection.needs(names)
        stored = self.whole.read_stored(group, needs) if needs else None
        return self._projected(stored, names, self.group_rows[group])

    def stream_stored(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        if needs := self._projection.needs(names):
            tables = self.whole.stream_stored(group, needs, rows)
            return (self._projected(table, names, rows) for table in tables)
        lefts = range(self.group_rows[group], 0, -rows)
        return (self._projected(None, names, min(left, rows)) for left in lefts)

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        tables = self.stream_stored(group, names, rows)
        return (flat_table(table, self.fields, names) for table in tables)

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        if not all(map(self._projection.is_flat, names)):  # `take` gives no structs.
            return super().take(group, names, rows)
        stored, columns = self._projection.stored, self._absent(names, len(rows))
        if present := [name for name in names if name in stored]:
            table = self.whole.take(group, [stored[name] for name in present], rows)
            for name, column in zip(present, table.columns, strict=True):
                kind, is_same = self.fields[name].column_type(), name in self.unchanged
                columns[name] = column if is_same else conform(whole_array(column), kind)
        return pa.table([columns[name] for name in names], names)

    def read_on_device(self, group: int, names: Sequence[str]) -> dict[str, Column]:
        ours = {self.unchanged[name]: name for name in names if name in self.unchanged}
        found = self.whole.read_on_device(group, list(ours))
        return {ours[stored]: column for stored, column in found.items()}

    def beneath(self, group: int) -> Group:
        return super().beneath(group)._replace(constants=self._constants)

    def row_bytes(self, names: Sequence[str]) -> float:
        stored, size = self._stored(names), sum(map(decoded_bytes, self._absent(names, 1).values()))
        return size + (self.whole.row_bytes(stored) if stored else 0)

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        return self.whole.row_bytes_by_group(self._stored(names))

    def bounds(self, group: int, name: str) -> ValueRange | None:
        kind = self.fields[name].arrow_type
        if name in self._constants:
            value = self._constants[name]
            plain = value.value if pa.types.is_temporal(kind) else value.as_py()
            return ValueRange(plain, plain, False) if value.is_valid else None
        if (stored := self._projection.stored.get(name)) is None:
            return None
        kinds = kind, self.whole.fields[stored].arrow_type
        is_wider = all(map(pa.types.is_integer, kinds)) or kinds == (pa.float64(), pa.float32())
        return self.whole.bounds(group, stored) if is_wider else super().bounds(group, name)

    def version(self, names: Sequence[str]) -> Any:
        fields = [self.fields[name] for name in names]
        sources = [self._projection.stored.get(name) for name in names]
        values = [repr(self._values.get(field.path)) for field in fields]
        kinds = [field.column_type() for field in fields]
        return [self.whole.version(self._projection.needs(names)), names, sources, values, kinds]

    def _stored(self, names: Sequence[str]) -> list[str]:
        needed = self._projection.needed
        return [needed[name] for name in names if name in needed]

    def _absent(self, names: Sequence[str], rows: int) -> dict[str, pa.ChunkedArray]:
        """Those of `names` that are made from nothing in the file."""
        absent = [name for name in names if name not in self._projection.needed]
        table = flat_table(self._projected(None, absent, rows), self.fields, absent)
        return dict(zip(absent, table.columns, strict=True))

    def _projected(self, stored: pa.Table | None, names: Sequence[str], rows: int) -> pa.Table:
        """`rows` counts only if nothing was read."""
        rows, columns = rows if stored is None else stored.num_rows, self.stored_names(names)
        arrays = [self._projection.column(name, stored, rows, self._values) for name in columns]
        return pa.Table.from_arrays(arrays, columns)
