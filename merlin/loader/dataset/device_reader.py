"""The `Reader` whose numbers and lists are on a device."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from merlin.loader.arrays.device import Device
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import backend_on
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.columns.reshape import reshape
from merlin.loader.dataset.reader import Reader
from merlin.loader.sources.source import check_rows, located
from merlin.loader.sources.specs import ColumnSpec


class DeviceReader(Reader):
    """A column that needs converting is decoded on the host, and then moved.

    So types, errors and the sizes that decide the order of rows are the same as on the host.
    """

    on_device = True

    def __init__(self, device: Device, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._backend = backend_on(device)

    @property
    def seeks(self) -> bool:
        return False

    def empty(self) -> Batch:
        return Batch.unchecked(self._moved(super().empty().by_name), 0)

    def stream(self, group: int, rows: int) -> Iterator[Batch]:
        return self._read_and_slice(group, rows)

    def _read(self, group: int, specs: Sequence[ColumnSpec]) -> dict[str, Column]:
        plain = {one.name: one for one in specs if _is_plain(one)}
        with self._backend.active(), located(self._source, group):
            stored = self._stored(group, list(plain)) if plain else {}
            columns = {}
            for name, column in stored.items():
                if column.dtype == plain[name].dtype:
                    with contextlib.suppress(ValueError):  # The host says what is wrong, and where.
                        columns[name] = reshape(column, plain[name].shape)
            columns = {name: self._filled(each, plain[name]) for name, each in columns.items()}
        rest = [one for one in specs if one.name not in columns]
        columns |= self._moved(super()._read(group, rest))
        return {one.name: columns[one.name] for one in specs}

    def _stored(self, group: int, names: list[str]) -> dict[str, Column]:
        found = self._source.resolve(group)
        source, number, rows = found.leaf, found.number, found.rows
        names = [name for name in names if name not in found.constants]
        columns = self._moved(source.read_on_device(number, names))
        for column in columns.values():
            check_rows(len(column), source.group_rows[number])
        if rows is None or not columns:
            return columns
        kept = self._backend.device.put(rows)
        return {name: self._backend.take(each, kept) for name, each in columns.items()}

    def _moved(self, columns: dict[str, Column]) -> dict[str, Column]:
        return {name: self._backend.move(each) for name, each in columns.items()}

    def _filled(self, column: Column, spec: ColumnSpec) -> Column:
        device, values = self._backend.device, leaf(column)
        if values.valid is None or bool(device.xp.all(values.valid)):
            return nest(ScalarColumn.unchecked(values.stored), all_offsets(column))
        spec.check_fill()
        if (fill := spec.fill) is None:
            fill = math.nan if spec.dtype.kind == "f" else 0
        valid = self._backend.valid_values(values)
        data = device.xp.where(valid, values.stored, device.scalar(fill, spec.dtype))
        return nest(ScalarColumn.unchecked(data, values.valid), all_offsets(column))


def _is_plain(spec: ColumnSpec) -> bool:
    kind = spec.stored.arrow_type
    number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return bool(number and spec.stored.plain and kind == spec.kind and spec.length is None)
