"""Rows that are already in memory: the host's, mapped or not, or a device's."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.arrays.device import is_device_array
from merlin.loader.arrow.checksums import checksum
from merlin.loader.arrow.fields import Field, fields_of
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.arrow.sizes import decoded_bytes, spread
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.backends import backend_of
from merlin.loader.columns.leaves import leaf
from merlin.loader.sources.frames import from_mapping
from merlin.loader.sources.source import Leaf

# Saved loader states and splits depend on where groups are cut, so these never change.
_GROUP_ROWS = 65_536
_GROUP_BYTES = 32 * 2**20
_SAMPLES, _SAMPLE_ROWS = 16, 64


class MemorySource(Leaf):
    """Cuts `table`, or anything whose slices are Arrow tables, into views of equal size.

    `problems` says, by name, why other columns of the user's data could not be converted.
    """

    seeks = True

    def __init__(self, table: Any, problems: Mapping[str, str] | None = None) -> None:
        self._table, rows = table, len(table)
        self.stored_schema = table[0:0].schema
        readable = fields_of(self.stored_schema)
        self._names = [name for name, field in readable.items() if not field.problem]
        refused = {name: Field(pa.null(), problem=why) for name, why in (problems or {}).items()}
        self.fields = readable | refused
        self.column_bytes = self._measure()
        step, width = _GROUP_ROWS, sum(self.column_bytes.values())
        while step > 1 and step * width > _GROUP_BYTES:
            step //= 2
        self.rows_per_group = step
        self.group_rows = [min(step, rows - start) for start in range(0, rows, step)]

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        start = group * self.rows_per_group
        return self._table[start : start + self.rows_per_group].select(self.stored_names(names))

    def row_bytes(self, names: Sequence[str]) -> float:
        return sum(self.column_bytes[name] for name in names)

    def identity(self) -> Any:
        names = sorted(self._names)[:64]
        rows = [self._slice(row, 1, names) for row in spread(len(self._table), 8)]
        return [_sample_checksum(row) for row in rows]

    def checksums(self, *, reads: bool = True) -> list[int]:
        rows, names = len(self._table), sorted(self._names)[:64]
        blocks = spread(-(-rows // _SAMPLE_ROWS), _SAMPLES) if names else []
        samples = [self._slice(block * _SAMPLE_ROWS, _SAMPLE_ROWS, names) for block in blocks]
        return [checksum(pa.concat_tables(samples).combine_chunks())] if samples else []

    def locate(self, group: int) -> str:
        return f"the rows from {group * self.rows_per_group} of the table"

    def _slice(self, start: int, rows: int, names: Sequence[str]) -> pa.Table:
        return flat_table(self._table[start : start + rows], self.fields, names)

    def _measure(self) -> dict[str, float]:
        fields = {name: self.fields[name] for name in self._names}
        sizes = {
            name: float(field.dtype.itemsize * math.prod(size or 1 for size in field.shape))
            for name, field in fields.items()
        }
        varying = [name for name, field in fields.items() if field.varies_in_size]
        blocks = spread(-(-len(self._table) // _SAMPLE_ROWS), _SAMPLES) if varying else []
        samples = [self._slice(block * _SAMPLE_ROWS, _SAMPLE_ROWS, varying) for block in blocks]
        rows = max(1, sum(sample.num_rows for sample in samples))
        for name in varying:
            sizes[name] = sum(decoded_bytes(sample.column(name)) for sample in samples) / rows
        return sizes


@dataclass(frozen=True)
class HostSlices:
    """Rows on a device, as `MemorySource` takes them: each slice is copied when it is asked for."""

    rows: int
    copy: Callable[[slice], pa.Table]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> pa.Table:
        return self.copy(rows)


def are_on_device(columns: Mapping[Any, Any]) -> bool:
    return bool(columns) and all(
        not backend_of(each).on_host if isinstance(each, Column) else is_device_array(each)
        for each in columns.values()
    )


class DeviceArraySource(MemorySource):
    """Has the groups and the identity that the same arrays would have on the host."""

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        batch = Batch({str(name): values for name, values in columns.items()})
        backend = backend_of(*batch.values())
        self.device = backend.device
        self._columns: dict[str, Column] = {}
        for name, column in batch.items():
            try:
                self._columns[name] = backend.adopt(column)
            except ValueError as error:
                error.add_note(f"In column {name!r}.")
                raise
        super().__init__(HostSlices(batch.num_rows, partial(_host_rows, self._columns)))

    def read_on_device(self, group: int, names: Sequence[str]) -> dict[str, Column]:
        start = group * self.rows_per_group
        return {name: self._columns[name][start : start + self.rows_per_group] for name in names}


def _host_rows(columns: Mapping[str, Column], rows: slice) -> pa.Table:
    return from_mapping({name: column[rows] for name, column in columns.items()})[0]


def _sample_checksum(table: pa.Table) -> int:
    """A checksum of a few rows that ignores whatever differs between versions of pandas:
    the widths of numbers, the layout of text and the units of times."""
    found = 0
    for array in table.itercolumns():
        kind = array.type
        while kind.num_fields or pa.types.is_dictionary(kind):
            kind = kind.value_type
        if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
            continue
        values = leaf(from_arrow(array)).stored
        if isinstance(values, Strings):
            content = values.data[values.offsets[0] : values.offsets[-1]].tobytes()
        elif values.dtype.kind == "f":
            content = np.nan_to_num(values.astype("<f8")).tobytes()
        else:
            content = values.astype("<i8").tobytes()
        found = zlib.crc32(content, found)
    return found
