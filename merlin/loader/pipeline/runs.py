"""Cuts windows into runs of batches and transforms them, ahead of the caller."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.leaves import owned
from merlin.loader.columns.padding import pad_rows
from merlin.loader.columns.parts import concatenate
from merlin.loader.pipeline.feed import Feed, Filling
from merlin.loader.pipeline.job import Job
from merlin.loader.pipeline.layout import MASK, Run
from merlin.loader.pipeline.stats import Stats
from merlin.loader.pipeline.workers import Task, Workers, close
from merlin.loader.plan.epoch import Share


def produce(
    job: Job, share: Share, key: int, steps: range, stats: Stats
) -> Generator[Run, None, None]:
    """The runs for `steps` of the epoch `key`. Closing the generator ends its threads."""
    # Two pools, so that the next batch never queues behind the next window.
    readers = Workers(max(job.num_threads, job.reader.concurrency), "read")
    transformers = Workers(job.num_threads, "transform")
    maker = _Maker(job, share, key, stats)
    ahead: deque[tuple[range, list[Filling], Task[Run]]] = deque()
    try:
        feed = Feed(job, share, key, share.given(steps.start), readers, stats)
        feed.reached(share.given(steps.start))
        divided = _divide(job, share, steps, feed)
        while True:
            ahead.extend(
                (run, fillings, transformers.submit(partial(maker.make, run, fillings)))
                for run, fillings in islice(divided, job.runs_ahead + 1 - len(ahead))
            )
            if not ahead:
                return
            end = share.given(ahead[0][0][-1] + 1)
            yield from maker.collect(*ahead.popleft())
            feed.reached(end - 1)
    finally:
        close(transformers, readers)


def _divide(
    job: Job, share: Share, steps: range, feed: Feed
) -> Iterator[tuple[range, list[Filling]]]:
    """Runs of full batches that lie in one window. Any other batch is a run by itself."""
    while steps:
        start, stop = share.given(steps[0]), share.given(steps[0] + 1)
        fillings = feed.covering(start, stop) if stop > start else []
        count = 1
        if len(fillings) == 1 and steps.step == 1:
            end = min(fillings[0].stop, share.given(share.deal.steps - 1))
            count = max(1, min(job.steps_per_run, (end - start) // job.batch_size))
        yield steps[:count], fillings
        steps = steps[count:]


@dataclass(frozen=True)
class _Maker:
    job: Job
    share: Share
    key: int
    stats: Stats

    def make(self, steps: range, fillings: list[Filling]) -> Run:
        job = self.job
        start, stop = self.share.given(steps[0]), self.share.given(steps[-1] + 1)
        for filling in fillings:
            filling.wait()
        started = time.perf_counter()
        parts = [filling.cut(start, stop) for filling in fillings]
        batch = concatenate(parts or [job.reader.empty()] * 2)  # Twice, to get arrays of its own.
        # A loop still holds an epoch's last batch while the next epoch's windows fill.
        is_last = len(parts) == 1 and steps[-1] == self.share.deal.steps - 1
        if is_last and 2 * batch.num_rows < fillings[0].stop - fillings[0].start:
            batch = batch._with({name: owned(column) for name, column in batch.items()})
        if job.pad_last and batch.num_rows < job.batch_size:
            batch = pad_rows(batch, job.batch_size)
        self.stats.add("mix", time.perf_counter() - started)
        seed = (self.key, self.share.stage, self.share.rank)
        batch._randomness = Randomness((*seed, steps[0]))
        batch = job.program.run(batch, self.stats.add_operator)
        if job.pad_last:
            batch._columns[MASK] = ScalarColumn._of(np.arange(batch.num_rows) < stop - start)
        return job.deliver(Run(batch, steps, (stop - start) // len(steps), seed))

    def collect(self, steps: range, fillings: list[Filling], task: Task[Run]) -> Iterator[Run]:
        try:
            runs: Iterator[Run] = iter([task.result()])
        except Exception:
            if len(steps) == 1:
                raise
            # Go again a batch at a time, so that the batches before the bad one are delivered.
            runs = (self.make(range(step, step + 1), fillings) for step in steps)
        return runs
