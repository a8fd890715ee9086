"""What a `Dataset` holds, as one value that never changes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from merlin.loader.arrays.device import Device
from merlin.loader.arrow.fields import Field, numpy_dtype, time_type
from merlin.loader.dataset.device_reader import DeviceReader
from merlin.loader.dataset.inferred_schema import complete_schema, expand
from merlin.loader.dataset.reader import Reader, Shared
from merlin.loader.dataset.sparse_vectors import refuse_bare_values
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.sources.source import Revised, Source
from merlin.loader.sources.specs import ColumnSpec, complete_field, known_field
from merlin.loader.sources.views.earlier_splits import Splits
from merlin.loader.sources.views.typed import Typed
from merlin.loader.storage.room import Cache


class Fingerprint:
    """Names a source's rows and their layout. Saved loader states hold it, so it never changes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._digest: str | None = None

    def __call__(self) -> str:
        if self._digest is None:
            self._digest = self._hash(lambda revised: revised.now)
        return self._digest

    @cached_property
    def of_values(self) -> str:
        """A second name, which tells more data apart, and reads a few rows for that."""
        return hashlib.sha256(json.dumps(self._source.checksums()).encode()).hexdigest()[:16]

    def former(self) -> str:
        """What release 0.1 called the same rows. For a table, this reads its log again."""
        return self._hash(lambda revised: revised.former())

    def _hash(self, choose: Callable[[Revised], Any]) -> str:
        text = json.dumps(
            [list(self._source.group_rows), self._source.identity()],
            sort_keys=True,
            default=lambda value: choose(value) if isinstance(value, Revised) else str(value),
        )
        return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Contents:
    """What the rest of the package may know of a `Dataset`, and users need not.

    Attributes:
        source: Its rows, after any filter or split.
        opened: Every column of the source, as the options other than the schema say to read it.
        schema: The columns to read. Nothing edits this copy.
        fingerprint: Of `source`.
        device: Where its readers leave numbers and lists, or None for the host.
        shared: What its readers have in common, such as the memory cache.
        cache_dir: Where sorted events go, if the user chose a folder or a size.
        places: The local paths that it reads, which must not be written over.
        unsorted: The source that the rows' `origins` are positions in, if `with_history` sorted it.
        version: The version of a Delta or Iceberg table.
        npartitions: What Merlin's code asked `npartitions` to report.
        chosen_by_file: The columns that a schema file chose, if the user chose none.
        splits: What its rows have been through.
        nan_is_null: Whether it came from pandas, which writes a null among floats as NaN.
        earlier: What earlier schemas said of its columns. Those left out can still be named.
    """

    source: Source
    opened: Mapping[str, ColumnSpec]
    schema: Schema
    fingerprint: Fingerprint
    device: Device | None = None
    shared: Shared = field(default_factory=Shared)
    cache_dir: Cache | None = None
    places: Sequence[str] = ()
    unsorted: Source | None = None
    version: int | None = None
    npartitions: int | None = None
    chosen_by_file: frozenset[str] | None = None
    splits: Splits = field(default_factory=Splits)
    nan_is_null: bool = False
    earlier: Mapping[str, ColumnSchema] = field(default_factory=dict)

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        """The source's fields, with the units of time and the text that `dtypes` asked for."""
        return {name: spec.stored for name, spec in self.opened.items()}

    @cached_property
    def specs(self) -> Mapping[str, ColumnSpec]:
        """Every column of the source, with the schema applied to those that it lists."""
        for name in self.schema.column_names:
            known_field(self.fields, name)
        listed = {one.name: self.opened[one.name].declared(one) for one in self.schema}
        return {**self.opened, **listed}

    @property
    def final_fields(self) -> dict[str, Field]:
        """The fields, in the types that the schema and `dtypes` declare.

        Times that a workflow has computed are stored as integers. Only the schema has their unit.
        """
        fields = {name: spec.final for name, spec in self.specs.items()}
        for name, column in self.known.items():
            times = time_type(column)
            if times and fields[name].arrow_type == pa.from_numpy_dtype(numpy_dtype(times)):
                fields[name] = replace(fields[name], arrow_type=times)
        return fields

    @cached_property
    def known(self) -> Mapping[str, ColumnSchema]:
        """The schema's columns, and those that it has left out, which can leak all the same."""
        left_out = {name: one for name, one in self.earlier.items() if name in self.opened}
        return left_out | {one.name: one for one in self.schema}

    def readable(self, columns: Iterable[ColumnSchema]) -> list[ColumnSpec]:
        """The specs of columns that are about to be read, with what they declare."""
        specs = []
        for column in columns:
            complete_field(self.fields, column.name)
            specs.append(self.opened[column.name].declared(column))
        return specs

    def columns(self, names: Sequence[str]) -> Schema:
        """These columns in full, whether the schema lists them or not."""
        names = expand(self.fields, names)
        for name in names:
            complete_field(self.fields, name)
        return complete_schema(self.opened, names, self.schema)

    def reader(self, schema: Schema) -> Reader:
        """A reader of a schema's columns, with the types and shapes that they declare."""
        specs = self.readable(schema)
        refuse_bare_values(self.source, schema.column_names)
        for spec in specs:
            if spec.fill_is_named:
                spec.check_fill()
        arguments = self.source, specs, schema, self.shared
        return DeviceReader(self.device, *arguments) if self.device else Reader(*arguments)

    def typed(self) -> Typed:
        """The rows in their final types, for what computes from them."""
        for name in self.schema.column_names:
            complete_field(self.fields, name)
        return Typed(self.source, self.fields, self.final_fields)

    def with_rows(self, source: Source) -> Self:
        """Other rows of the same columns."""
        shared = replace(self.shared, cache=None if self.shared.cache is None else {})
        return replace(
            self, source=source, fingerprint=Fingerprint(source), shared=shared, npartitions=None
        )

    def with_columns(
        self, source: Source, columns: Iterable[ColumnSchema], like: Mapping[str, ColumnSpec]
    ) -> Self:
        """Other columns, whose source has given them their types already.

        Those in `like` keep the fill and the rules for cells of the spec that is there.
        """
        opened = {name: ColumnSpec.as_stored(name, one) for name, one in source.fields.items()}
        for name in opened.keys() & like.keys():
            new, old = opened[name], like[name]
            cells = old.cells
            if cells and len(new.shape) > len(old.shape):  # No cell holds a list of these.
                cells = replace(cells, list_sep=None)
            opened[name] = replace(new, fill=old.fill, fill_is_named=old.fill_is_named, cells=cells)
        declared = Schema(columns)
        schema = complete_schema(opened, declared.column_names, declared)
        rows = self.with_rows(source)
        return replace(
            rows, opened=opened, schema=schema, device=None, chosen_by_file=None, earlier=self.known
        )

    def read_as(self, specs: Mapping[str, ColumnSpec], schema: Schema) -> Self:
        """The same rows, with `specs` in place of those columns' own."""
        return replace(self, opened={**self.opened, **specs}, schema=schema, npartitions=None)
