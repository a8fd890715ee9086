"""How deeply Python values are nested. Arrow follows them by recursion, and can crash on it."""

from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

MAX_NESTING = 32
_CONTAINERS = (list, tuple, set, frozenset, dict, np.ndarray)


class Nesting(NamedTuple):
    levels: int
    has_dicts: bool


def nesting_of(values: Any, most: int) -> Nesting:
    """That of a sequence, which is one level itself. Nothing below `most` levels is looked at."""
    items, levels, has_dicts = values, 1, False
    while levels <= most:
        kinds = {kind for kind in set(map(type, items)) if issubclass(kind, _CONTAINERS)}
        if not kinds:
            break
        inner = list(compress(items, map(kinds.__contains__, map(type, items))))
        inner = list(dict(zip(map(id, inner), inner, strict=True)).values())  # It may hold itself.
        has_dicts |= any(issubclass(kind, dict) for kind in kinds)
        parts = inner if kinds <= {list, tuple} else map(_items, inner)
        items, levels = list(chain.from_iterable(parts)), levels + 1
    return Nesting(levels, has_dicts)


def check_nesting(values: Any) -> None:
    """For a column of Python values."""
    if isinstance(next(iter(values), None), str | bytes):  # Arrow then looks no further.
        return
    if nesting_of(values, MAX_NESTING + 1).levels > MAX_NESTING + 1:
        raise ValueError(f"Lists and dicts are nested more than {MAX_NESTING} deep, the limit.")


def _items(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.flat if container.dtype == object else ()
    return container.values() if isinstance(container, dict) else container
