"""Columns under other names."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from merlin.loader.graph import BoundSelector, Columns, ColumnSelector
from merlin.loader.ops.base import ColumnOperator
from merlin.loader.ops.schemas import check_free, check_name
from merlin.loader.program import Emit, Value
from merlin.loader.program.values import by_name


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

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        selected = by_name(*self._selected(selector, columns))
        if self._name is not None and len(selected) > 1:
            raise ValueError(f"name= renames one column, but {list(selected)} are selected.")
        made: dict[str, Value] = {}
        for old, value in columns.items():
            name, column = self._new_name(old) if old in selected else old, value.schema
            check_free(check_name(name), made)
            if (history := column.facts.history) and history.column and history.column in selected:
                listed = self._new_name(history.column)
                column = column.with_facts(history=replace(history, column=listed))
            made[name] = value.described_as(column if name == old else column.with_name(name))
        return made

    def _new_name(self, name: str) -> str:
        if (mapping := self._mapping) is None:
            return name + (self._postfix or "") if self._name is None else self._name
        return mapping.get(name, name) if isinstance(mapping, Mapping) else mapping(name)
