"""The `Reader` whose numbers and lists are on a device."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from merlin.loader.arrays.device import Device
from merlin.loader.columns import Batch, Column, ScalarColumn, on_device
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest
from merlin.loader.io.decoder import Decoder
from merlin.loader.io.reader import SourceReader, check_rows, located
from merlin.loader.io.source import Source
from merlin.loader.io.sources.chain import Chain
from merlin.loader.io.subsets import Subset


@runtime_checkable
class DeviceSource(Protocol):
    """A `Source` that can also give some of its columns without the host's help."""

    device: Device

    def read_on_device(self, group: int, names: Sequence[str]) -> dict[str, Column]:
        """Those of `names` that it can give, as stored. A null may hold anything."""


def find_device(source: Source) -> Device | None:
    if isinstance(source, Chain):
        return next(filter(None, map(find_device, source.parts)), None)
    if isinstance(source, Subset):
        return find_device(source.whole)
    return source.device if isinstance(source, DeviceSource) else None


class DeviceReader(SourceReader):
    """A column that needs converting is decoded on the host, and then moved.

    So types, errors and the sizes that decide the order of rows are the same as on the host.
    """

    def __init__(self, device: Device, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._device = device

    def empty(self) -> Batch:
        return Batch._of(self._moved(super().empty()._columns), 0)

    def stream(self, group: int, rows: int) -> Iterator[Batch]:
        whole = self.read(group)
        for start in range(0, whole.num_rows, rows):
            stop = min(start + rows, whole.num_rows)
            yield Batch._of({name: each[start:stop] for name, each in whole.items()}, stop - start)

    def _read(self, group: int, decoders: Sequence[Decoder]) -> dict[str, Column]:
        plain = {one.name: one for one in decoders if _is_plain(one)}
        with self._device.active(), located(self._source, group):
            stored = self._moved(self._stored(self._source, group, list(plain)) if plain else {})
            for column in stored.values():
                check_rows(len(column), self.group_rows[group])
            shaped = {name: self._shaped(column, plain[name]) for name, column in stored.items()}
            columns = {
                name: self._filled(column, plain[name])
                for name, column in shaped.items()
                if (column.dtype, column.shape[1:]) == (plain[name].dtype, plain[name].shape[1:])
            }
        rest = [one for one in decoders if one.name not in columns]
        columns |= self._moved(super()._read(group, rest))
        return {one.name: columns[one.name] for one in decoders}

    def _stored(self, source: Source, group: int, names: list[str]) -> dict[str, Column]:
        if isinstance(source, Chain):
            number, local = source._find(group)
            part = source.parts[number]
            return self._stored(part, local, [name for name in names if name in part.fields])
        if isinstance(source, Subset):
            columns = self._moved(self._stored(source.whole, source._groups[group], names))
            if not columns or source._is_whole(group):
                return columns
            rows = self._device.put(_chosen_rows(source, group))
            if rows.shape[0] != source.group_rows[group]:
                return {}  # The host says what has changed.
            return {name: on_device.take(self._device, columns[name], rows) for name in columns}
        return source.read_on_device(group, names) if isinstance(source, DeviceSource) else {}

    def _moved(self, columns: dict[str, Column]) -> dict[str, Column]:
        return {name: on_device.to_device(each, self._device) for name, each in columns.items()}

    def _shaped(self, column: Column, decoder: Decoder) -> Column:
        """Lists that all have the length that the schema declares, as a dense column."""
        xp, size = self._device.xp, decoder.shape[-1]
        if column.shape[1:] != (None,) or len(decoder.shape) != 2 or size is None:
            return column
        if bool(xp.any(on_device.lengths_of(column.offsets) != size)):
            return column
        return map_arrays(leaf(column), lambda array: xp.reshape(array, (len(column), size)))

    def _filled(self, column: Column, decoder: Decoder) -> Column:
        device, values = self._device, leaf(column)
        if values._valid is None or bool(device.xp.all(values._valid)):
            return nest(ScalarColumn._of(values._data), all_offsets(column))
        decoder._check_fill()
        if (fill := decoder.fill) is None:
            self._warn_of_nulls(decoder)
            fill = math.nan if decoder.dtype.kind == "f" else 0
        valid = on_device.valid_values(device, values)
        data = device.xp.where(valid, values._data, device.scalar(fill, decoder.dtype))
        return nest(ScalarColumn._of(data, values._valid), all_offsets(column))


def _is_plain(decoder: Decoder) -> bool:
    kind = decoder.stored.kind
    number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return bool(number and decoder.stored.plain and kind == decoder.kind)


def _chosen_rows(subset: Subset, group: int) -> Any:
    """Filters and splits choose on the host, from the rows' numbers and the columns they name."""
    whole, number, names = subset.whole, subset._groups[group], subset._choice.names
    rows = pa.array(np.arange(whole.group_rows[number]))
    table = whole.read(number, names) if names else pa.table({})
    table = pa.Table.from_arrays([rows, *table.columns], ["\0", *names])
    return next(subset._choice.apply(number, iter([table]))).column(0).to_numpy()
