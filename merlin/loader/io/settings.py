"""What a data set's options make of its source, for those that build on it or join several."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa

from merlin.loader.arrays.device import Device
from merlin.loader.columns.convert import holds
from merlin.loader.io import describe
from merlin.loader.io.decoder import Decoder
from merlin.loader.io.reader import complete_field
from merlin.loader.io.source import Source
from merlin.loader.io.types.fields import Field
from merlin.loader.io.views.chain import Chain
from merlin.loader.io.views.typed import Typed
from merlin.loader.io.writing.stored import final_field
from merlin.loader.schema import ColumnSchema, Schema


class Settings:
    """The part of `Dataset` that holds its source, and the options that say how to read it."""

    _source: Source
    _fields: dict[str, Field]
    _schema: Schema
    _dtypes: describe.DTypes
    _fill_null: Any
    _device: Device | None
    _cache_dir: str | os.PathLike[str] | None
    _places: list[str]

    def _columns(self, names: Sequence[str]) -> Schema:
        """These columns in full, whether the schema lists them or not."""
        names = describe.expand(self._fields, names)
        for name in names:
            complete_field(self._fields, name)
        dtypes = {name: dtype for name, dtype in self._dtypes.items() if name not in self._schema}
        return describe.describe(self._fields, names, self._schema, None, dtypes)

    def _final_fields(self) -> dict[str, Field]:
        """The fields, in the types that the schema and `dtypes` declare."""
        declared = [name for name in self._dtypes if not self._fields[name].absence]
        columns = self._columns([*self._schema.column_names, *declared])
        final = {
            one.name: replace(final_field(self._fields, one), conflict=None) for one in columns
        }
        return self._fields | final

    def _typed(self) -> Typed:
        return Typed(self._source, self._fields, self._final_fields())

    def _fills(self) -> dict[str, Any]:
        """`fill_null` by column, so that it can be carried to other names and data sets."""
        if self._fill_null is None:
            return {}
        if isinstance(self._fill_null, Mapping):
            return {name: fill for name, fill in self._fill_null.items() if fill is not None}
        decoders = [
            Decoder.of(ColumnSchema(name), field, self._fill_null)
            for name, field in self._final_fields().items()
            if field.is_readable
        ]
        given = [one for one in decoders if one.fill is not None]
        return {one.name: one.fill for one in given if holds(one.dtype, one.fill)}


class Joined(NamedTuple):
    """Data sets end to end, with what they agree on. `odd` are the columns that only some have."""

    source: Chain
    schema: Schema
    odd: list[str]
    fills: dict[str, Any]

    def refuse_odd_columns(self) -> None:
        if self.odd:
            raise ValueError(
                f"Only some of the data sets have the columns {self.odd[:10]}. Choose the others "
                "with columns=. For a column of weights, give each sample(..., weight=), with the "
                "share 1 to keep all its rows."
            )


def join(parts: Sequence[Settings], own_fills: bool) -> Joined:
    """A reader has one `fill_null`, so the parts' `own_fills` that differ are applied here."""
    each = [part._fills() if own_fills else {} for part in parts]
    agreed = reduce(_common_items, each)
    sources = []
    for part, fills in zip(parts, each, strict=True):
        own = {name: fill for name, fill in fills.items() if name not in agreed}
        final = part._final_fields()
        for name in own:
            if pa.types.is_null(final[name].arrow_type):  # It could not hold the value.
                final[name] = replace(final[name], arrow_type=pa.int64())
        as_stored = not own and final == part._source.fields
        sources.append(part._source if as_stored else Typed(part._source, part._fields, final, own))
    chain = Chain(sources, [f"data set {number} of the list" for number in range(len(parts))])
    schemas = [part._schema for part in parts]
    names = dict.fromkeys(name for schema in schemas for name in schema.column_names)
    odd = [name for name in names if not all(name in schema for schema in schemas)]
    columns = [_common_column([one[name] for one in schemas]) for name in names if name not in odd]
    return Joined(chain, Schema(columns), odd, agreed)


def _common_column(columns: Sequence[ColumnSchema]) -> ColumnSchema:
    """With the tags of any, and the properties and shape of all. The type is left to the data."""
    first, shapes = columns[0], {column.shape for column in columns}
    tags = frozenset().union(*(column.tags for column in columns))
    properties = reduce(_common_items, [dict(column.properties) for column in columns])
    return ColumnSchema(
        first.name, tags, properties, None, first.shape if len(shapes) == 1 else None
    )


def _common_items(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in first.items() if repr(second.get(key)) == repr(value)}
