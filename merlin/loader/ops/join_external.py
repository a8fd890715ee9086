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
from merlin.loader.kernels.lookup import ABSENT, UNKNOWN
from merlin.loader.kernels.memory import HostArray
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
from merlin.loader.tables.key_index import KeyIndex

_NOTES = b"merlin-loader.join"
"""The key, in a stored table's metadata, of its schema as JSON, and in version 1 its fills."""


class JoinExternal(BuiltinOperator, builtin=True):
    """Adds a side table's columns by id. An id that the table lacks gives nulls and empty lists.

    The table is read once and held in memory. It is saved with a workflow, and in a pickle. In a
    column from `with_aggregates`, an id that it lacks gets what a key with no events has.

    Args:
        table: a `Dataset`, or anything that `Dataset` takes. It has one row for each id.
        on: the column of ids to look up: integers or strings. For lists of ids, or a `(rows, k)`
            column, each id gets its own values. Several columns of single ids make one key.
        on_ext: the table's columns of ids; by default those that are also named `on`.
        columns_ext: the table's columns to add; by default all but its ids, targets and weights.
        prefix: text to put before the names of the added columns.
        unknown_value: what the nulls of an unknown id hold in columns of integers, booleans and
            strings, where 0 means "". By default that is the table's `fill_null`. Floats hold NaN.
        takes_codes: whether the table's ids are the codes of `Categorify`, if its schema does not
            say so. Otherwise an encoded column is refused.
        name: the name by which `Workflow.load(path, tables=)` can replace the table. Joins of the
            same table may share it.
        df_ext: NVTabular's name for `table`.
        how: only `"left"`, since an operator keeps every row.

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
        table: Any = None,
        on: str | Sequence[str] = (),
        *,
        on_ext: str | Sequence[str] | None = None,
        columns_ext: Names | None = None,
        prefix: str = "",
        unknown_value: Any = None,
        takes_codes: bool = False,
        name: str | None = None,
        df_ext: Any = None,
        how: str = "left",
    ) -> None:
        if (table is None) == (df_ext is None):
            raise TypeError("JoinExternal takes one side table, as table= or as df_ext=.")
        if how != "left":
            raise ValueError(
                f"how={how!r} would change the number of rows, which no operator does. Leave it "
                "out, and drop the rows with other ids first: dataset.filter(col(on).is_in(ids))."
            )
        table = df_ext if table is None else table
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
        self._on, self._prefix = list(map(check_name, each_name(on))), check_name(prefix)
        self._keys = keys = self._on if on_ext is None else list(map(check_name, each_name(on_ext)))
        if not self._on:
            raise ValueError("JoinExternal needs on=, which names the columns of ids to look up.")
        if len(keys) != len(self._on):
            raise ValueError(
                f"on and on_ext must name as many columns of ids, got {on!r} and {on_ext!r}."
            )
        self.dependencies = list(self._on)
        dataset = _as_dataset(table)
        names = each_name([*keys, *(_features(dataset.schema) if wanted is None else wanted)])
        try:
            reader = contents_of(dataset).reader(dataset.schema.select_by_name(names))
        except KeyError as error:
            error.add_note("In the table of JoinExternal. See on_ext= and columns_ext=.")
            raise
        if not (added := names[len(keys) :]):
            raise ValueError(f"The table has no column to add, only its ids {keys}.")
        rows = concatenate([reader.empty(), *map(reader.read, range(len(reader.group_rows)))])
        rows = rows.with_columns({name: column.cpu() for name, column in rows.items()})
        self._schema = typed_schema(dataset, reader.schema)
        self._takes_codes = [takes_codes or self._schema[key].facts.is_coded for key in keys]
        self._fills = {name: _fill_for(self._schema[name], unknown_value) for name in added}
        self._index = KeyIndex({key: rows[key] for key in keys})
        # Counted from the end, `ABSENT` and `UNKNOWN` are the places of two more rows.
        rows = pad_rows(rows, rows.num_rows + 2)
        columns = dict(rows.items())
        for name in added:
            filled = _filled(rows[name], self._schema[name], self._fills[name])
            columns[name] = _for_new_keys(filled, self._schema[name], keys)
        self._rows = rows.with_columns(columns)
        self._parts = {name: Parts([self._rows[name]]) for name in added}

    @property
    def table_name(self) -> str | None:
        name: str | None = self._builtin_arguments["name"]
        return name

    @property
    def table_schema(self) -> Schema:
        """The table's ids, and the columns that it adds."""
        return Schema(self._schema)

    @property
    def lookup(self) -> tuple[KeyIndex, list[Column]]:
        """The keys, and the columns that it adds, which end in rows for nulls and unknown keys."""
        return self._index, [self._rows[name] for name in self._parts]

    def portable_config(self) -> dict[str, Any]:
        columns = {name: column[:ABSENT] for name, column in self._rows.items()}
        notes = {"schema": encode_columns(self._schema)}
        table = from_mapping(columns)[0].replace_schema_metadata({_NOTES: json.dumps(notes)})
        return super().portable_config() | {"table": table}

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        for name, index, takes in zip(self._on, self._index.parts, self._takes_codes, strict=True):
            index.check(described_as_ids(key := selector.schema[name]))
            if not takes:
                refuse_codes(key, "this JoinExternal", "Put it before Categorify.")
            if len(self._on) > 1 and len(key.shape) > 1:
                raise TypeError(f"A key of several columns has single ids, but {name!r} has lists.")
        added = []
        for name in self._parts:
            remedy = "Give prefix=, or leave it out of columns_ext=."
            check_free(self._prefix + name, columns, remedy)
            joined = _joined(key, self._schema[name].with_facts(fill=self._fills[name]))
            added.append(joined.with_name(self._prefix + name))
        return {**columns, **by_name(*emit.step(self, [columns[name] for name in self._on], added))}

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        keys = [HOST.as_lists(one.cpu(), len(step.reads[0].schema.shape) - 1) for one in columns]
        places = self._index.find(list(map(as_ids, map(leaf, keys), self._on)))
        places[places < 0] += self._rows.num_rows
        offsets = all_offsets(keys[0])
        return [
            reshape(nest(_without_full_mask(parts.take(places)), offsets), x.schema.shape)
            for x, parts in zip(step.makes, self._parts.values(), strict=True)
        ]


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
    """With `fill` in the last two rows, and in the nulls that the table has left without one."""
    values, valid = leaf(column), HOST.valid_values(column).copy()
    if described.facts.fill is not None:
        valid[: ABSENT if column.offsets is None else None] = True
    if values.dtype.kind == "f":
        fill = np.nan
    if fill is None:
        return column
    filled = ScalarColumn.unchecked(_kept_or(values, valid, fill), values.valid)
    return nest(filled, all_offsets(column))


def _for_new_keys(column: Column, described: ColumnSchema, keys: Sequence[str]) -> Column:
    """With what training gave a key that had no events yet, in the row of unknown keys."""
    facts, values = described.facts, leaf(column)
    value = facts.fill if facts.without_events is None else facts.without_events
    is_per_key = {*facts.looked_up_by} == {*keys} and len(described.shape) == 1
    if value is None or not (is_per_key and holds(values.dtype, value)):
        return column
    valid, others = HOST.valid_values(values).copy(), np.ones(len(values), bool)
    valid[UNKNOWN], others[UNKNOWN] = facts.without_events is not None, False
    return ScalarColumn.unchecked(_kept_or(values, others, value), valid)


def _kept_or(values: ScalarColumn, kept: HostArray, other: Any) -> HostArray | Strings:
    if isinstance(data := values.stored, Strings):
        return data.where(kept, other)
    return np.where(kept, data, values.dtype.type(other))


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
