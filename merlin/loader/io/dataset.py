"""`Dataset`: where the rows are, and what their columns mean."""

import copy
import hashlib
import json
import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader import compat
from merlin.loader.io import describe, subsets
from merlin.loader.io.device_reader import DeviceReader, find_device
from merlin.loader.io.files.listing import Listing
from merlin.loader.io.filters import Filters
from merlin.loader.io.opening import Options, open_source
from merlin.loader.io.reader import Shared, SourceReader, known_field
from merlin.loader.io.source import Reader, Source
from merlin.loader.io.text import TextOptions
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import Names


class Dataset:
    """Rows that loaders can read, with a schema and an exact length.

    Args:
        source: A file, folder or glob, local or an fsspec URL, or a list of them; a pandas,
            Polars, cuDF or Dask frame; an Arrow table; a Hugging Face data set; or a dict of
            arrays.
        engine: "parquet", "arrow", "csv" or "jsonl", when the files' names do not say. "cudf"
            decodes Parquet on the GPU.
        schema: A `Schema` or the path of one. It selects the columns that it lists.
        columns: The columns to read, in order.
        targets: The columns to predict. They are tagged `TARGET`, and read in any case.
        filters: `[(column, operator, value), ...]` that must all hold, or a list of such lists
            of which one must.
        dtypes: Types to read columns as, by name. A value that does not fit is an error.
        fill_null: What nulls hold: one value, or a dict by column.
        cache: "memory" keeps decoded columns for later epochs.
        cache_dir: Where text files go once they are converted.
        storage_options: Passed to the fsspec file system.
        sep, names, list_sep, encoding, decimal, header, skip_rows, quote, escape: For text files.
        cpu, part_size, part_mem_fraction, npartitions: Merlin's. They change no rows.
    """

    def __init__(
        self,
        source: Any,
        engine: str | None = None,
        *,
        schema: Schema | str | os.PathLike[str] | None = None,
        columns: Names | None = None,
        targets: Names | None = None,
        filters: Sequence[Any] | None = None,
        dtypes: Mapping[str, DTypeLike] | None = None,
        fill_null: Any = None,
        cache: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        sep: str | None = None,
        names: Sequence[str] | None = None,
        list_sep: Mapping[str, str] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        quote: str | None = None,
        escape: str | None = None,
        cpu: bool | None = None,
        part_size: int | str | None = None,
        part_mem_fraction: float | None = None,
        npartitions: int | None = None,
    ) -> None:
        if cache not in (None, "memory"):
            raise ValueError(f"cache must be None or 'memory', got {cache!r}.")
        if origin := compat.origin_of(source):
            source, engine, storage_options = origin[:3]
            schema = origin.schema if schema is None else schema
        types, conditions = describe.parse_dtypes(dtypes), Filters.parse(filters)
        text = TextOptions(
            sep,
            cast(Any, names),
            list_sep or {},
            types,
            encoding,
            decimal,
            header,
            skip_rows,
            quote,
            escape,
        )
        options = Options(engine, storage_options, cache_dir, text, types, conditions)
        self._source, listing = open_source(source, options)
        self._device = find_device(self._source)
        self._fields = describe.with_declared_kinds(self._source.fields, types)
        self._fill_null = _checked_fill(fill_null, self._fields)
        self._shared = Shared({} if cache else None)
        self._npartitions = None if npartitions is None else _count("npartitions", npartitions, 1)
        self._digest: str | None = None
        self._schema = self._describe(schema, listing, columns, targets, types)
        if conditions:
            kinds = describe.comparable_kinds(self._fields, conditions.names, types)
            self._source = subsets.filtered(self._source, conditions, kinds)

    @property
    def schema(self) -> Schema:
        """The columns to read. Edit or replace it before making a loader."""
        return self._schema

    @schema.setter
    def schema(self, schema: Schema) -> None:
        self._schema = _checked_schema(schema)

    @property
    def num_rows(self) -> int:
        return sum(self._source.group_rows)

    @property
    def npartitions(self) -> int:
        """The number of groups in which the rows are read, unless `repartition` chose one."""
        return self._npartitions or max(1, len(self._source.group_rows))

    def head(self, n: int = 5) -> Self:
        """The first `n` rows."""
        return self._derive(subsets.head(self._source, _count("n", n, 0)))

    def split(self, fractions: Iterable[float], seed: int = 0) -> list[Self]:
        """Deal the rows at random into parts of these sizes, which add up to 1.

        The same data, layout and seed give the same parts, on any machine and in any release.
        """
        shares = list(map(float, fractions)) if isinstance(fractions, Iterable) else []
        if not (math.isclose(sum(shares), 1, abs_tol=1e-6) and min(shares) >= 0):
            raise ValueError(
                f"fractions must be shares that add up to 1, such as [0.8, 0.2]; got {fractions}."
            )
        return list(map(self._derive, subsets.split(self._source, shares, operator.index(seed))))

    def repartition(
        self, npartitions: int | None = None, partition_size: int | str | None = None
    ) -> Self:
        """The same rows, reporting `npartitions`, for code that was written for Merlin.

        Loaders divide rows among ranks exactly whatever the layout, so nothing has to move.
        """
        dataset = self._derive(self._source)
        if npartitions is not None:
            dataset._npartitions = _count("npartitions", npartitions, 1)
        return dataset

    def __repr__(self) -> str:
        names = self._schema.column_names
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        return f"Dataset({self.num_rows:,} rows, columns {names[:8]}{more})"

    def _reader(self, schema: Schema) -> Reader:
        """Read these columns with the types and shapes that they declare."""
        arguments = self._source, self._fields, schema, self._fill_null, self._shared
        return DeviceReader(self._device, *arguments) if self._device else SourceReader(*arguments)

    def _fingerprint(self) -> str:
        """Names the rows and their layout in saved loader states. It must never change."""
        if self._digest is None:
            facts = [list(self._source.group_rows), self._source.identity()]
            text = json.dumps(facts, sort_keys=True, default=str)
            self._digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._digest

    def _derive(self, source: Source) -> Self:
        dataset = copy.copy(self)
        dataset._source, dataset._schema = source, Schema(self._schema)
        dataset._npartitions = dataset._digest = None
        if source is not self._source and self._shared.cache is not None:
            dataset._shared = Shared({}, self._shared.warned)
        return dataset

    def _describe(
        self,
        schema: Schema | str | os.PathLike[str] | None,
        listing: Listing | None,
        columns: Names | None,
        targets: Names | None,
        dtypes: describe.DTypes,
    ) -> Schema:
        if isinstance(schema, str | os.PathLike):
            schema = Schema.load(schema)
        elif schema is not None:
            schema = _checked_schema(schema)
        elif listing is not None:
            schema = describe.schema_beside(listing, self._source)
        if columns is not None:
            names = describe.expand(self._fields, columns)
        else:
            names = describe.default_names(self._source) if schema is None else schema.column_names
        labels = None if targets is None else describe.expand(self._fields, targets)
        return describe.describe(self._fields, names, schema or Schema(), labels, dtypes)


def _checked_schema(schema: Any) -> Schema:
    schema = compat.adopt_schema(schema)
    if not isinstance(schema, Schema):
        raise TypeError(f"schema must be a Schema, got a {type(schema).__name__}.")
    return schema


def _checked_fill(fill_null: Any, fields: Mapping[str, Any]) -> Any:
    if isinstance(fill_null, Mapping):
        for name in fill_null:
            known_field(fields, name)
        return dict(fill_null)
    if not isinstance(fill_null, int | float | str | bytes | np.generic | None):
        raise TypeError(f"fill_null is a number, a string or a dict of them, got {fill_null!r}.")
    return fill_null


def _count(name: str, value: int, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")
    return int(value)
