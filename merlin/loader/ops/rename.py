"""Columns under other names."""

from collections.abc import Callable, Mapping
from typing import Any

from merlin.loader.columns import Batch
from merlin.loader.graph import ColumnSelector
from merlin.loader.ops.base import ColumnOperator, check_free, check_name
from merlin.loader.schema import Schema


class Rename(ColumnOperator):
    """Renames by a dict from old names to new ones, or by a function of the old name."""

    def __init__(
        self, mapping: Mapping[str, str] | Callable[[str], str], *, columns: Any = None
    ) -> None:
        super().__init__(columns, mapping=mapping)
        self._mapping = dict(mapping) if isinstance(mapping, Mapping) else mapping
        self._needs_selection = False
        if isinstance(mapping, Mapping) and columns is None:
            self._columns = ColumnSelector(list(mapping))
        elif not (isinstance(mapping, Mapping) or callable(mapping)):
            raise TypeError(f"mapping is a dict such as {{'old': 'new'}}, got {mapping!r}.")

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        selected = input_schema.select_by_name(self._names(col_selector))
        schema = Schema()
        for column in input_schema:
            name = self._new_name(column.name) if column.name in selected else column.name
            check_free(check_name(name), schema)
            schema[name] = column
        return schema

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        names = {name: self._new_name(name) for name in self._names(col_selector)}
        return batch._with({names.get(name, name): column for name, column in batch.items()})

    def _new_name(self, name: str) -> str:
        mapping = self._mapping
        return mapping.get(name, name) if isinstance(mapping, Mapping) else mapping(name)
