"""The plan of an epoch, or of what is left of one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from merlin.loader.plan.deal import Deal
from merlin.loader.plan.order import derive_key, group_order
from merlin.loader.plan.pieces import Line, Piece, after_mixing, split_windows


class Stage(NamedTuple):
    """Steps that were taken within one epoch on one topology."""

    world_size: int
    batch_size: int
    steps: int


@dataclass(frozen=True)
class Share:
    """One rank's pieces, in order, and the deal that they come from."""

    deal: Deal
    rank: int
    pieces: list[Piece]
    stage: int  # Steps count from 0 in each stage, so random draws need this to differ.

    def given(self, step: int) -> int:
        return self.deal.given(self.rank, step)


@dataclass(frozen=True)
class Plan:
    """Everything that decides the order of rows, apart from the epoch and the topology."""

    group_rows: Sequence[int]
    shuffle: bool
    drop_last: bool
    window_rows: int
    parts_per_chunk: int = 1

    def share(
        self, key: int, earlier: Sequence[Stage], world_size: int, batch_size: int, rank: int
    ) -> Share:
        """A rank's part of the rows that the `earlier` stages of the epoch `key` have left."""
        pieces = self._whole_epoch(key)
        for stage in earlier:
            pieces = list(self._left_after(Line(pieces), stage))
        line = Line(pieces)
        deal = Deal(line.rows, world_size, batch_size, self.drop_last)
        pieces = line.cut(deal.first_row(rank), deal.first_row(rank + 1))
        return Share(deal, rank, pieces, len(earlier))

    def windows(self, pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
        """The windows in which a rank mixes its pieces."""
        return split_windows(pieces, self.window_rows, self.parts_per_chunk)

    def _whole_epoch(self, key: int) -> list[Piece]:
        whole = [Piece(group, 0, rows) for group, rows in enumerate(self.group_rows) if rows]
        if not self.shuffle:
            return whole
        return [whole[index] for index in group_order(len(whole), derive_key(key, "groups"))]

    def _left_after(self, line: Line, stage: Stage) -> Iterator[Piece]:
        deal = Deal(line.rows, stage.world_size, stage.batch_size, self.drop_last)
        for rank in range(min(stage.world_size, line.rows)):
            start, stop = deal.first_row(rank), deal.first_row(rank + 1)
            given = deal.given(rank, stage.steps)
            if self.shuffle:
                yield from self._unmixed(line.cut(start, stop), given)
            else:
                yield from line.cut(start + given, stop)
        yield from line.cut(deal.first_row(stage.world_size), line.rows)

    def _unmixed(self, pieces: list[Piece], given: int) -> list[Piece]:
        """What is left of a rank's pieces once it has given some rows."""
        end = 0
        for window in self.windows(pieces):
            end, rows = end + len(window), sum(piece.rows for piece in window)
            if given < rows:
                return after_mixing(window, given) + pieces[end:]
            given -= rows
        return []
