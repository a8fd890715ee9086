"""The flat layout, in which a list column is several plain arrays.

`name__values` holds the innermost values, `name__offsets` the rows' offsets, and
`name__offsets_1`, `name__offsets_2`, ... those of deeper levels.
"""

from collections.abc import Mapping
from typing import Any

from merlin.loader.arrays import Values
from merlin.loader.columns.column import Column, ListColumn
from merlin.loader.columns.leaves import all_offsets, leaf

ROW_MASK = "__mask__"  # The feature that `pad_last` adds, which is true for real rows.
_VALUES = "__values"


def flat_names(name: str, depth: int) -> list[str]:
    """The keys of a column with `depth` ragged levels: values first, then offsets."""
    if depth == 0:
        return [name]
    deeper = [f"{name}__offsets_{level}" for level in range(1, depth)]
    return [name + _VALUES, f"{name}__offsets", *deeper]


def flatten(name: str, column: Column) -> dict[str, Values]:
    levels = all_offsets(column)
    return dict(zip(flat_names(name, len(levels)), [leaf(column)._data, *levels], strict=True))


def unflatten(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Put the arrays of each flat list column back together, and leave the rest alone."""
    result: dict[str, Any] = {}
    used: set[str] = set()
    for key, value in entries.items():
        name, depth = key.removesuffix(_VALUES), 0
        while name != key and _is_plain(entries.get(flat_names(name, depth + 1)[-1])):
            depth += 1
        levels = flat_names(name, depth)[1:]
        for level in reversed(levels):
            value = ListColumn(value, entries[level])
        if depth and name in entries:
            raise ValueError(f"Column {name!r} is given twice: whole, and as {key!r}.")
        used.update(levels)
        result[name if depth else key] = value
    return {name: value for name, value in result.items() if name not in used}


def _is_plain(value: Any) -> bool:
    return value is not None and not isinstance(value, Column)
