"""A source's rows as they are stored: nothing flattened, filled in or rounded."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import repeat

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import Field, pandas_notes
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.arrow.nested import conform, retyped, take
from merlin.loader.arrow.packed_vectors import VECTOR_MEMBERS
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.sparse_vectors import refuse_bare_values
from merlin.loader.schema import Schema
from merlin.loader.sources.source import Group, check_rows, located
from merlin.loader.threads import stream_in_threads

_PIECE_BYTES = 2**23


class StoredRows:
    """The `columns` of all the `rows`, in small tables with one Arrow `schema`."""

    def __init__(self, rows: Contents, columns: Schema) -> None:
        if not len(columns):
            raise ValueError("The data set has no columns to write.")
        source, fields = rows.source, rows.fields
        self._source, self.count = source, sum(source.group_rows)
        self.fields = {spec.name: spec.final for spec in rows.readable(columns)}
        refuse_bare_values(source, self.fields)
        leaves = [leaf for leaf in source.leaves() if any(leaf.group_rows)] or source.leaves()[:1]
        leaves = list({id(leaf.fields): leaf for leaf in leaves}.values())
        # One part may store "user.age" as a struct's member, and another under that whole name.
        self._flat = {
            name
            for name, field in self.fields.items()
            if any(leaf.fields.get(name, field).path != field.path for leaf in leaves)
            or (field.packing == "vector" and not _has_whole_vector(name, self.fields))
        }
        members: dict[str, dict[str, Field]] = defaultdict(dict)
        for name, field in self.fields.items():
            members[name if name in self._flat else field.path[0]][name] = field
        # As in a loader, times take the unit of the whole data set before they become numbers.
        times = {
            name: field
            for name, field in fields.items()
            if pa.types.is_temporal(field.arrow_type) and not field.conflict
        }
        self._times = {
            name: inner | times for name, inner in members.items() if inner.keys() & times.keys()
        }
        schemas = [leaf.stored_schema for leaf in leaves]
        stored = [
            _column(name, inner, [] if name in self._flat else schemas)
            for name, inner in members.items()
        ]
        # What pandas and Hugging Face note there is only true of the columns that they wrote.
        unchanged = len(schemas) == 1 and all(column in stored for column in schemas[0])
        self.schema = pa.schema(stored, _metadata(schemas[0]) if unchanged else None)

    def __iter__(self) -> Iterator[pa.Table]:
        leaf, step = None, 0
        for number, count in enumerate(self._source.group_rows):
            if not count:
                continue
            with located(self._source, number):
                group, seen = self._source.resolve(number), 0
                names = [name for name in self.fields if name not in group.constants]
                if group.leaf is not leaf:
                    leaf = group.leaf
                    step = max(1, min(2**16, int(_PIECE_BYTES / (1 + leaf.row_bytes(names)))))
                for batch in _kept(group, names, step):
                    seen += len(batch)
                    yield self._complete(batch, group)
                check_rows(seen, count)

    def reader(self) -> pa.RecordBatchReader:
        """For other libraries, whose threads only wait for one of ours.

        Python sets such a thread up anew for each call, and crashes if it then has to free a
        Parquet reader that was kept for that thread.
        """

        def batches() -> Iterator[pa.RecordBatch]:
            tables = iter(self)
            with closing(stream_in_threads(lambda _: next(tables, None), repeat(0), 1)) as ahead:
                while (table := next(ahead)) is not None:
                    yield from table.to_batches()

        return pa.RecordBatchReader.from_batches(self.schema, batches())

    def _complete(self, batch: pa.RecordBatch, group: Group) -> pa.Table:
        arrays = []
        for column in self.schema:
            name = column.name
            if name in group.constants:
                array = pa.repeat(group.constants[name], len(batch))
            elif name in self._flat:
                array = flat_table(pa.table(batch), group.leaf.fields, [name])[name].chunk(0)
            else:
                array = batch[name]
            try:
                if name in self._times:
                    array = conform(array, retyped(array.type, name, self._times[name]))
                arrays.append(conform(array, column.type))
            except Exception as error:
                error.add_note(f"In column {name!r}.")
                raise
        return pa.Table.from_arrays(arrays, schema=self.schema)


def _has_whole_vector(name: str, fields: Mapping[str, Field]) -> bool:
    """Without the other members, a sparse vector's stored values would pass for all of it."""
    return all(f"{name.rpartition('.')[0]}.{member}" in fields for member in VECTOR_MEMBERS)


def _kept(group: Group, names: Sequence[str], step: int) -> Iterator[pa.RecordBatch]:
    """The chosen rows of a group. The others are never converted, so they need not fit a dtype."""
    leaf, number, rows = group.leaf, group.number, group.rows
    if not names:  # Only partitions are wanted.
        count = leaf.group_rows[number] if rows is None else len(rows)
        yield pa.record_batch({"rows": pa.nulls(count)})
        return
    stop = 0
    for table in leaf.stream_stored(number, names, step):
        for batch in table.to_batches():
            start, stop = stop, stop + len(batch)
            if rows is None:
                yield batch
            elif len(chosen := rows[slice(*np.searchsorted(rows, [start, stop]))] - start):
                yield pa.record_batch(
                    [take(array, chosen) for array in batch.columns], batch.schema.names
                )
                if rows[-1] < stop:
                    return


def _column(name: str, fields: Mapping[str, Field], schemas: list[pa.Schema]) -> pa.Field:
    """The stored column that holds `fields`, in a type that suits every one of `schemas`."""
    found = [schema.field(name) for schema in schemas if schema.get_all_field_indices(name)]
    if not found:
        return pa.field(name, fields[name].column_type())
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
        return fields[name].column_type()
    schemas = [pa.schema({name: kind}) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").field(name).type
