"""A dict of arrays and columns that are all on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from merlin.loader.arrays import standard
from merlin.loader.columns import Batch, Column, on_device
from merlin.loader.io.sources.frames import from_mapping
from merlin.loader.io.sources.memory import MemorySource


def are_on_device(columns: Mapping[Any, Any]) -> bool:
    return bool(columns) and all(
        on_device.device_of(each) if isinstance(each, Column) else standard.owns(each)
        for each in columns.values()
    )


class DeviceArraySource(MemorySource):
    """Has the groups and the identity that the same arrays would have on the host."""

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        batch = Batch({str(name): values for name, values in columns.items()})
        device = on_device.first_device(batch.values())
        assert device is not None
        self.device = device
        self._columns: dict[str, Column] = {}
        for name, column in batch.items():
            try:
                self._columns[name] = on_device.adopt(column, device)
            except ValueError as error:
                error.add_note(f"In column {name!r}.")
                raise
        super().__init__(_HostSlices(self._columns, batch.num_rows))

    def read_on_device(self, group: int, names: Sequence[str]) -> dict[str, Column]:
        start = group * self.rows_per_group
        return {name: self._columns[name][start : start + self.rows_per_group] for name in names}


@dataclass(frozen=True)
class _HostSlices:
    columns: Mapping[str, Column]
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> pa.Table:
        return from_mapping({name: column[rows] for name, column in self.columns.items()})[0]
