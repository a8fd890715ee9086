"""The `Reader` over any `Source`."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.leaves import leaf
from merlin.loader.io.decoder import Decoder, unreadable
from merlin.loader.io.fields import Field
from merlin.loader.io.source import Source
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import UnknownColumnError


@dataclass
class Shared:
    """What all the readers of one data set have in common."""

    cache: dict[Decoder, dict[int, Column]] | None = None
    warned: dict[str, object] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (None if self.cache is None else {}, dict(self.warned))


class SourceReader:
    """Reads the columns of `schema`, and says where it was when anything fails."""

    def __init__(
        self,
        source: Source,
        fields: Mapping[str, Field],
        schema: Schema,
        fill_null: Any,
        shared: Shared,
    ) -> None:
        self._source, self._shared = source, shared
        self._decoders = [
            Decoder.of(column, complete_field(fields, column.name), fill_null) for column in schema
        ]
        self.schema = Schema(map(Decoder.describe, self._decoders, schema))
        self.group_rows = source.group_rows
        self.concurrency = source.concurrency

    @cached_property
    def row_bytes(self) -> int:
        varying = [one.name for one in self._decoders if one.stored.varies_in_size]
        fixed = sum(one.dense_bytes for one in self._decoders if not one.stored.varies_in_size)
        return max(1, fixed + math.ceil(self._source.row_bytes(varying) if varying else 0))

    def read(self, group: int) -> Batch:
        rows, cache = self.group_rows[group], self._shared.cache
        if rows == 0:
            return self.empty()
        if cache is None:
            return Batch._of(self._read(group, self._decoders), rows)
        kept = {one.name: cache.setdefault(one, {}) for one in self._decoders}
        missing = [one for one in self._decoders if group not in kept[one.name]]
        for name, column in self._read(group, missing).items():
            kept[name][group] = column
        return Batch._of({name: columns[group] for name, columns in kept.items()}, rows)

    def stream(self, group: int, rows: int) -> Iterator[Batch]:
        total = self.group_rows[group]
        if total <= rows or self._shared.cache is not None or not self._decoders:
            whole = self.read(group)
            for start in range(0, total, rows):
                stop = min(start + rows, total)
                columns = {name: column._slice(start, stop) for name, column in whole.items()}
                yield Batch._of(columns, stop - start)
            return
        seen = 0
        with located(self._source, group):
            for table in self._source.stream(group, self.schema.column_names, rows):
                if seen + table.num_rows > total:
                    check_rows(seen + table.num_rows, total)
                if table.num_rows:
                    yield Batch._of(self._decode(table, self._decoders, seen), table.num_rows)
                seen += table.num_rows
            check_rows(seen, total)

    def empty(self) -> Batch:
        return Batch._of({one.name: one.empty() for one in self._decoders}, 0)

    def _read(self, group: int, decoders: Sequence[Decoder]) -> dict[str, Column]:
        if not decoders:
            return {}
        with located(self._source, group):
            table = self._source.read(group, [one.name for one in decoders])
            check_rows(table.num_rows, self.group_rows[group])
            return self._decode(table, decoders)

    def _decode(
        self, table: pa.Table, decoders: Sequence[Decoder], first_row: int = 0
    ) -> dict[str, Column]:
        columns = {}
        for decoder, array in zip(decoders, table.itercolumns(), strict=True):
            if (column := decoder.view(array)) is not None:
                columns[decoder.name] = column
                continue
            try:
                columns[decoder.name] = column = decoder(array)
            except Exception as error:
                counting = f", counting rows from row {first_row}" if first_row else ""
                error.add_note(f"In column {decoder.name!r}{counting}.")
                raise
            if decoder.fill is None and leaf(column)._valid is not None:
                self._warn_of_nulls(decoder)
        return columns

    def _warn_of_nulls(self, decoder: Decoder) -> None:
        name, mine = decoder.name, object()
        if decoder.dtype.kind != "f" and self._shared.warned.setdefault(name, mine) is mine:
            filler = {"O": '""', "b": "False"}.get(decoder.dtype.kind, "0")
            warnings.warn(
                f"Column {name!r} has nulls, which are read as {filler} and so look like data. "
                f"Choose their value with fill_null={{{name!r}: ...}}.",
                stacklevel=2,
            )


def known_field(fields: Mapping[str, Field], name: str) -> Field:
    if name not in fields:
        raise UnknownColumnError(name, fields)
    return fields[name]


def complete_field(fields: Mapping[str, Field], name: str) -> Field:
    """The field of a column that every file must have."""
    found = known_field(fields, name)
    if found.absence:
        raise ValueError(unreadable(name, found.absence))
    return found


@contextlib.contextmanager
def located(source: Source, group: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"While reading {source.locate(group)}.")
        raise


def check_rows(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"Found {found} rows where there were {expected} when the Dataset was made. The data "
            "must not change while it is in use: store it first, or make a new Dataset."
        )
