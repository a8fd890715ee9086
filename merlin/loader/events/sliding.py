"""Sums and choices over the windows `firsts[i]:stops[i]` of sorted events.

Neither end moves back, from row to row or from call to call. Only a few groups of events are held
at a time, so a window can be larger than memory.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import numpy_dtype
from merlin.loader.arrow.nested import safe_to_take
from merlin.loader.events.cached_rows import bits_of
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.kernels.windows import ENTERED, LEFT, running_sum, slide_best, slide_sum
from merlin.loader.sources.views.keys import in_order

HELD_GROUPS = 6
"""Where a group of rows starts and stops, its windows mostly lie in this many."""


class Values:
    """One value of type `kind` for each event. `read(group)` gives those from `starts[group]`."""

    def __init__(
        self, read: Callable[[int], pa.Array], kind: pa.DataType, starts: HostArray
    ) -> None:
        self.read, self.kind, self.starts = lru_cache(HELD_GROUPS)(read), kind, starts
        self.widened = lru_cache(HELD_GROUPS)(partial(_widened, self.read, starts))

    def group_of(self, positions: HostArray) -> HostArray:
        """For rising positions."""
        cuts = np.searchsorted(positions, self.starts[1:-1])
        return np.repeat(np.arange(len(cuts) + 1), np.diff(cuts, prepend=0, append=len(positions)))

    def take(self, positions: HostArray) -> pa.Array:
        """The values at rising `positions`, and a null for each -1 among them."""
        is_found = positions >= 0
        found, parts = positions[is_found], [pa.nulls(0, self.kind)]
        for group, run in _runs(self.group_of(found)):
            parts.append(safe_to_take(self.read(group)).take(found[run] - self.starts[group]))
        values = pa.concat_arrays(parts)
        if len(found) == len(positions):
            return values
        return values.take(pa.array(np.cumsum(is_found) - 1, mask=~is_found))


class Totals(NamedTuple):
    """Of each window's values that are not null. Only integers have a `wrapped` sum, in int64."""

    counts: HostArray
    rounded: HostArray
    wrapped: HostArray


class Sums:
    """Gives the `Totals` of windows. Values that are no numbers are only counted."""

    def __init__(self, values: Values) -> None:
        self._values, self._state = values, running_sum()

    def __call__(self, firsts: HostArray, stops: HostArray) -> Totals:
        shape, state, row = firsts.shape, self._state, 0
        out = empty(shape, np.int64), empty(shape, np.float64), empty(shape, np.int64)
        leaving = entering = np.empty(0, np.int64), np.empty(0, bool), 0
        is_float = bool(pa.types.is_floating(self._values.kind))
        while True:
            row = slide_sum(firsts, stops, row, entering, leaving, is_float, state, out)
            if row == len(firsts):
                return Totals(*out)
            groups = self._values.starts[1:-1].searchsorted(state[[LEFT, ENTERED]], "right")
            leaving, entering = map(self._values.widened, groups.tolist())


def _widened(
    read: Callable[[int], pa.Array], starts: HostArray, group: int
) -> tuple[HostArray, HostArray, int]:
    """A group as `slide_sum` takes it."""
    numbers = _numbers(array := read(group))
    wide = numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64)
    return wide.view(np.int64), _valid(array), int(starts[group])


class Choices:
    """Gives each window's "min", "max" or "last" value. NaN is least and greatest only if alone.

    A window is the end of one group, whole groups, and the start of another. Of the whole groups
    only their own best is kept.
    """

    def __init__(self, values: Values, function: str) -> None:
        self._values = values
        self._ranks = lru_cache(HELD_GROUPS)(partial(_ranks_of, values, function))
        groups = len(values.starts) - 1
        self._whole, self._summed_up = _Best(groups), 0

    def __call__(self, firsts: HostArray, stops: HostArray) -> pa.Array:
        best, rows = _Best(len(firsts)), np.flatnonzero(firsts < stops)
        heads, tails = self._values.group_of(firsts[rows]), self._values.group_of(stops[rows] - 1)
        self._offer_within(heads, rows, firsts, stops, best)
        crosses = heads < tails
        self._offer_between(heads[crosses] + 1, tails[crosses], rows[crosses], best)
        self._offer_within(tails[crosses], rows[crosses], firsts, stops, best)
        return self._values.take(best.positions)

    def _offer_within(
        self, groups: HostArray, rows: HostArray, firsts: HostArray, stops: HostArray, best: "_Best"
    ) -> None:
        """Offer each of `rows` the best of its window that lies in its one of `groups`."""
        for group, run in _runs(groups):
            (ranks, valid), start, own = self._ranks(group), self._values.starts[group], rows[run]
            own, found = _slide_best(ranks, valid, firsts[own] - start, stops[own] - start, own)
            best.offer(own, found + start, ranks[found])

    def _offer_between(
        self, firsts: HostArray, stops: HostArray, rows: HostArray, best: "_Best"
    ) -> None:
        """Offer each of `rows` the best of the whole groups `firsts[i]:stops[i]`."""
        if not (has_any := firsts < stops).any():
            return
        whole, starts = self._whole, self._values.starts
        groups = np.arange(max(self._summed_up, firsts[has_any][0]), stops[has_any][-1])
        self._offer_within(groups, groups, starts[:-1], starts[1:], whole)
        self._summed_up = stops[has_any][-1]
        rows, found = _slide_best(whole.ranks, whole.positions >= 0, firsts, stops, rows)
        best.offer(rows, whole.positions[found], whole.ranks[found])


def _ranks_of(values: Values, function: str, group: int) -> tuple[HostArray, HostArray]:
    """Of equal ranks the last wins."""
    array = values.read(group)
    if function == "last":
        return np.zeros(len(array), np.uint64), _valid(array)
    numbers = _numbers(array)
    is_float = numbers.dtype.kind == "f"
    ranks = in_order(numbers.astype(np.float64) + 0.0 if is_float else numbers)
    ranks = ~ranks if function == "min" else ranks.copy()
    if is_float:
        ranks[np.isnan(numbers)] = 0
    return ranks, _valid(array)


class _Best:
    """For each of some windows, the position and rank of the best event so far."""

    def __init__(self, count: int) -> None:
        self.positions, self.ranks = np.full(count, -1), np.zeros(count, np.uint64)

    def offer(self, windows: HostArray, positions: HostArray, ranks: HostArray) -> None:
        """These events are later than all that were offered to the same windows before."""
        wins = ranks >= self.ranks[windows]
        self.positions[windows[wins]], self.ranks[windows[wins]] = positions[wins], ranks[wins]


def _slide_best(
    ranks: HostArray, valid: HostArray, firsts: HostArray, stops: HostArray, rows: HostArray
) -> tuple[HostArray, HostArray]:
    """Those of `rows` whose window holds a valid rank, and the position of the best."""
    slide_best(ranks, valid, firsts, stops, found := np.empty(len(rows), np.int64))
    return rows[found >= 0], found[found >= 0]


def _runs(groups: HostArray) -> Iterator[tuple[int, slice]]:
    bounds = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(groups)]
    return ((int(groups[start]), slice(start, stop)) for start, stop in pairwise(bounds) if stop)


def _valid(array: pa.Array) -> HostArray:
    if not array.null_count:
        return np.ones(len(array), bool)
    return np.array(array.is_valid().to_numpy(zero_copy_only=False))


def _numbers(array: pa.Array) -> HostArray:
    """A null may hold anything, and what is neither a number nor a time is 0."""
    kind = array.type
    if kind == pa.bool_():
        return bits_of(array.cast(pa.uint8()))
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return bits_of(array).view(numpy_dtype(kind))
    if pa.types.is_temporal(kind):
        return bits_of(array).view(f"i{kind.byte_width}")
    return np.zeros(len(array), np.int64)
