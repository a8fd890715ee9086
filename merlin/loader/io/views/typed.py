"""Sources that compute flat columns, and the one that gives a data set's rows their final types."""

import decimal
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from merlin.loader.io.source import FileSource, Leaf, Source, ValueRange
from merlin.loader.io.types.fields import Field, is_list
from merlin.loader.io.types.nested import conform, items_of, retyped, with_items
from merlin.loader.kernels.memory import HostArray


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


class Typed(Computed):
    """The rows of `whole` in the types of `final`, with `fills` in place of some columns' nulls.

    `declared` are the fields in between, which have the unit of time of the whole data set.
    """

    def __init__(
        self,
        whole: Source,
        declared: Mapping[str, Field],
        final: Mapping[str, Field],
        fills: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(final)
        self.whole, self._fills = whole, fills or {}
        self._times = {
            name: field
            for name, field in declared.items()
            if pa.types.is_temporal(field.arrow_type) and not field.conflict
        }
        self.group_rows = whole.group_rows
        self.inherit(whole)

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._converted(self.whole.read(group, names))

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        return self._converted(self.whole.take(group, names, rows))

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        return map(self._converted, self.whole.stream(group, names, rows))

    def origins(self, group: int) -> HostArray:
        return self.whole.origins(group)

    def redrawn(self, epoch: int) -> Source:
        return self.copy_with(whole=self.whole.redrawn(epoch))

    def files(self) -> Sequence[FileSource]:
        return self.whole.files()

    def row_bytes(self, names: Sequence[str]) -> float:
        return self.whole.row_bytes(names)

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        return self.whole.row_bytes_by_group([name for name in names if name in self.whole.fields])

    def bounds(self, group: int, name: str) -> ValueRange | None:
        same = self.fields[name].arrow_type == self.whole.fields[name].arrow_type
        return self.whole.bounds(group, name) if same and name not in self._fills else None

    def identity(self) -> Any:
        return self.whole.identity()

    def version(self, names: Sequence[str]) -> Any:
        steps = [
            [name in self._times and self._times[name].arrow_type, self._fills.get(name)]
            for name in names
        ]
        kinds = [self.fields[name].column_type() for name in names]
        return [self.whole.version(names), steps, kinds]

    def locate(self, group: int) -> str:
        return self.whole.locate(group)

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
        array = conform(array, kind)
        return _filled(array, self._fills[name]) if name in self._fills else array


def _filled(array: pa.Array, value: Any) -> pa.Array:
    kind = array.type
    if is_list(kind):
        return with_items(array, _filled(items_of(array), value))
    if not array.null_count:
        return array
    if pa.types.is_decimal(kind):
        return array.fill_null(decimal.Decimal(str(value)))
    if pa.types.is_temporal(kind):
        return array.fill_null(pa.scalar(int(value), kind))
    return array.fill_null(pa.scalar(value).cast(kind))
