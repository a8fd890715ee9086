"""Which rows go to which rank and step, if batches have a budget of tokens.

Every epoch has the same sections, and so the same number of batches. It lays them end to end in an
order of its own, and each rank takes an equal stretch of their batches. A resize cuts what is left
of each section anew.

A saved state is a position in this plan. Any change to a result here is a new state format.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from merlin.loader.kernels.memory import HostArray
from merlin.loader.pipeline.sections import Cut, Limits, MixedSection, OrderedSection, Section
from merlin.loader.pipeline.tokens import TokenBudget
from merlin.loader.plan import (
    WINDOW_RUNS,
    Line,
    Mix,
    Piece,
    Plan,
    Run,
    Stage,
    derive_key,
    group_order,
)

_ORDERED_ROWS = 1 << 20


class _Stretch(NamedTuple):
    """The mixed rows `start:stop` of a section."""

    section: Section
    cut: Cut
    start: int
    stop: int


@dataclass(frozen=True)
class PackedShare:
    """One rank's `Share`: `steps` batches, from the `rank`th stretch of all the sections' on."""

    cuts: Sequence[tuple[Section, Cut]]
    steps: int
    rank: int
    key: int
    stage: int

    def given(self, step: int) -> int:
        return int(self._own[0][step])

    def bounds(self, steps: range) -> list[int]:
        rows = self._own[0][steps[0] : steps[-1] + 2]
        bounds: list[int] = (rows - rows[0]).tolist()
        return bounds

    def whole_steps(self, step: int, stop: int) -> int:
        return bisect_right(self._own[0].data, stop) - 1 - step

    @property
    def pieces(self) -> list[Piece]:
        cut = (Line(each.section.pieces).cut(each.start, each.stop) for each in self._own[1])
        return [piece for pieces in cut for piece in pieces]

    def mixes(self) -> Iterator[Mix]:
        for section, cut, start, stop in self._own[1]:
            assert isinstance(section, MixedSection)
            yield Mix(stop - start, section.pieces, partial(section.places, cut, start, stop))

    @cached_property
    def _own(self) -> tuple[HostArray, list[_Stretch]]:
        """The rows that it has given after each step, and where they are."""
        sizes, stretches, first = [np.zeros(1, np.int64)], [], self.rank * self.steps
        for section, cut in self.cuts:
            start, stop = max(first, 0), min(first + self.steps, cut.batches)
            first -= cut.batches
            if start < stop:
                bounds = section.bounds(cut)[start : stop + 1]
                sizes.append(np.diff(bounds))
                stretches.append(_Stretch(section, cut, int(bounds[0]), int(bounds[-1])))
        return np.cumsum(np.concatenate(sizes)), [one for one in stretches if one.start < one.stop]


@dataclass(frozen=True)
class PackedPlan(Plan):
    """`spare_rows` of each batch are kept for `pad_last`, whose filler needs a row to be in."""

    budget: TokenBudget = field(kw_only=True)
    spare_rows: int = field(default=0, kw_only=True)

    def steps(self, world_size: int, batch_size: int) -> int:
        return self._steps(self._sections, self.stage(world_size, batch_size, 0))

    def stage(self, world_size: int, batch_size: int, steps: int) -> Stage:
        return Stage(world_size, batch_size - self.spare_rows, steps, self.budget.tokens)

    def share(
        self, key: int, earlier: Sequence[Stage], world_size: int, batch_size: int, rank: int
    ) -> PackedShare:
        sections = self._sections
        if self.shuffle:
            sections = [
                sections[at] for at in group_order(len(sections), derive_key(key, "groups"))
            ]
        for number, stage in enumerate(earlier):
            sections = list(self._rest(sections, stage, derive_key(key, number)))
        now = self.stage(world_size, batch_size, 0)
        cuts = self._cuts(sections, now, derive_key(key, len(earlier)))
        return PackedShare(cuts, self._steps(sections, now), rank, key, len(earlier))

    @cached_property
    def runs(self) -> list[Run]:
        """Where the long lists lie together, runs are cut again, so that every window gets some."""
        runs = self.runs_by_rows()
        if not self.shuffle or self._windows < 2 or not self.budget.total:
            return runs
        tokens = max(1, self.budget.total // (self._windows * WINDOW_RUNS))
        return [part for run in runs for part in self._by_tokens(run, tokens)]

    @property
    def _windows(self) -> int:
        return -(-sum(self.group_rows) // self.held_rows)

    def _by_tokens(self, run: Run, tokens: int) -> list[Run]:
        counts = self.budget.counts(*run)
        if (total := int(counts.sum())) <= 2 * tokens:
            return [run]
        parts = total // tokens
        inner = np.searchsorted(np.cumsum(counts), np.arange(1, parts) * (total // parts))
        cuts = run.start + np.union1d(inner, [0, run.rows])
        return [Run(run.group, start, stop) for start, stop in pairwise(cuts.tolist())]

    @cached_property
    def _sections(self) -> list[Section]:
        pieces = [Piece(at, 0, run.rows) for at, run in enumerate(self.runs) if run.rows]
        measure, line = partial(_lengths, self.budget, self.runs), Line(pieces)
        if not self.shuffle or not pieces:
            count = -(-line.rows // _ORDERED_ROWS)
            cuts = [line.rows * at // count for at in range(count)] + [line.rows]
            return [OrderedSection(line.cut(*span), measure) for span in pairwise(cuts)]
        pieces = [pieces[at] for at in group_order(len(pieces), derive_key("windows"))]
        # Windows are equal in the sum of their shares of the rows and of the tokens.
        rows, tokens = line.rows, max(1, self.budget.total)
        weights = [one.rows * tokens + int(measure([one]).sum()) * rows for one in pieces]
        windows: list[list[Piece]] = [[] for _ in range(self._windows)]
        before, total = 0, sum(weights)
        for piece, weight in zip(pieces, weights, strict=True):
            windows[(before + weight // 2) * len(windows) // total].append(piece)
            before += weight
        return [MixedSection(sorted(window), measure) for window in windows if window]

    def _steps(self, sections: Sequence[Section], stage: Stage) -> int:
        batches = sum(section.fewest(_limits(stage)) for section in sections)
        return batches // stage.world_size if self.drop_last else -(-batches // stage.world_size)

    def _cuts(
        self, sections: Sequence[Section], stage: Stage, key: int
    ) -> list[tuple[Section, Cut]]:
        """Batches are added until all ranks have as many, where they thin the others out least."""
        limits, rows = _limits(stage), np.array([section.rows for section in sections])
        fewest = np.array([section.fewest(limits) for section in sections], np.int64)
        counts = fewest.copy()
        for _ in range(self._steps(sections, stage) * stage.world_size - fewest.sum()):
            counts[np.argmax(fewest / (counts + 1) + (counts < rows))] += 1
        return [
            (section, Cut(limits, count, derive_key(key, at)))
            for at, (section, count) in enumerate(zip(sections, counts.tolist(), strict=True))
        ]

    def _rest(self, sections: Sequence[Section], stage: Stage, key: int) -> Iterator[Section]:
        steps, first = max(1, self._steps(sections, stage)), 0
        for section, cut in self._cuts(sections, stage, key):
            ranks, step = np.divmod(np.arange(first, first := first + cut.batches), steps)
            is_left = (step >= stage.steps) | (ranks >= stage.world_size)
            if is_left.all():
                yield section
            elif is_left.any() and np.diff(section.bounds(cut))[is_left].any():
                yield section.rest(cut, is_left)


def _limits(stage: Stage) -> Limits:
    return Limits(stage.batch_size, stage.tokens)


def _lengths(budget: TokenBudget, runs: Sequence[Run], pieces: Sequence[Piece]) -> HostArray:
    spans = ((runs[run], start, stop) for run, start, stop in pieces)
    return np.concatenate(
        [
            budget.counts(run.group, run.start + start, run.start + stop)
            for run, start, stop in spans
        ]
    )
