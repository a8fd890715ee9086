"""Sources that compute flat columns, and the one that gives a data set's rows their final types."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.nested import conform, retyped
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import Leaf, Source
from merlin.loader.sources.views.projected import Projected


class Computed(Leaf):
    """A source whose tables always have exactly the types of its `fields`, with no structs."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = {
            name: replace(one, path=(name,), plain=True, packing=None)
            for name, one in fields.items()
        }
        self.stored_schema = pa.schema({name: one.column_type() for name, one in fields.items()})

    @abstractmethod
    def read(self, group: int, names: Sequence[str]) -> pa.Table: ...

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        return self.read(group, names)

    def stream_stored(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        return self.stream(group, names, rows)


class Typed(Projected, Computed):
    """The rows of `whole` in the types of `final`.

    `declared` are the fields in between, which have the unit of time of the whole data set.
    """

    def __init__(
        self, whole: Source, declared: Mapping[str, Field], final: Mapping[str, Field]
    ) -> None:
        Computed.__init__(self, final)
        self._times = {
            name: field
            for name, field in declared.items()
            if pa.types.is_temporal(field.arrow_type) and not field.conflict
        }
        unchanged = {
            name: name
            for name, field in whole.fields.items()
            if name in final and final[name].arrow_type == field.arrow_type and not field.conflict
        }
        Projected.__init__(self, whole, unchanged)

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._converted(self.whole.read(group, names))

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        return self._converted(self.whole.take(group, names, rows))

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        return map(self._converted, self.whole.stream(group, names, rows))

    def row_bytes(self, names: Sequence[str]) -> float:
        return self.whole.row_bytes(names)

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        return self.whole.row_bytes_by_group([name for name in names if name in self.whole.fields])

    def version(self, names: Sequence[str]) -> Any:
        units = [name in self._times and self._times[name].arrow_type for name in names]
        kinds = [self.fields[name].column_type() for name in names]
        return [self.whole.version(names), units, kinds]

    def _converted(self, table: pa.Table) -> pa.Table:
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            kind = self.fields[name].column_type()
            try:
                chunks = [self._convert(name, chunk, kind) for chunk in column.chunks]
            except Exception as error:
                error.add_note(f"In column {name!r}.")
                raise
            columns[name] = pa.chunked_array(chunks, kind)
        return pa.table(columns)

    def _convert(self, name: str, array: pa.Array, kind: pa.DataType) -> pa.Array:
        if name in self._times:
            array = conform(array, retyped(array.type, name, self._times))
        return conform(array, kind)
