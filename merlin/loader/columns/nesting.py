"""How deeply Python values are nested. Arrow follows them by recursion, and can crash on it."""

from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

MAX_NESTING = 32
_CONTAINERS = (list, tuple, set, frozenset, dict, np.ndarray)


class Nesting(NamedTuple):
    levels: int
    has_dicts: bool


def nesting_of(values: Any, most: int) -> Nesting:
    """That of a sequence, which is one level itself. Nothing below `most` levels is looked at."""
    holders, levels, has_dicts = [values], 1, False
    while levels <= most:
        found = set(map(type, chain.from_iterable(holders)))
        if not (kinds := {kind for kind in found if issubclass(kind, _CONTAINERS)}):
            break
        holders = list(chain.from_iterable(holders))
        if kinds != found:
            holders = list(compress(holders, map(kinds.__contains__, map(type, holders))))
        if levels > 1:  # A list that holds itself twice would double at each level.
            holders = list(dict(zip(map(id, holders), holders, strict=True)).values())
        if kinds == {np.ndarray}:
            holders = list(compress(holders, map(attrgetter("dtype.hasobject"), holders)))
        if not kinds <= {list, tuple}:
            holders = list(map(_items, holders))
        has_dicts |= any(issubclass(kind, dict) for kind in kinds)
        levels += 1
    return Nesting(levels, has_dicts)


def check_nesting(values: Any) -> None:
    """For a column of Python values."""
    if isinstance(next(iter(values), None), str | bytes):  # Arrow then looks no further.
        return
    if nesting_of(values, MAX_NESTING + 1).levels > MAX_NESTING + 1:
        raise ValueError(f"Lists and dicts are nested more than {MAX_NESTING} deep, the limit.")


def _items(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.ravel() if container.dtype == object else ()
    return container.values() if isinstance(container, dict) else container
