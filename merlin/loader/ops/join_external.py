"""A side table's columns, looked up by id."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST
from merlin.loader.columns.backends.host import Parts
from merlin.loader.columns.convert import holds
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.columns.reshape import reshape
from merlin.loader.columns.rows import concatenate, pad_rows
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.graph import BoundSelector, BuiltinOperator, OperatorTraits
from merlin.loader.graph.samples import typed_schema
from merlin.loader.ops.schemas import blank_value, check_free, check_name
from merlin.loader.program import Emit, Nulls, Step, Value
from merlin.loader.program.values import by_name
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.decode import decode_columns
from merlin.loader.schema.encode import encode_columns
from merlin.loader.schema.schema import Names, each_name, rider_names
from merlin.loader.schema.shapes import held_shape
from merlin.loader.sources.frames import from_mapping
from merlin.loader.tables.ids import as_ids, described_as_ids, refuse_codes
from merlin.loader.tables.index import IdIndex

_NOTES = b"merlin-loader.join"
"""The key, in a stored table's metadata, of its schema as JSON, and in version 1 its fills."""


class JoinExternal(BuiltinOperator, builtin=True):
    """Adds a side table's columns by id. An id that the table lacks gives nulls and empty lists.

    The table is read once and held in memory. It is saved with a workflow, and in a pickle.

    Args:
        table: a `Dataset`, or anything that `Dataset` takes. It has one row for each id.
        on: the column of ids to look up: integers or strings. For lists of ids, or a `(rows, k)`
            column, each id gets its own values.
        on_ext: the table's column of ids; by default the one that is also named `on`.
        columns_ext: the table's columns to add; by default all but its ids, targets and weights.
        prefix: text to put before the names of the added columns.
        unknown_value: what the nulls of an unknown id hold in columns of integers, booleans and
            strings, where 0 means "". By default that is the table's `fill_null`. Floats hold NaN.
        takes_codes: whether the table's ids are the codes of `Categorify`, if its schema does not
            say so. Otherwise an encoded column is refused.
        name: the name by which `Workflow.load(path, tables=)` can replace the table. Joins of the
            same table may share it.

    Examples:
        >>> from merlin.loader import ops
        >>> films = {"film": [7, 8], "year": [1999, 2004]}
        >>> graph = ["seen"] >> ops.JoinExternal(films, "seen", on_ext="film", prefix="seen_")
        >>> graph.transform({"seen": [[8, 7], [8]]})["seen_year"].to_list()
        [[2004, 1999], [2004]]
    """

    traits = OperatorTraits(nulls=Nulls.ADDED)
    unshown = ("on_ext", "columns_ext", "prefix", "unknown_value", "takes_codes", "name")

    def __init__(
        self,
        table: Any,
        on: str | Sequence[str],
        *,
        on_ext: str | Sequence[str] | None = None,
        columns_ext: Names | None = None,
        prefix: str = "",
        unknown_value: Any = None,
        takes_codes: bool = False,
        name: str | None = None,
    ) -> None:
        wanted = None if columns_ext is None else each_name(columns_ext)
        super().__init__(
            table=table,
            on=on,
            on_ext=on_ext,
            columns_ext=wanted,
            prefix=prefix,
            unknown_value=unknown_value,
            takes_codes=takes_codes,
            name=name,
        )
        if not (name is None or (name and isinstance(name, str))):
            raise TypeError(f"name is the name of the table, such as 'items'; got {name!r}.")
        self._on, self._prefix = _one_name("on", on), check_name(prefix)
        self._key = self._on if on_ext is None else _one_name("on_ext", on_ext)
        self.dependencies = [self._on]
        dataset = _as_dataset(table)
        names = each_name([self._key, *(_features(dataset.schema) if wanted is None else wanted)])
        try:
            reader = contents_of(dataset).reader(dataset.schema.select_by_name(names))
        except KeyError as error:
            error.add_note("In the table of JoinExternal. See on_ext= and columns_ext=.")
            raise
        if len(names) == 1:
            raise ValueError(f"The table has no column to add, only its ids {self._key!r}.")
        rows = concatenate([reader.empty(), *map(reader.read, range(len(reader.group_rows)))])
        rows = rows.with_columns({name: column.cpu() for name, column in rows.items()})
        self._schema = typed_schema(dataset, reader.schema)
        self._takes_codes = takes_codes or self._schema[self._key].facts.is_coded
        self._fills = {
            each.name: _fill_for(each, unknown_value)
            for each in self._schema
            if each.name != self._key
        }
        self._index = IdIndex(rows[self._key], f"the table's column {self._key!r}")
        self._rows = pad_rows(rows, rows.num_rows + 1)  # The last is that of unknown ids.
        self._rows = self._rows.with_columns(
            {n: _filled(c, self._schema[n], self._fills.get(n)) for n, c in self._rows.items()}
        )
        self._parts = {name: Parts([self._rows[name]]) for name in names[1:]}

    @property
    def table_name(self) -> str | None:
        name: str | None = self._builtin_arguments["name"]
        return name

    @property
    def table_schema(self) -> Schema:
        """The table's ids, and the columns that it adds."""
        return Schema(self._schema)

    @property
    def lookup(self) -> tuple[IdIndex, list[Column]]:
        """The ids, and the columns that it adds, which have a last row for all other ids."""
        return self._index, [self._rows[name] for name in self._parts]

    def portable_config(self) -> dict[str, Any]:
        columns = {name: column[:-1] for name, column in self._rows.items()}
        notes = {"schema": encode_columns(self._schema)}
        table = from_mapping(columns)[0].replace_schema_metadata({_NOTES: json.dumps(notes)})
        return super().portable_config() | {"table": table}

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        self._index.check(described_as_ids(key := selector.schema[self._on]))
        if not self._takes_codes:
            refuse_codes(key, "this JoinExternal", "Put it before Categorify.")
        added = []
        for name in self._parts:
            remedy = "Give prefix=, or leave it out of columns_ext=."
            check_free(self._prefix + name, columns, remedy)
            joined = _joined(key, self._schema[name].with_facts(fill=self._fills[name]))
            added.append(joined.with_name(self._prefix + name))
        return {**columns, **by_name(*emit.step(self, [columns[self._on]], added))}

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        ids = HOST.as_lists(columns[0].cpu(), len(step.reads[0].schema.shape) - 1)
        places = self._index.find(as_ids(leaf(ids), self._on))
        places[places < 0] = len(self._index)
        return [
            reshape(nest(_without_full_mask(parts.take(places)), all_offsets(ids)), x.schema.shape)
            for x, parts in zip(step.makes, self._parts.values(), strict=True)
        ]


def _one_name(argument: str, names: str | Sequence[str]) -> str:
    if len(listed := each_name(names)) != 1:
        raise ValueError(f"{argument} must name one column of ids, got {names!r}.")
    return check_name(listed[0])


def _as_dataset(table: Any) -> Dataset:
    if isinstance(table, pa.Table) and _NOTES in (table.schema.metadata or {}):
        notes = json.loads(table.schema.metadata[_NOTES])
        schema = Schema(decode_columns(notes["schema"]))
        return Dataset(table, schema=schema, fill_null=notes.get("fill_null"))
    return table if isinstance(table, Dataset) else Dataset(table)


def _features(schema: Schema) -> list[str]:
    return schema.excluding_by_name(rider_names(schema)).column_names


def _fill_for(column: ColumnSchema, unknown_value: Any) -> Any:
    assert column.dtype is not None
    if column.dtype.kind == "f":
        return None
    if unknown_value is None:
        return column.facts.fill
    if not holds(column.dtype, value := unknown_value or blank_value(column.dtype)):
        raise ValueError(
            f"unknown_value={value!r} does not fit the table's column {column.name!r}. Give the "
            "table as Dataset(table, fill_null={...}), with a value for each column."
        )
    return value


def _filled(column: Column, described: ColumnSchema, fill: Any) -> Column:
    """With `fill` in the last row, and in any other null that the table has left without one."""
    values, valid = leaf(column), HOST.valid_values(column).copy()
    if described.facts.fill is not None:
        valid[: -1 if column.offsets is None else None] = True
    if values.dtype.kind == "f":
        fill = np.nan
    if fill is None:
        return column
    data = values.stored
    data = (
        data.where(valid, fill)
        if isinstance(data, Strings)
        else np.where(valid, data, values.dtype.type(fill))
    )
    return nest(ScalarColumn.unchecked(data, values.valid), all_offsets(column))


def _without_full_mask(column: Column) -> Column:
    """Later operators have less to do for a column that says it has no nulls."""
    values = leaf(column)
    if values.valid is None or not values.valid.all():
        return column
    return nest(ScalarColumn.unchecked(values.stored), all_offsets(column))


def _joined(key: ColumnSchema, column: ColumnSchema) -> ColumnSchema:
    """The table's `column` as each id of `key` gets it. A side table holds no targets."""
    shape = held_shape(key.shape + column.shape[1:])
    column = column.with_facts(is_weight=False)
    if key.is_list:
        layout = key.facts.layout
        if column.is_ragged and not key.is_ragged:
            layout["fixed_sizes"] = key.shape[1:]
        column = column.with_facts(**layout)
    properties = dict(column.properties)
    if key.is_list:
        properties.pop("value_count", None)
    return ColumnSchema(column.name, column.tags - {Tags.TARGET}, properties, column.dtype, shape)
