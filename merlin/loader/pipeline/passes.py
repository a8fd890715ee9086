"""One pass over the data: hands batches over and moves the cursor."""

import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

from merlin.loader.pipeline.cursor import Cursor
from merlin.loader.pipeline.job import Job
from merlin.loader.pipeline.layout import Run
from merlin.loader.pipeline.progress import Progress
from merlin.loader.pipeline.runs import produce
from merlin.loader.pipeline.stats import Stats

END = object()


class Pass:
    """Runs from the cursor to the end of `epochs` epochs; a `worker` (k, n) takes every nth step.

    The cursor is the only truth. Threads start when a batch is asked for, and `pause` may drop
    them and all they have prepared at any time.
    """

    def __init__(
        self,
        job: Job,
        cursor: Cursor,
        stats: Stats,
        maps: list[Callable[..., Any]],
        epochs: int,
        worker: tuple[int, int],
    ) -> None:
        self.job, self._cursor, self._stats, self._maps = job, cursor, stats, maps
        self.epochs_left, self._worker = epochs, worker
        self._next_worker = worker  # Turns go on across the end of an epoch.
        self.started = self.interrupted = False
        self.exhausted = False  # The caller has been told of the end.
        self._process = os.getpid()
        self._runs: Generator[Run, None, None] | None = None
        self._run: Run | None = None
        self._items: Iterator[Any] = iter(())
        self._steps: Iterator[int] = iter(())
        self._step: int | None = None  # The next one of `_run`.
        self._last_step = 0
        self._progress: Progress | None = None

    def take(self) -> Any:
        """Hand over the next batch, or return `END`."""
        try:
            if not (run := self._current_run()):
                self.exhausted = True
                return END
            step, item = self._step, self._mapped(next(self._items))
        except BaseException:
            self.pause()  # The batch did not arrive, so the next attempt starts with it again.
            raise
        assert step is not None
        self._cursor.step, self._cursor.placed, self.started = step + 1, False, True
        self._step = next(self._steps, None)
        self._stats.rows += run.rows_per_step
        self._stats.batches += 1
        if self._progress:
            self._progress.update(run.rows_per_step)
        if step == self._last_step:
            self._finish_epoch()
        return item

    def peek(self) -> Any:
        """A copy of the next batch, or `END`."""
        try:
            if not (run := self._current_run()):
                return END
            assert self._step is not None
            copy = self.job.deliver(run.copy_of(self._step))
            return self._mapped(next(self.job.layout.steps(copy)))
        except BaseException:
            self.pause()
            raise

    def __iter__(self) -> Iterator[Any]:
        try:
            while (item := self.take()) is not END:
                yield item
                del item
        finally:
            self.pause()
        if self.interrupted:
            warnings.warn(
                "This loop ended early, because its loader was iterated again or moved. For two "
                "loops at once, make two loaders.",
                stacklevel=2,
            )

    def pause(self) -> None:
        runs, progress = self._runs, self._progress
        self._runs = self._run = self._step = self._progress = None
        self._items = self._steps = iter(())
        # One that is running, under a signal handler or another thread, ends when it returns.
        if runs and not runs.gi_running:  # type: ignore[attr-defined]
            runs.close()
        if progress:
            progress.close()

    def end(self) -> None:
        self.epochs_left = 0
        self.pause()

    def _current_run(self) -> Run | None:
        if self._step is not None:
            return self._run
        started = time.perf_counter()
        if self._process != os.getpid():  # A fork copies the queues but not their threads.
            self._process = os.getpid()
            self.pause()
        while self.epochs_left and not self._runs:
            self._start_epoch()
        if not self._runs:
            return None
        run = next(self._runs)
        self._stats.wait_seconds += time.perf_counter() - started
        if not self._runs:  # It was paused during the wait.
            return self._current_run()
        self._run, self._items, self._steps = run, self.job.layout.steps(run), iter(run.steps)
        self._step = next(self._steps)
        return run

    def _start_epoch(self) -> None:
        job, cursor = self.job, self._cursor
        key = cursor.key()
        share = job.plan.share(key, cursor.earlier, job.world_size, job.batch_size, job.rank)
        index, count = self._worker
        steps = range(cursor.step + index, share.deal.steps, count)
        self._next_worker = steps.start + len(steps) * count - share.deal.steps, count
        if steps:
            self._last_step = steps[-1]
            self._runs = produce(job, share, key, steps, self._stats)
            if job.progress and job.rank == index == 0:
                self._progress = Progress(cursor.epoch, steps, share.deal.steps)
        elif cursor.earlier or cursor.step or share.deal.steps:
            self._finish_epoch()
        else:  # No data: the epoch stays, as after any pass that handed over nothing.
            self.epochs_left = 0

    def _finish_epoch(self) -> None:
        self._cursor.move_to(self._cursor.epoch + 1)
        self.epochs_left, self._worker = max(0, self.epochs_left - 1), self._next_worker
        self.pause()

    def _mapped(self, item: Any) -> Any:
        for function in self._maps:
            try:
                item = function(*item) if isinstance(item, tuple) else function(item)
            except StopIteration as error:  # It would pass for the end of the data.
                raise RuntimeError(
                    f"{function!r}, given to map(), raised StopIteration."
                ) from error
        return item
