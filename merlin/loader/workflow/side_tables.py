"""Puts fresh side tables in the place of a workflow's saved ones."""

from collections.abc import Mapping
from typing import Any

from merlin.loader.dataset.dataset import Dataset
from merlin.loader.graph.operator import Operator
from merlin.loader.graph.samples import typed_schema
from merlin.loader.ops.join_external import JoinExternal
from merlin.loader.request import Input
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.column_schema import TIME_UNIT
from merlin.loader.workflow.inputs import read_as


class FreshTables:
    """It is shown each operator of a workflow that is being loaded, and then `check_used`."""

    def __init__(self, tables: Mapping[str, Any] | None) -> None:
        if not isinstance(tables, Mapping | None):
            raise TypeError(
                "tables maps the name= of a JoinExternal to its new table, as in "
                f"tables={{'items': table}}; got a {type(tables).__name__}."
            )
        self._tables, self._seen = tables or {}, set[str]()

    def put_in(self, operator: Operator) -> Operator:
        if not isinstance(operator, JoinExternal) or (name := operator.table_name) is None:
            return operator
        self._seen.add(name)
        if name not in self._tables:
            return operator
        try:
            return operator.with_arguments(table=_like_saved(self._tables[name], operator))
        except Exception as error:
            error.add_note(f"In the new side table {name!r}.")
            raise

    def check_used(self) -> None:
        if unknown := [name for name in self._tables if name not in self._seen]:
            others = f", only {sorted(self._seen)}" if self._seen else ""
            raise ValueError(
                f"The workflow has no side table {unknown[0]!r}{others}. A table is named when the "
                "graph is built, with JoinExternal(..., name=)."
            )


def _like_saved(table: Any, join: JoinExternal) -> Dataset:
    """The saved table's columns, read with its types, units and fills."""
    dataset, saved = table if isinstance(table, Dataset) else Dataset(table), join.table_schema
    if lacking := [name for name in saved.column_names if name not in dataset.schema]:
        raise ValueError(f"The table lacks the columns {lacking}, which the saved one has.")
    if not dataset.num_rows:
        raise ValueError("The table has no rows, so every id would be unknown.")
    dataset = dataset.repartition()  # A copy.
    dataset.schema = dataset.schema.select_by_name(saved.column_names)
    for new in typed_schema(dataset, dataset.schema):
        if (found := _content(new)) != (expected := _content(saved[new.name])):
            raise ValueError(
                f"Column {new.name!r} holds {found}, but in the saved table it holds {expected}. "
                "Give it the same type, as with Dataset(dtypes=), or fit the workflow again."
            )
    return read_as(map(Input.stated, saved), dataset)


def _content(column: ColumnSchema) -> str:
    """Columns for which this is the same convert to each other's type, or else raise."""
    if column.facts.is_coded:
        values = "the codes of Categorify"
    elif TIME_UNIT in column.properties:
        values = "times"
    else:
        values = "text" if column.dtype == object else "numbers"
    return "lists of " * (len(column.shape) - 1) + values
