"""A table that is already in memory, or mapped into it."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.leaves import leaf
from merlin.loader.io.fields import Field, fields_of
from merlin.loader.io.flatten import flat_table
from merlin.loader.io.sizes import decoded_bytes, spread
from merlin.loader.io.source import Source

# Saved loader states and splits depend on where groups are cut, so these never change.
_GROUP_ROWS = 65_536
_GROUP_BYTES = 32 * 2**20
_SAMPLES, _SAMPLE_ROWS = 16, 64


class MemorySource(Source):
    """Cuts `table`, or anything whose slices are Arrow tables, into views of equal size.

    `problems` says, by name, why other columns of the user's data could not be converted.
    """

    def __init__(self, table: Any, problems: Mapping[str, str] | None = None) -> None:
        self._table, rows = table, len(table)
        readable = fields_of(table[0:0].schema)
        self._names = [name for name, field in readable.items() if not field.problem]
        refused = {name: Field(pa.null(), problem=why) for name, why in (problems or {}).items()}
        self.fields = readable | refused
        self.column_bytes = self._measure()
        step, width = _GROUP_ROWS, sum(self.column_bytes.values())
        while step > 1 and step * width > _GROUP_BYTES:
            step //= 2
        self.rows_per_group = step
        self.group_rows = [min(step, rows - start) for start in range(0, rows, step)]

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._slice(group * self.rows_per_group, self.rows_per_group, names)

    def row_bytes(self, names: Sequence[str]) -> float:
        return sum(self.column_bytes[name] for name in names)

    def identity(self) -> Any:
        names = sorted(self._names)[:64]
        rows = [self._slice(row, 1, names) for row in spread(len(self._table), 8)]
        return [sample_checksum(row) for row in rows]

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


def sample_checksum(table: pa.Table) -> int:
    """A checksum of a few rows that ignores whatever differs between versions of pandas:
    the widths of numbers, the layout of text and the units of times."""
    checksum = 0
    for array in table.itercolumns():
        kind = array.type
        while kind.num_fields or pa.types.is_dictionary(kind):
            kind = kind.value_type
        if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
            continue
        values = leaf(from_arrow(array))._data
        if isinstance(values, Strings):
            content = values.data[values.offsets[0] : values.offsets[-1]].tobytes()
        elif values.dtype.kind == "f":
            content = np.nan_to_num(values.astype("<f8")).tobytes()
        else:
            content = values.astype("<i8").tobytes()
        checksum = zlib.crc32(content, checksum)
    return checksum
