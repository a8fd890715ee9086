"""Which rows go to which rank and step, if batches have a budget of tokens.

Every epoch has the same sections, and so the same number of batches. It lays them end to end in an
order of its own, and each rank takes an equal stretch of their batches. A resize cuts what is left
of each section anew.

A saved state is a position in this plan. Any change to a result here is a new state format.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice, pairwise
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

    def sizes(self, steps: range) -> list[int]:
        sizes: list[int] = np.diff(self._own[0][steps[0] : steps[-1] + 2]).tolist()
        return sizes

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
        return sorted(chain.from_iterable(self._windows)) if self.shuffle else self.runs_by_rows()

    @cached_property
    def _windows(self) -> list[list[Run]]:
        """Where the long lists lie together, runs are cut again, so that every window gets some."""
        count = -(-sum(self.group_rows) // self.held_rows)
        tokens = max(1, self.budget.total // max(1, count * WINDOW_RUNS))
        runs = [run for run in self.runs_by_rows() if run.rows]
        parts = [self._by_tokens(run, tokens) if count > 1 else [run] for run in runs]
        takers = iter(self._takers(list(chain.from_iterable(parts)), count))
        windows: list[list[Run]] = [[] for _ in range(count)]
        for own in parts:
            # They are about equal. So a window takes neighbours, which it can read as one.
            at = 0
            for window, taken in Counter(islice(takers, len(own))).items():
                windows[window].append(own[at]._replace(stop=own[at + taken - 1].stop))
                at += taken
        return [window for window in windows if window]

    def _by_tokens(self, run: Run, tokens: int) -> list[Run]:
        counts = self.budget.counts(*run)
        if (total := int(counts.sum())) <= 2 * tokens:
            return [run]
        parts = total // tokens
        inner = np.searchsorted(np.cumsum(counts), np.arange(1, parts) * (total // parts))
        cuts = run.start + np.union1d(inner, [0, run.rows])
        return [Run(run.group, start, stop) for start, stop in pairwise(cuts.tolist())]

    def _takers(self, runs: list[Run], windows: int) -> list[int]:
        """Each run's window. Those are equal in the sum of their shares of the rows and tokens."""
        rows, tokens = sum(self.group_rows), max(1, self.budget.total)
        takers, before, total = [0] * len(runs), 0, rows * (tokens + self.budget.total)
        for at in group_order(len(runs), derive_key("windows")):
            weight = runs[at].rows * tokens + int(self.budget.counts(*runs[at]).sum()) * rows
            takers[at] = (before + weight // 2) * windows // total
            before += weight
        return takers

    @cached_property
    def _sections(self) -> list[Section]:
        pieces = {run: Piece(at, 0, run.rows) for at, run in enumerate(self.runs) if run.rows}
        measure = partial(_lengths, self.budget, self.runs)
        if self.shuffle:
            return [MixedSection([pieces[run] for run in runs], measure) for runs in self._windows]
        line = Line(list(pieces.values()))
        count = -(-line.rows // _ORDERED_ROWS)
        cuts = [line.rows * at // count for at in range(count)] + [line.rows]
        return [OrderedSection(line.cut(*span), measure) for span in pairwise(cuts)]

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
