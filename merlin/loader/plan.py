"""Which rows go to which rank and step: arithmetic on row counts, with no I/O and no threads.

A saved state is a position in this plan. Any change to a result here is a new state format.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from merlin.loader.kernels.hashing import hash_integers, permutation
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.mixing import mix_places

MAX_WINDOW_PIECES = 4096
"""Beyond this, more pieces cost more to track than they add to a shuffle."""
WINDOW_RUNS = 16
"""A window of sorted data mixes well if it draws on this many places in it."""
UNUSED = 2**32 - 1
"""The place of a row that is read with a window's, and is not one of them."""
_ENOUGH_GROUPS, _ENOUGH_SAMPLES = 14, 8
_PAGE_ROWS = 20_000
"""Where the common writers of Parquet end a page."""


def derive_key(*parts: int | str) -> int:
    """64 bits from a tuple. Sums would give seed 1, epoch 0 the order of seed 0, epoch 1."""
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def group_order(count: int, key: int) -> list[int]:
    """`range(count)` in an order of which every short run samples the whole range evenly.

    The range is halved, and the halves take turns; each orders its own groups likewise. A coin
    decides which half begins, and that one is the larger. For a power of two this is a randomised
    bit reversal; unlike one that skips unused numbers, it is as even for any other count.
    """
    turns = np.arange(count, dtype=np.int64)
    starts, sizes = np.zeros(count, np.int64), np.full(count, count, np.int64)
    for depth in range(max(count - 1, 0).bit_length()):
        path = (turns & ((1 << depth) - 1)) | (1 << depth)
        coins = hash_integers(path.astype(np.uint64) ^ np.uint64(key)).view(np.int64)
        goes_second = (turns >> depth) & 1
        halves = (sizes + 1 - goes_second) // 2
        starts += ((coins ^ goes_second) & 1) * (sizes - halves)
        sizes = halves
    order: list[int] = starts.tolist()
    return order


def row_order(rows: int, key: int, run: int) -> HostArray:
    """The permutation of one run's rows that its pieces are ranges of."""
    return permutation(rows, derive_key(key, "group", run))


class Run(NamedTuple):
    """Rows `start:stop` of a group as it is stored: all of it, unless it is too large to mix."""

    group: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Piece(NamedTuple):
    """Rows `start:stop` of a run, in the order that the epoch gives the run's rows."""

    run: int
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
    """Stretches of whole pieces of about equal size, so that the last is no poorer a mix."""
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


@dataclass(frozen=True)
class Deal:
    """Shares `rows` among ranks so that all take the same number of steps."""

    rows: int
    world_size: int
    batch_size: int
    drop_last: bool

    @cached_property
    def steps(self) -> int:
        per_step = self.world_size * self.batch_size
        return self.rows // per_step if self.drop_last else -(-self.rows // per_step)

    def first_row(self, rank: int) -> int:
        """Where a rank's contiguous share starts. That of `world_size` starts the dropped rows."""
        dealt = self.steps * self.world_size * self.batch_size if self.drop_last else self.rows
        each, spare = divmod(dealt, self.world_size)
        return rank * each + min(rank, spare)

    def quota(self, rank: int) -> int:
        return self.first_row(rank + 1) - self.first_row(rank)

    def given(self, rank: int, step: int) -> int:
        """The rows that a rank has given after `step` steps.

        Batches are full, except that a row is held back for the last step if there is one to spare.
        """
        quota = self.quota(rank)
        return min(step * self.batch_size, max(quota - (self.steps - step), min(step, quota)))


class Stage(NamedTuple):
    """Steps that were taken within one epoch on one topology."""

    world_size: int
    batch_size: int
    steps: int
    tokens: int = 0  # The budget of a batch, if it had one.


class Mix(NamedTuple):
    """A window of so many `rows`. `places` gives where in it each row of the pieces goes."""

    rows: int
    pieces: Sequence[Piece]
    places: Callable[[], HostArray]


class Share(Protocol):
    """What one rank gives in the rest of an epoch."""

    @property
    def steps(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def key(self) -> int:
        """The epoch's, from which all its random choices are derived."""

    @property
    def stage(self) -> int:
        """Steps count from 0 in each stage, so random draws need this to differ."""

    @property
    def pieces(self) -> list[Piece]: ...

    def given(self, step: int) -> int:
        """The rows that it has given after `step` steps."""

    def whole_steps(self, step: int, stop: int) -> int:
        """How many steps from `step` on can be cut as one from the rows before `stop`."""

    def sizes(self, steps: range) -> list[int]:
        """The rows of each of some steps that can be cut as one."""

    def mixes(self) -> Iterator[Mix]:
        """Its windows, if the rows are shuffled."""


@dataclass(frozen=True)
class RankShare:
    """The `Share` of a loader with batches of one size, and the deal that it comes from."""

    plan: "Plan"
    deal: Deal
    rank: int
    pieces: list[Piece]
    key: int
    stage: int

    @property
    def steps(self) -> int:
        return self.deal.steps

    def given(self, step: int) -> int:
        return self.deal.given(self.rank, step)

    def whole_steps(self, step: int, stop: int) -> int:
        return (min(stop, self.given(self.steps - 1)) - self.given(step)) // self.deal.batch_size

    def sizes(self, steps: range) -> list[int]:
        return [self.given(steps[0] + 1) - self.given(steps[0])] * len(steps)

    def mixes(self) -> Iterator[Mix]:
        start, blocks = 0, (self.deal.batch_size, self.given(self.steps - 1), self.plan.block_rows)
        for window in self.plan.windows(self.pieces):
            sizes = [piece.rows for piece in window]
            yield Mix(sum(sizes), window, partial(mix_places, sizes, start, *blocks))
            start += sum(sizes)


def _cuts(rows: int, run_rows: int) -> list[int]:
    """Into about equal runs. A cut between two pages spares decoding one of them twice."""
    count = -(-rows // run_rows)
    even = [rows * cut // count for cut in range(count)]
    paged = [*((at + _PAGE_ROWS // 2) // _PAGE_ROWS * _PAGE_ROWS for at in even), rows]
    longest = run_rows * WINDOW_RUNS // _ENOUGH_GROUPS
    is_fine = all(0 < stop - start <= longest for start, stop in pairwise(paged))
    return paged if is_fine else [*even, rows]


@dataclass(frozen=True)
class Plan:
    """Everything that decides the order of rows, apart from the epoch and the topology."""

    group_rows: Sequence[int]
    shuffle: bool
    drop_last: bool
    window_rows: int
    parts_per_chunk: int = 1
    cuts_groups: bool = True  # Not for a state of version 1.
    groups_are_samples: bool = False  # Of the keys, as in a sorted log, so that fewer mix as well.

    @cached_property
    def held_rows(self) -> int:
        """The size of a window of runs. `parts_per_chunk` makes room for that many whole groups."""
        largest = sorted(self.group_rows)[-self.parts_per_chunk :]
        return max(self.window_rows, sum(largest) if self.parts_per_chunk > 1 else 0)

    @cached_property
    def run_rows(self) -> int | None:
        """About the most rows in a run, or None if every group is one run."""
        total = sum(self.group_rows)
        if not (self.shuffle and self.cuts_groups and total > self.held_rows):
            return None
        mixed = total // -(-total // self.held_rows)  # Windows are about equal, and so not full.
        groups = max(mixed // max(self.group_rows), self.parts_per_chunk)
        enough = _ENOUGH_SAMPLES if self.groups_are_samples else _ENOUGH_GROUPS
        return max(1, mixed // WINDOW_RUNS) if groups < enough else None

    @property
    def block_rows(self) -> int:
        """So many rows of a batch draw on every piece. Runs are many, and each must still fill
        whole cache lines of a block, or mixing would write every line several times."""
        return 1024 if self.run_rows else 256

    @cached_property
    def runs(self) -> list[Run]:
        """All the rows in their order."""
        return self.runs_by_rows()

    def runs_by_rows(self) -> list[Run]:
        """The runs of one group are about equal."""
        runs = []
        for group, rows in enumerate(self.group_rows):
            if self.run_rows is None or rows <= self.run_rows:
                runs.append(Run(group, 0, rows))
                continue
            cuts = _cuts(rows, self.run_rows)
            runs += (Run(group, start, stop) for start, stop in pairwise(cuts))
        return runs

    def is_cut(self, run: Run) -> bool:
        return run.rows < self.group_rows[run.group]

    def steps(self, world_size: int, batch_size: int) -> int:
        """Those of a whole epoch."""
        return Deal(sum(self.group_rows), world_size, batch_size, self.drop_last).steps

    def stage(self, world_size: int, batch_size: int, steps: int) -> Stage:
        return Stage(world_size, batch_size, steps)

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
        return RankShare(self, deal, rank, pieces, key, len(earlier))

    def windows(self, pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
        """The windows in which a rank mixes its pieces."""
        if self.run_rows:
            return split_windows(pieces, self.held_rows, 1)
        return split_windows(pieces, self.window_rows, self.parts_per_chunk)

    def _whole_epoch(self, key: int) -> list[Piece]:
        whole = [Piece(run, 0, stop - at) for run, (_, at, stop) in enumerate(self.runs) if stop]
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
