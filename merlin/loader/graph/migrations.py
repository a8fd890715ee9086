"""How a graph that version 1 pickled or saved goes on giving the values that it gave.

Where a default has changed, the old behaviour is written out as explicit arguments while the graph
is loaded. Nothing else knows that it is old.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from merlin.loader.columns.convert import holds
from merlin.loader.graph.node import ColumnSelector, as_selector
from merlin.loader.schema import ColumnSchema

VERSION = 2
"""That of pickled operators and of saved workflows.

A release that changes an operator's private attributes must raise it too. A subclass may have
pickled those, and is built anew only if it comes from another version.
"""

Arguments = dict[str, Any]


def _categorify(old: Arguments) -> Arguments:
    """Unknown ids had the code 0 even with `start=0`, and there nulls had that of unknown ids."""
    start, unknown = old["start"], 0 if old["unknown"] is None else old["unknown"]

    def null_code(name: str | None) -> Any:
        first, other = (
            one.get(name) if isinstance(one, Mapping) else one for one in (start, unknown)
        )
        return 0 if first else other

    names = [name for one in (start, unknown) if isinstance(one, Mapping) for name in one]
    nulls = {name: null_code(name) for name in names} if names else null_code(None)
    return {"unknown": unknown, "null_code": nulls, "share_histories": False, "takes_codes": True}


_OPERATORS: dict[str, Callable[[Arguments], Arguments]] = {
    # Each row is given an operator's stored arguments, and returns those to change or add.
    # A subclass with its own constructor has already run it, so a row may also meet today's
    # defaults: write `old["keep"] or "first"`.
    "Bucketize": lambda old: {"null_code": 0, "isolate_ties": False},
    "Categorify": _categorify,
    "CountEncoding": lambda old: {"share_histories": False},
    "EmbeddingOperator": lambda old: {"keep": "first", "count_padding": True, "takes_codes": True},
    "HashBucket": lambda old: {"null_code": 0},
    "HashedCross": lambda old: {"null_code": 0},
    **dict.fromkeys(
        ["Cast", "LogOp", "Normalize", "NormalizeMinMax", "Stack"], lambda old: {"zero_nulls": True}
    ),
    "JoinExternal": lambda old: {
        "columns_ext": old["columns_ext"] or getattr(old["table"], "column_names", None),
        "unknown_value": 0,
        "takes_codes": True,
    },
    "NegativeSampler": lambda old: {"columns": old["columns"], "blind": True, "takes_codes": True},
    "Padding": lambda old: {
        "padding_value": 0 if old["padding_value"] is None else old["padding_value"],
        "keep": old["keep"] or "first",
        "axes": "ragged",
    },
    "TimeParts": lambda old: {"null_code": 0, "zone": "UTC"},
}


def explicit_arguments(operator: str, old: Arguments) -> Arguments:
    """The arguments to set, so that our class of that name does what it did in version 1."""
    changes = _OPERATORS[operator](old) if operator in _OPERATORS else {}
    if "columns" in old and "columns" not in changes and old["columns"] != []:
        matched = as_selector([] if old["columns"] is None else old["columns"])
        changes["columns"] = ColumnSelector(matched.names, matched.tags, literal=True)
    return changes


def explicit_fill(column: ColumnSchema, fill: Any) -> ColumnSchema:
    """An input of a saved workflow, with what its nulls held: its `fill`, or else a blank."""
    assert column.dtype is not None
    blank = {"O": "", "f": math.nan}.get(column.dtype.kind, 0)
    return column.with_facts(fill=fill if holds(column.dtype, fill) else blank)


def explicit_input(old: Arguments) -> Arguments:
    """The record of a saved workflow's input. Times without a zone were all taken for UTC."""
    return old | {"type": str(old["type"]), "zone": "UTC"}
