"""Columns under other names."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from merlin.loader.columns import Batch
from merlin.loader.graph import Columns, ColumnSelector, Traits
from merlin.loader.ops.base import ColumnOperator
from merlin.loader.ops.schemas import check_free, check_name
from merlin.loader.schema import Schema


class Rename(ColumnOperator, builtin=True):
    """Gives columns other names.

    Args:
        mapping: a dict from old names to new ones, or a function of the old name.
        f: NVTabular's name for such a function.
        postfix: in place of `mapping`, text to add to each name.
        name: in place of `mapping`, the new name of a single column.
        columns: the names or tags of the columns to rename; by default the keys of the dict, or all
            that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["age"] >> ops.Rename({"age": "years"})
        >>> list(graph.transform({"age": [31]}))
        ['years']
    """

    traits = Traits(renames=True)
    unshown = ("mapping", "postfix", "name", "columns")

    def __init__(
        self,
        mapping: Mapping[str, str] | Callable[[str], str] | None = None,
        *,
        f: Callable[[str], str] | None = None,
        postfix: str | None = None,
        name: str | None = None,
        columns: Columns | None = None,
    ) -> None:
        if sum(each is not None for each in (mapping, f, postfix, name)) != 1:
            raise TypeError("Give exactly one of mapping, f=, postfix= and name=.")
        mapping = f if mapping is None else mapping
        super().__init__(columns, mapping=mapping, postfix=postfix, name=name)
        self._mapping = dict(mapping) if isinstance(mapping, Mapping) else mapping
        self._postfix, self._name = postfix, name
        if mapping is None:
            check_name(name if postfix is None else postfix)
        elif isinstance(mapping, Mapping) and self._columns is None:
            self._columns = ColumnSelector(list(mapping))
        elif not (isinstance(mapping, Mapping) or callable(mapping)):
            raise TypeError(f"mapping is a dict such as {{'old': 'new'}}, got {mapping!r}.")

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        selected = input_schema.select_by_name(self._names(col_selector))
        if self._name is not None and len(selected) > 1:
            raise ValueError(f"name= renames one column, but {selected.column_names} are selected.")
        schema = Schema()
        for column in input_schema:
            name = self._new_name(column.name) if column.name in selected else column.name
            check_free(check_name(name), schema)
            if (history := column.facts.history) and history.column and history.column in selected:
                listed = self._new_name(history.column)
                column = column.with_facts(history=replace(history, column=listed))
            schema[name] = column
        return schema

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        return {self._new_name(name): [name] for name in self._names(col_selector)}

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        names = {name: self._new_name(name) for name in self._names(col_selector)}
        return batch.with_columns({names.get(name, name): column for name, column in batch.items()})

    def _new_name(self, name: str) -> str:
        if (mapping := self._mapping) is None:
            return name + (self._postfix or "") if self._name is None else self._name
        return mapping.get(name, name) if isinstance(mapping, Mapping) else mapping(name)
