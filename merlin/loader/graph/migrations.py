"""How a graph that version 1 pickled or saved goes on giving the values that it gave.

Where a default has changed, the old behaviour is written out as explicit arguments while the graph
is loaded. Nothing else knows that it is old.
"""

from collections.abc import Callable
from typing import Any

from merlin.loader.graph.node import Node
from merlin.loader.schema import Schema

VERSION = 2
"""That of pickled operators and of saved workflows."""

Arguments = dict[str, Any]

_OPERATORS: dict[str, Callable[[Arguments], Arguments]] = {
    # Each row is given an operator's stored arguments, and returns those to change or add.
    # A subclass with its own constructor has already run it, so a row may also meet today's
    # defaults: write `old["keep"] or "first"`.
}


def explicit_arguments(operator: str, old: Arguments) -> Arguments:
    """The arguments to set, so that our class of that name does what it did in version 1."""
    return _OPERATORS[operator](old) if operator in _OPERATORS else {}


def explicit_node(old: Node, schema: Schema) -> Node:
    """A node of a saved workflow that was fitted on `schema`. Its parents came through here."""
    return old
