"""How many rows a request has, and its columns with that many.

A request is *plain* if its columns are equally long and it sends no nulls by `name__valid`. Then
nothing is to be repeated. A graph of many columns asks that once, and saves a node for each input.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from merlin.loader.export.array_api import abs
from merlin.loader.export.checks import after, check
from merlin.loader.export.shaping import concat, expand, length, reduced, reshape
from merlin.loader.export.tensor import Tensor, constant, where

WIDE = 12
"""With fewer columns, the question takes longer than the nodes that it saves."""


class Rows:
    """All inputs are noted in `counts` and `masks` before anything is asked."""

    def __init__(self) -> None:
        self.counts: dict[str, Tensor] = {}  # By input.
        self.masks: list[Tensor] = []  # The inputs `name__valid` of columns of single values.

    @cached_property
    def sources(self) -> frozenset[str]:
        return frozenset(self.counts)

    @cached_property
    def count(self) -> Tensor:
        """Those of the answer."""
        return self._unless_plain(self._first, self._count)

    def of(self, sources: frozenset[str]) -> Tensor:
        """Those that some of the inputs have together."""
        return self.count if sources == self.sources else self._common(sources)

    def are_masks(self, vectors: Sequence[Tensor]) -> bool:
        return {each.key for each in vectors} <= {each.key for each in self.masks}

    def matrix(self, vectors: Sequence[Tensor]) -> Tensor:
        """`(len(vectors), count)`. If they `are_masks`, it may have one column instead."""
        general = _repeated(vectors, self._count)
        if self.are_masks(vectors):
            valid = constant(np.ones((len(vectors), 1), bool))
            # A request that is not plain most often has one user, and no nulls either.
            return self._unless_plain(valid, self._unless_all(self.masks, valid, general))
        if all(each.op == "Input" and not self.are_masks([each]) for each in vectors):
            return self._unless_plain(reshape(concat(vectors), len(vectors), -1), general)
        return _repeated(vectors, self.count)

    def checks(self) -> Iterator[Tensor]:
        if self.masks:  # With any other number of rows, a wrong one cannot be broadcast.
            is_wrong = (self._count == 1) & (length(concat(self.masks)) != len(self.masks))
            general = check(is_wrong, "An input name__valid must be as long as its column.")
            yield self._unless_plain(constant([], bool), general)

    @cached_property
    def _count(self) -> Tensor:
        return self._common(self.sources)

    @property
    def _first(self) -> Tensor:
        return next(iter(self.counts.values()))

    def _counts(self, sources: frozenset[str]) -> Tensor:
        return concat([self.counts[name] for name in sorted(sources)])

    def _common(self, sources: frozenset[str]) -> Tensor:
        counts = self._counts(sources)
        if len(sources) == 1:
            return counts
        # A single row goes with any number, even with none.
        rows = abs(reduced("Max", many := where(counts == 1, -1, counts), 0))
        message = "The columns of a request must have the same number of rows, or one."
        return after(rows, [check((many >= 0) & (many != rows), message)])

    def _unless_plain(self, plain: Tensor, general: Tensor) -> Tensor:
        are_equal = self._counts(self.sources) == self._first
        return self._unless_all([are_equal, *self.masks], plain, general)

    def _unless_all(self, flags: Sequence[Tensor], quick: Tensor, general: Tensor) -> Tensor:
        """`quick` if all `flags` are true, and the masks among them are as short as by default."""
        if len(self.counts) < WIDE:
            return general
        count = sum(each.shape[0] or 1 for each in flags)
        # A single false makes the sum too large.
        are_true = reduced("Sum", where(concat(flags), 1, count + 1), 0) == count
        return Tensor("If", [are_true, quick, general], general.dtype, general.shape)


def _repeated(vectors: Sequence[Tensor], rows: Tensor) -> Tensor:
    return reshape(concat([expand(each, rows) for each in vectors]), len(vectors), rows)
