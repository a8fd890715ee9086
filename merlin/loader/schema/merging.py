"""What holds for a column whose rows come from several places."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.facts import History


def merged_column(columns: Sequence[ColumnSchema]) -> ColumnSchema:
    """With the tags of any, and the properties and shape of all. The type is left to the data.

    It is a weight, a label or a history if any is, since to forget that would let it leak.
    """
    first, shapes = columns[0], {column.shape for column in columns}
    tags = frozenset().union(*(column.tags for column in columns))
    properties = reduce(_common_items, [dict(column.properties) for column in columns])
    shape = first.shape if len(shapes) == 1 else None
    merged = ColumnSchema(first.name, tags, properties, None, shape)
    facts = [column.facts for column in columns]
    if any(one.is_weight for one in facts):
        merged = merged.with_facts(is_weight=True)
    if ahead := [one.looks_ahead for one in facts if one.looks_ahead]:
        merged = merged.with_facts(looks_ahead=max(ahead))
    for name in "history", "summed_up":
        if histories := [getattr(one, name) for one in facts if getattr(one, name)]:
            merged = merged.with_facts(**{name: reduce(common_history, histories)})
    return merged


def _common_items(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in first.items() if repr(second.get(key)) == repr(value)}


def common_history(one: History, other: History) -> History:
    return History(
        events=one.events if one.events == other.events else "",
        length=max(one.length, other.length) if one.length and other.length else None,
        column=one.column if one.column == other.column else None,
        by=tuple(name for name in one.by if name in other.by),
        order_by=one.order_by if one.order_by == other.order_by else None,
        of_own_rows=one.of_own_rows or other.of_own_rows,
    )
