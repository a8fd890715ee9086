"""Finds the arguments of an operator that the first release pickled.

That release stored what an operator had made of its arguments. This module reads only those stored
attributes, and imports none of the operators, so they are free to change.
"""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

State = dict[str, Any]
Reader = Callable[[State], State]


class Boundaries(SimpleNamespace):
    """Stands in for what `Bucketize` stored."""


class Coding(NamedTuple):
    """Stands in for what `Categorify` stored."""

    vocabulary: object
    start: int
    unknown: int


class AliasTable(NamedTuple):
    """What `NegativeSampler` stored, and takes as `weights`: rebuilt ones would draw other ids."""

    chances: Any
    aliases: Any


def take_arguments(operator: str, state: State) -> State:
    """The constructor's arguments. Leaves in `state` what is public or belongs to a subclass."""
    return _ARGUMENTS[operator](state)


def _columns(state: State, **arguments: Any) -> State:
    del state["_shown"], state["_needs_selection"]
    selector = state.pop("_columns")
    is_named = selector is not None and not selector.tags
    return arguments | {"columns": selector.names if is_named else selector}


def _by_column(*names: str, read: Callable[[Any], Sequence[object]] = lambda one: [one]) -> Reader:
    """For an operator that had one setting under the key None, or one for each column.

    `read` gives the values of the arguments `names` from a setting.
    """

    def take(state: State) -> State:
        settings = {column: read(each) for column, each in state.pop("_settings").items()}
        dicts = [{column: each[i] for column, each in settings.items()} for i in range(len(names))]
        return _columns(state, **{n: d.get(None, d) for n, d in zip(names, dicts, strict=True)})

    return take


def _bounds(bounds: tuple[float, float]) -> Sequence[object]:
    low, high = bounds
    return None if low == -math.inf and high < math.inf else low, None if high == math.inf else high


def _coding(coding: Coding) -> Sequence[object]:
    return _ids(vars(coding.vocabulary)["_ids"]), coding.start, coding.unknown


def _ids(stored: Any) -> object:
    return stored.to_arrow() if hasattr(stored, "to_arrow") else stored


def _embedding_operator(state: State) -> State:
    del state["_may_warn"], state["_uses_device"], state["_defers"], state["_rowwise"]
    table, index = state.pop("_table"), state.pop("_index")
    held = vars(table)  # A mapped file, an array, or an adapter, which the constructor also takes.
    return {
        "embeddings": held.get("_path", held.get("array", table)),
        "lookup_key": state["lookup_key"],
        "embedding_name": state["embedding_name"],
        "id_lookup_table": None if index is None else index.ids,
        "mmap": "_path" in held,
        "unknown_value": state.pop("_unknown"),
        "combiner": state.pop("_combiner"),
        "weights": state.pop("_weights"),
        "max_sequence_length": state.pop("_length"),
        "on_unknown": state.pop("_on_unknown"),
    }


def _negative_sampler(state: State) -> State:
    ids, table, _ = state.pop("_ids"), state.pop("_aliases"), state.pop("_index")
    weights = table and AliasTable(*table)
    return _columns(state, ids=_ids(ids), k=state["k"], name=state["name"], weights=weights)


def _padding(state: State) -> State:
    names = "padding_size", "padding_value", "side", "keep", "mask"
    return _columns(state, **{name: state[name] for name in names})


_ARGUMENTS: dict[str, Reader] = {
    "Bucketize": _by_column("boundaries", read=lambda stored: [stored.given]),
    "Cast": _by_column("dtype"),
    "Categorify": _by_column("vocabulary", "start", "unknown", read=_coding),
    "Clip": _by_column("min_value", "max_value", read=_bounds),
    "EmbeddingOperator": _embedding_operator,
    "FillMissing": _by_column("value"),
    "HashBucket": _by_column("num_buckets"),
    "LogOp": _by_column(),
    "NegativeSampler": _negative_sampler,
    "Normalize": _by_column("mean", "std", read=lambda both: [each.tolist() for each in both]),
    "Padding": _padding,
    "Preprocess": lambda state: {
        "sharded": state.pop("_router"),
        "name": state["name"],
        "weights": state.pop("_weights"),
    },
    "Rename": lambda state: _columns(state, mapping=state.pop("_mapping")),
    "Stack": lambda state: _columns(state, name=state["name"]),
}
