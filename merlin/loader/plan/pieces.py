"""Pieces of row groups, and the windows that they are mixed in."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

MAX_WINDOW_PIECES = 4096
"""Beyond this, more pieces cost more to track than they add to a shuffle."""


class Piece(NamedTuple):
    """Rows `start:stop` of a group, in the order that the epoch gives the group's rows."""

    group: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Line:
    """Pieces laid end to end, from which any range of rows can be cut."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._starts = [0, *accumulate(stop - start for _, start, stop in pieces)]
        self.rows = self._starts[-1]

    def cut(self, start: int, stop: int) -> list[Piece]:
        if start >= stop:
            return []
        first, end = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
        pieces = list(self._pieces[first:end])
        pieces[0] = pieces[0]._replace(start=pieces[0].start + start - self._starts[first])
        pieces[-1] = pieces[-1]._replace(stop=pieces[-1].stop - (self._starts[end] - stop))
        return pieces


def split_windows(
    pieces: Sequence[Piece], window_rows: int, min_pieces: int
) -> Iterator[Sequence[Piece]]:
    """Runs of whole pieces of about equal size, so that the last is no poorer a mix."""
    left, first = sum(piece.rows for piece in pieces), 0
    while first < len(pieces):
        target = left // -(-left // window_rows)
        end, rows = first, 0
        while end < len(pieces) and (
            min(end - first, len(pieces) - end) < min_pieces
            or (rows + pieces[end].rows // 2 < target and end - first < MAX_WINDOW_PIECES)
        ):
            rows += pieces[end].rows
            end += 1
        yield pieces[first:end]
        left, first = left - rows, end


def after_mixing(window: Sequence[Piece], rows: int) -> list[Piece]:
    """What is left of a window's pieces once its first `rows` mixed rows have gone."""
    left, total = [], sum(piece.rows for piece in window)
    for piece in window:
        given = rows * piece.rows // total
        rows, total = rows - given, total - piece.rows
        if given < piece.rows:
            left.append(piece._replace(start=piece.start + given))
    return left
