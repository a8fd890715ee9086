"""How a graph that version 1 pickled or saved goes on giving the values that it gave.

Where a default has changed, the old behaviour is written out as explicit arguments while the graph
is loaded. Nothing else knows that it is old.
"""

from collections.abc import Callable
from typing import Any

from merlin.loader.graph.node import ColumnSelector, Node, as_selector
from merlin.loader.schema import Schema

VERSION = 2
"""That of pickled operators and of saved workflows."""

Arguments = dict[str, Any]

_OPERATORS: dict[str, Callable[[Arguments], Arguments]] = {
    # Each row is given an operator's stored arguments, and returns those to change or add.
    # A subclass with its own constructor has already run it, so a row may also meet today's
    # defaults: write `old["keep"] or "first"`.
    "EmbeddingOperator": lambda old: {"keep": "first", "count_padding": True},
    "JoinExternal": lambda old: {
        "columns_ext": old["columns_ext"] or getattr(old["table"], "column_names", None),
        "unknown_value": 0,
    },
    "NegativeSampler": lambda old: {"columns": old["columns"]},
    "Padding": lambda old: {
        "padding_value": 0 if old["padding_value"] is None else old["padding_value"],
        "keep": old["keep"] or "first",
        "axes": "ragged",
    },
}


def explicit_arguments(operator: str, old: Arguments) -> Arguments:
    """The arguments to set, so that our class of that name does what it did in version 1."""
    changes = _OPERATORS[operator](old) if operator in _OPERATORS else {}
    if "columns" in old and "columns" not in changes and old["columns"] != []:
        matched = as_selector([] if old["columns"] is None else old["columns"])
        changes["columns"] = ColumnSelector(matched.names, matched.tags, literal=True)
    return changes


def explicit_node(old: Node, schema: Schema) -> Node:
    """A node of a saved workflow that was fitted on `schema`. Its parents came through here."""
    return old
