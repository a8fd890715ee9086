"""Lists that overlap, held as one pool of items until a batch is cut from them."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from merlin.loader.columns.backends.host import Parts
from merlin.loader.columns.column import Column, ListColumn
from merlin.loader.kernels.gather import PART_SHIFT
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pad import Pad


class Spans(ListColumn):
    """Row `i` is `values[offsets[2 * i]:offsets[2 * i + 1]]`.

    That is not how a column's offsets go, so these pass only from a reader to a window.
    """

    __slots__ = ()

    @classmethod
    def over(cls, lists: Column, starts: HostArray, stops: HostArray) -> Self:
        """Stretches of all the items that `lists` has."""
        return cls.unchecked(lists.stored, lists.valid, np.stack([starts, stops], axis=1).ravel())

    def __len__(self) -> int:
        return len(self._offsets) // 2

    def compacted(self, rows: HostArray) -> Column:
        """These rows, as ordinary lists if those are smaller than the pool."""
        starts, stops = self._offsets[2 * rows], self._offsets[2 * rows + 1]
        if (stops - starts).sum() < self._data.shape[0]:
            return _SpanParts([self]).take(rows)
        return self.over(self, starts, stops)


def parts_of(columns: Sequence[Column]) -> Parts:
    """For a column's parts of which any may be `Spans`."""
    has_spans = any(isinstance(column, Spans) for column in columns)
    return _SpanParts(columns) if has_spans else Parts(columns)


class _SpanParts(Parts):
    """The kernels read a list's two bounds side by side, so they need only every other pick."""

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__(
            [
                one
                if isinstance(one, Spans)
                else Spans.over(one, one.offsets[:-1], one.offsets[1:])
                for one in columns
            ]
        )

    def take(self, picks: HostArray) -> Column:
        return super().take(_doubled(picks))

    def take_padded(self, picks: HostArray, pad: Pad) -> Column:
        return self.take(picks) if self._valid else super().take_padded(_doubled(picks), pad)


def _doubled(picks: HostArray) -> HostArray:
    positions: HostArray = picks & ((1 << PART_SHIFT) - 1)
    return picks + positions
