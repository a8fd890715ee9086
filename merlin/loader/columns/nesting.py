"""How deeply Python values are nested. Arrow follows them by recursion, and can crash on it."""

from itertools import chain, compress
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

MAX_NESTING = 32
_CONTAINERS = (list, tuple, set, frozenset, dict, np.ndarray)


class Nesting(NamedTuple):
    levels: int
    has_dicts: bool
    innermost: set[type]  # The types there but None's, if all above are lists, tuples or None.

    @property
    def arrow_type(self) -> pa.DataType | None:
        """That of plain numbers. Given it, Arrow need not go through them once more to find it."""
        if self.innermost not in ({int}, {float}):  # Among integers, pandas' NaN is only a null.
            return None
        kind = pa.float64() if float in self.innermost else pa.int64()
        for _ in range(self.levels - 1):
            kind = pa.list_(kind)
        return kind


def nesting_of(values: Any, most: int) -> Nesting:
    """That of a sequence, which is one level itself. Nothing below `most` levels is looked at."""
    holders, levels, has_dicts, is_even = [values], 1, False, True
    while levels <= most:
        found = set(map(type, holders[0] if len(holders) == 1 else chain.from_iterable(holders)))
        if not (kinds := {kind for kind in found if issubclass(kind, _CONTAINERS)}):
            return Nesting(levels, has_dicts, found - {NoneType} if is_even else set())
        is_even &= found <= {list, tuple, NoneType}
        # A list that holds itself twice would double at each level.
        holders = list(
            chain.from_iterable(dict(zip(map(id, holders), holders, strict=True)).values())
        )
        if kinds != found:
            holders = list(compress(holders, map(kinds.__contains__, map(type, holders))))
        if kinds == {np.ndarray}:
            holders = list(compress(holders, map(attrgetter("dtype.hasobject"), holders)))
        if not kinds <= {list, tuple}:
            holders = list(map(dict.values if kinds == {dict} else _items, holders))
        has_dicts |= any(issubclass(kind, dict) for kind in kinds)
        levels += 1
    return Nesting(levels, has_dicts, set())


def check_nesting(values: Any) -> Nesting:
    """For a column of Python values."""
    if isinstance(first := next(iter(values), None), str | bytes):  # Arrow then looks no further.
        return Nesting(1, False, {type(first)})
    if (nesting := nesting_of(values, MAX_NESTING + 1)).levels > MAX_NESTING + 1:
        raise ValueError(f"Lists and dicts are nested more than {MAX_NESTING} deep, the limit.")
    return nesting


def _items(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.ravel() if container.dtype == object else ()
    return container.values() if isinstance(container, dict) else container
