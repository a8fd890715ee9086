"""Cuts windows into bundles of batches and transforms them, ahead of the caller."""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.filler import Filling
from merlin.loader.columns.flat import ROW_MASK
from merlin.loader.columns.leaves import owned
from merlin.loader.columns.rows import concatenate
from merlin.loader.kernels.pad import Pad
from merlin.loader.pipeline.batch_format import Bundle
from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.pipeline.feed import Feed, PendingWindow
from merlin.loader.pipeline.lookahead import Lookahead
from merlin.loader.pipeline.reporting import Stats
from merlin.loader.pipeline.workers import Task, Workers, close
from merlin.loader.plan import Share
from merlin.loader.program.evaluation import UnevenBatchesError

_APART_SECONDS = 0.02


def produce(
    config: LoaderConfig, share: Share, steps: range, stats: Stats
) -> Generator[Bundle, None, None]:
    """The bundles for `steps` of a rank's share. Closing the generator ends its threads."""
    # Two pools, so that the next batch never queues behind the next window.
    readers = Workers(max(config.num_threads, config.reader.concurrency), "read")
    transformers = Workers(config.num_threads, "transform")
    maker = _BundleMaker(config, share, stats, Lookahead(config))
    ahead: deque[tuple[range, list[PendingWindow], Task[Bundle]]] = deque()
    try:
        feed = Feed(config, share, share.given(steps.start), readers, stats)
        feed.reached(share.given(steps.start))
        divided = _divide(maker, steps, feed)

        def keep_ahead(count: int) -> None:
            ahead.extend(
                (some, windows, transformers.submit(partial(maker.make, some, windows)))
                for some, windows in islice(divided, max(0, count - len(ahead)))
            )

        while True:
            keep_ahead(maker.lookahead.bundles + 1)
            if not ahead:
                return
            end = share.given(ahead[0][0][-1] + 1)
            bundles = maker.collect(*ahead.popleft())
            keep_ahead(maker.lookahead.bundles)  # The first bundle has shown how large they are.
            yield from bundles
            feed.reached(end - 1)
    finally:
        close(transformers, readers)


def _divide(
    maker: "_BundleMaker", steps: range, feed: Feed
) -> Iterator[tuple[range, list[PendingWindow]]]:
    """Bundles of whole batches that lie in one window. Any other batch is one by itself."""
    share = maker.share
    while steps:
        start, stop = share.given(steps[0]), share.given(steps[0] + 1)
        windows = feed.covering(start, stop) if stop > start else []
        count = 1
        if len(windows) == 1 and steps.step == 1:
            count = max(1, min(maker.steps_at_once(), share.whole_steps(steps[0], windows[0].stop)))
        yield steps[:count], windows
        steps = steps[count:]


@dataclass
class _BundleMaker:
    config: LoaderConfig
    share: Share
    stats: Stats
    lookahead: Lookahead
    can_join: bool = True  # Until an operator shows that its batches cannot be.
    step_seconds: float = math.inf  # What the graph last took for one batch.

    def steps_at_once(self) -> int:
        """A user's operator may be slow, and no batch of a bundle arrives before its last is done.

        So its batches are joined only once it has been seen to be quick. No value depends on that.
        """
        most = self.lookahead.steps_per_bundle
        if self.config.program.rowwise:
            return most
        return int(min(most, _APART_SECONDS / self.step_seconds)) if self.can_join else 1

    def make(self, steps: range, windows: list[PendingWindow]) -> Bundle:
        config, real_rows, filling = self.config, self.share.sizes(steps), None
        if config.pad_last and min(real_rows) < config.batch_size:
            filling = Filling(np.array(real_rows), config.batch_size)
        sizes = [config.batch_size] * len(steps) if filling else real_rows
        for window in windows:
            window.wait()
        started = time.perf_counter()
        pads = {} if filling else config.runner.pads
        batch = self._cut(steps, windows, pads)
        batch = config.pushdown.padded(batch, filling) if filling else batch
        self.stats.add("mix", time.perf_counter() - started)
        seed, is_real = (self.share.key, self.share.stage, self.share.rank), batch.is_real
        randomness = Randomness((*seed, steps[0]))
        batch = Batch.unchecked(batch.by_name, batch.num_rows, randomness, None, is_real)
        is_apart = len(steps) > 1 and not config.program.rowwise
        apart = list(map(partial(_rows, seed), steps, sizes, real_rows)) if is_apart else []
        started = time.perf_counter()
        batch = config.runner.run(batch, self.stats.add_operator, apart, padded=pads)
        self.step_seconds = max(time.perf_counter() - started, 1e-9) / len(steps)
        if config.budget and filling:
            batch = config.budget.filled(batch, config.program.output_schema, filling)
        elif config.budget:
            config.budget.check(batch, sizes)
        self.lookahead.measure(batch, len(steps))
        extras = [each.extras for each in apart] or [batch.extras] * len(steps)
        if config.add_mask:
            mask = np.ones(batch.num_rows, bool) if is_real is None else is_real.copy()
            batch = batch.with_columns(batch.by_name | {ROW_MASK: ScalarColumn.unchecked(mask)})
        return config.transfer(Bundle(batch, steps, real_rows, seed, extras))

    def _cut(self, steps: range, windows: list[PendingWindow], pads: Mapping[str, Pad]) -> Batch:
        start, stop = self.share.given(steps[0]), self.share.given(steps[-1] + 1)
        parts = [window.cut(start, stop, pads) for window in windows]
        if any(len({part[name].offsets is None for part in parts}) > 1 for name in pads):
            return self._cut(steps, windows, {})  # A window with nulls has left its lists unpadded.
        batch = concatenate(parts or [self.config.pushdown.like()] * 2)  # Twice, so that it copies.
        # A loop still holds an epoch's last batch while the next epoch's windows fill.
        is_last = len(parts) == 1 and steps[-1] == self.share.steps - 1
        if is_last and 2 * batch.num_rows < windows[0].stop - windows[0].start:
            return batch.with_columns({name: owned(column) for name, column in batch.items()})
        return batch

    def collect(
        self, steps: range, windows: list[PendingWindow], task: Task[Bundle]
    ) -> Iterator[Bundle]:
        try:
            bundles: Iterator[Bundle] = iter([task.result()])
        except Exception as error:
            if len(steps) == 1:
                raise
            self.can_join &= not isinstance(error, UnevenBatchesError)
            # Go again a batch at a time, so that the batches before the bad one still arrive.
            bundles = (self.make(range(step, step + 1), windows) for step in steps)
        return bundles


def _rows(seed: tuple[int, ...], step: int, rows: int, real_rows: int) -> Batch:
    """One step of a bundle, without its columns."""
    is_real = np.arange(rows) < real_rows if real_rows < rows else None
    return Batch.unchecked({}, rows, Randomness((*seed, step)), None, is_real)
