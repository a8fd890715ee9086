"""The rows of a data set's files as they are stored: nothing flattened, filled in or rounded."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

import pyarrow as pa

from merlin.loader.cli.conform import conform, retyped
from merlin.loader.io import Dataset
from merlin.loader.io.decoder import Decoder
from merlin.loader.io.fields import Field, pandas_notes
from merlin.loader.io.reader import complete_field, located
from merlin.loader.io.sources.chain import Chain
from merlin.loader.io.sources.ipc import IpcSource
from merlin.loader.io.sources.parquet import ParquetSource

Part = ParquetSource | IpcSource
_PIECE_BYTES = 2**23


def chain_of(dataset: Dataset) -> Chain:
    """A data set of paths, with no filters, is a chain of files."""
    return cast(Chain, dataset._source)


def parts_of(dataset: Dataset) -> Sequence[Part]:
    return cast(Sequence[Part], chain_of(dataset).parts)


def final_field(dataset: Dataset, name: str) -> Field:
    """A column's field, once the files are widened and `dtypes` is applied."""
    field = complete_field(dataset._fields, name)
    decoder = Decoder.of(dataset.schema[name], field)
    is_blank = pa.types.is_null(field.kind) and decoder.dtype == field.dtype
    return field if is_blank else replace(field, kind=decoder.kind)


class StoredRows:
    """The data set's columns in every file, under one Arrow `schema`."""

    def __init__(self, dataset: Dataset) -> None:
        names = dataset.schema.column_names
        self._chain, self._parts = chain_of(dataset), parts_of(dataset)
        self.fields = {name: final_field(dataset, name) for name in names}
        members: dict[str, dict[str, Field]] = defaultdict(dict)
        for name, field in self.fields.items():
            members[field.path[0]][name] = field
        filled = [part for part in self._parts if any(part.group_rows)] or self._parts[:1]
        schemas = list({id(part.fields): part.stored_schema for part in filled}.values())
        columns = [self._column(name, fields, schemas) for name, fields in members.items()]
        # What pandas and Hugging Face note there is only true of the columns that they wrote.
        unchanged = len(schemas) == 1 and all(column in columns for column in schemas[0])
        self.schema = pa.schema(columns, _metadata(schemas[0]) if unchanged else None)
        self._names = [name for name in names if name not in self._chain.constants]

    def __iter__(self) -> Iterator[pa.Table]:
        """Small pieces, whatever the size of the row groups."""
        group = 0
        for number, part in enumerate(self._parts):
            width = part.row_bytes(self._names) if any(part.group_rows) else 0
            step = max(1, min(2**16, int(_PIECE_BYTES / (1 + width))))
            for local, rows in enumerate(part.group_rows):
                with located(self._chain, group):
                    for batch in self._batches(part, local, rows, step):
                        yield self._complete(batch, number)
                group += 1

    def _batches(self, part: Part, group: int, rows: int, step: int) -> Iterator[pa.RecordBatch]:
        if not self._names:  # Only partitions are wanted.
            yield pa.record_batch({"rows": pa.nulls(rows)})
        elif rows:
            for table in part.stream_stored(group, self._names, step):
                yield from table.to_batches()

    def _complete(self, batch: pa.RecordBatch, part: int) -> pa.Table:
        arrays, constants = [], self._chain.constants
        for column in self.schema:
            name = column.name
            array = (
                pa.repeat(constants[name][part], len(batch)) if name in constants else batch[name]
            )
            try:
                arrays.append(conform(array, column.type))
            except Exception as error:
                error.add_note(f"In column {name!r}.")
                raise
        return pa.Table.from_arrays(arrays, schema=self.schema)

    def _column(self, name: str, fields: Mapping[str, Field], schemas: list[pa.Schema]) -> pa.Field:
        if name in self._chain.constants:
            return pa.field(name, fields[name].kind)
        found = [schema.field(name) for schema in schemas]
        kinds = list(dict.fromkeys(retyped(column.type, name, fields) for column in found))
        kind = kinds[0] if len(kinds) == 1 else _common(name, fields, kinds)
        return found[0].with_type(kind).with_nullable(any(column.nullable for column in found))


def _metadata(schema: pa.Schema) -> dict[bytes, bytes]:
    """pandas stores a range index as its two ends, which would label the wrong rows."""
    metadata = dict(schema.metadata or {})
    if notes := pandas_notes(schema):
        stored = [index for index in notes.get("index_columns", ()) if isinstance(index, str)]
        metadata[b"pandas"] = json.dumps(notes | {"index_columns": stored}).encode()
    return metadata


def _common(name: str, fields: Mapping[str, Field], kinds: list[pa.DataType]) -> pa.DataType:
    """The files agree on the values by now, but not on the lists or structs around them."""
    if name in fields:
        return fields[name].arrow_type()
    schemas = [pa.schema({name: kind}) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").field(name).type
