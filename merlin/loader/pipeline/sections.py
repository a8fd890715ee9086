"""Sections: the rows that a loader with `max_tokens` cuts into batches together.

How many batches a section needs depends on its rows' lengths alone, and never on the epoch.
A saved state is a position among these batches, so any change to a result is a new state format.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from merlin.loader.kernels.batching import deal_rows, place_rows
from merlin.loader.kernels.hashing import permutation
from merlin.loader.kernels.memory import HostArray
from merlin.loader.plan import UNUSED, Line, Piece, derive_key

_IGNORED_BITS = 18
"""Of a length as a float32. That leaves 32 kinds to each doubling, and wastes 1% of a batch."""

Measure = Callable[[Sequence[Piece]], HostArray]
"""Gives the length of each row of some pieces."""


class Limits(NamedTuple):
    rows: int
    tokens: int


class Section(ABC):
    """`pieces` count their runs' rows as they are stored."""

    def __init__(self, pieces: Sequence[Piece], measure: Measure) -> None:
        self.pieces, self._measure = pieces, measure
        self.rows = sum(piece.rows for piece in pieces)
        self._fewest: dict[Limits, int] = {}

    def fewest(self, limits: Limits) -> int:
        """The batches that it needs. It can be cut into any greater number too."""
        if limits not in self._fewest:
            self._fewest[limits] = self._count(limits)
        return self._fewest[limits]

    @abstractmethod
    def bounds(self, cut: "Cut") -> HostArray:
        """The row at which each batch starts, and then the end."""

    @abstractmethod
    def rest(self, cut: "Cut", is_left: HostArray) -> "Section":
        """The rows of the batches that are left."""

    @abstractmethod
    def _count(self, limits: Limits) -> int: ...


class Cut(NamedTuple):
    """One way to cut a section. `key` is for its random choices."""

    limits: Limits
    batches: int
    key: int


class OrderedSection(Section):
    """Each batch takes the next rows for as long as they fit."""

    def bounds(self, cut: Cut) -> HostArray:
        return _split(self._greedy(cut.limits), cut.batches)

    def rest(self, cut: Cut, is_left: HostArray) -> Section:
        edges = self.bounds(cut)[np.flatnonzero(np.diff(is_left, prepend=False, append=False))]
        line, spans = Line(self.pieces), edges.reshape(-1, 2).tolist()
        return OrderedSection([one for span in spans for one in line.cut(*span)], self._measure)

    def _count(self, limits: Limits) -> int:
        return len(self._greedy(limits)) - 1

    def _greedy(self, limits: Limits) -> HostArray:
        before = np.zeros(self.rows + 1, np.int64)
        np.cumsum(self._measure(self.pieces), out=before[1:])
        sums, bounds = before.data, [0]
        while (start := bounds[-1]) < self.rows:
            end = min(start + limits.rows, self.rows) + 1
            bounds.append(bisect_right(sums, sums[start] + limits.tokens, start, end) - 1)
        return np.array(bounds)


class MixedSection(Section):
    """A window. Its rows go, the longest first, each to the batch that has the fewest items.

    That gives all batches about the same items, rows and spread of lengths. Rows of nearly one
    length are of one *kind*, and count as its longest. So a shuffle may swap them at will.
    `kept` has a bit for each row of the pieces, if only some are in the section.
    """

    def __init__(
        self, pieces: Sequence[Piece], measure: Measure, kept: HostArray | None = None
    ) -> None:
        super().__init__(pieces, measure)
        self._kept, self._all_rows = kept, self.rows
        rows_by_length = np.bincount(self._lengths())
        lengths = np.flatnonzero(rows_by_length)[::-1]
        firsts = np.flatnonzero(np.diff(_rounded(lengths), prepend=-1))
        self._longest = lengths[firsts]  # Of each kind, falling.
        self._counts = np.add.reduceat(rows_by_length[lengths], firsts)
        self.rows = int(self._counts.sum())

    def bounds(self, cut: Cut) -> HostArray:
        _, sizes = self._deal(cut)
        order = permutation(len(sizes), derive_key(cut.key, "batches"))
        return _split(np.append(0, np.cumsum(sizes[order])), cut.batches)

    def places(self, cut: Cut, start: int, stop: int) -> HostArray:
        """For each row of the pieces, its place among the mixed rows `start:stop`, or `UNUSED`."""
        chosen, sizes = self._deal(cut)
        order = permutation(len(sizes), derive_key(cut.key, "batches"))
        starts = np.empty_like(sizes)
        starts[order] = np.cumsum(sizes[order]) - sizes[order]
        lengths = np.arange(self._longest[0] + 1)
        kinds = np.searchsorted(-self._longest, -lengths, "right").astype(np.uint16) - np.uint16(1)
        key = derive_key(cut.key, "rows")
        places = place_rows(self._lengths(), kinds, self._counts, chosen, starts, key)
        if stop - start < self.rows:
            places -= np.uint32(start)  # Those before it wrap around.
            places[places >= stop - start] = UNUSED
        if self._kept is None:
            return places
        spread = np.full(self._all_rows, UNUSED, np.uint32)
        spread[self._is_kept()] = places
        return spread

    def rest(self, cut: Cut, is_left: HostArray) -> Section:
        by_place = np.append(np.repeat(is_left, np.diff(self.bounds(cut))), False)
        kept = by_place[np.minimum(self.places(cut, 0, self.rows), self.rows)]
        return MixedSection(self.pieces, self._measure, np.packbits(kept))

    def _count(self, limits: Limits) -> int:
        tokens = int(self._longest @ self._counts)
        batches = max(-(-self.rows // limits.rows), -(-tokens // limits.tokens))
        while not deal_rows(self._longest, self._counts, batches, *limits):
            batches = min(batches + 1 + batches // 128, self.rows)
        return batches

    def _deal(self, cut: Cut) -> tuple[HostArray, HostArray]:
        """Nothing proves that more batches always fit too. If not, `bounds` splits some."""
        kinds, limits = (self._longest, self._counts), cut.limits
        dealt = deal_rows(*kinds, cut.batches, *limits)
        dealt = dealt or deal_rows(*kinds, self.fewest(limits), *limits)
        assert dealt
        return dealt

    def _lengths(self) -> HostArray:
        lengths = self._measure(self.pieces)
        return lengths if self._kept is None else lengths[self._is_kept()]

    def _is_kept(self) -> HostArray:
        assert self._kept is not None
        return np.unpackbits(self._kept, count=self._all_rows).view(bool)


def _rounded(lengths: HostArray) -> HostArray:
    return lengths.astype(np.float32).view(np.int32) >> _IGNORED_BITS


def _split(bounds: HostArray, batches: int) -> HostArray:
    """Halve the batch with the most rows, the later among equals, until there are so many."""
    while len(bounds) <= batches:
        at = len(bounds) - 1 - int(np.diff(bounds)[::-1].argmax())
        bounds = np.insert(bounds, at, (bounds[at - 1] + bounds[at] + 1) // 2)
    return bounds
