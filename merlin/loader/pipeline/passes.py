"""Passes over the data, which hand batches over and move the cursor."""

import os
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from merlin.loader.pipeline.agreement import Agreement
from merlin.loader.pipeline.batch_format import Bundle
from merlin.loader.pipeline.bundles import produce
from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.pipeline.position import Cursor
from merlin.loader.pipeline.reporting import Progress, Stats

END = object()

Maps = list[Callable[..., Any]]
"""The functions that were given to `map`, in order."""


class Pass:
    """Goes from the cursor to the end of `epochs` epochs; a `worker` (k, n) takes every nth step.

    The cursor is the only truth. Threads start when a batch is asked for, and `pause` may drop
    them and all they have prepared at any time.
    """

    def __init__(
        self,
        config: LoaderConfig,
        cursor: Cursor,
        stats: Stats,
        agreement: Agreement | None,
        maps: Maps,
        epochs: int,
        worker: tuple[int, int],
    ) -> None:
        self.config, self._cursor, self._stats, self._maps = config, cursor, stats, maps
        self.epochs_left, self._worker, self._agreement = epochs, worker, agreement
        self._next_worker = worker  # Turns go on across the end of an epoch.
        self.started = self.interrupted = False
        self.exhausted = False  # The caller has been told of the end.
        self.is_read_ahead = False  # The caller holds back a batch that it has taken.
        self._process = os.getpid()
        self._bundles: Generator[Bundle, None, None] | None = None
        self._bundle: Bundle | None = None
        self._items: Iterator[Any] = iter(())
        self._steps: Iterator[int] = iter(())
        self._step: int | None = None  # The next one of `_bundle`.
        self._last_step = 0
        self._progress: Progress | None = None

    def take(self) -> Any:
        """Hand over the next batch, or return `END`."""
        try:
            if not (bundle := self._current_bundle()):
                self.exhausted = True
                return END
            step, item = self._step, apply_maps(self._maps, next(self._items))
        except BaseException:
            self.pause()  # The batch did not arrive, so the next attempt starts with it again.
            raise
        assert step is not None
        self._cursor.step, self._cursor.placed, self.started = step + 1, False, True
        self._step = next(self._steps, None)
        self._stats.rows += (rows := bundle.rows_of(step))
        self._stats.batches += 1
        if self._progress:
            self._progress.update(rows)
        if step == self._last_step:
            self._finish_epoch()
        return item

    def peek(self) -> Any:
        """A copy of the next batch, or `END`."""
        try:
            if not (bundle := self._current_bundle()):
                return END
            assert self._step is not None
            copy = self.config.transfer(bundle.copy_of(self._step))
            return apply_maps(self._maps, next(self.config.format.steps(copy)))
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

    def pause(self) -> None:
        bundles, progress = self._bundles, self._progress
        self._bundles = self._bundle = self._step = self._progress = None
        self._items = self._steps = iter(())
        # One that is running, under a signal handler or another thread, ends when it returns.
        if bundles and not bundles.gi_running:  # type: ignore[attr-defined]
            bundles.close()
        if progress:
            progress.close()

    def end(self) -> None:
        self.epochs_left = 0
        self.pause()

    def _current_bundle(self) -> Bundle | None:
        if self._step is not None:
            return self._bundle
        started = time.perf_counter()
        if self._process != os.getpid():  # A fork copies the queues but not their threads.
            self._process = os.getpid()
            self.pause()
        while self.epochs_left and not self._bundles:
            self._start_epoch()
        if self.interrupted:
            raise RuntimeError(
                "This loop cannot go on, because its loader was iterated again or moved. For two "
                "loops at once, as to validate within an epoch, make two loaders. To look at a "
                "batch, use peek()."
            )
        if not self._bundles:
            return None
        bundle = next(self._bundles)
        self._stats.wait_seconds += time.perf_counter() - started
        if not self._bundles:  # It was paused during the wait.
            return self._current_bundle()
        self._bundle, self._items, self._steps = (
            bundle,
            self.config.format.steps(bundle),
            iter(bundle.steps),
        )
        self._step = next(self._steps)
        return bundle

    def _start_epoch(self) -> None:
        config, cursor = self.config, self._cursor
        topology = config.world_size, config.batch_size, config.rank
        share = config.plan.share(cursor.key(), cursor.earlier, *topology)
        if self._agreement:
            self._agreement.check(config, cursor, finished=False)
        index, count = self._worker
        steps = range(cursor.step + index, share.steps, count)
        self._next_worker = steps.start + len(steps) * count - share.steps, count
        if steps:
            self._last_step = steps[-1]
            if config.plan.shuffle:
                config = replace(config, reader=config.reader.in_epoch(cursor.epoch))
            self._bundles = produce(config, share, steps, self._stats)
            if config.progress and config.rank == index == 0:
                self._progress = Progress(cursor.epoch, steps, share.steps)
        elif cursor.within_epoch or share.steps:
            self._finish_epoch()
        else:  # No data: the epoch stays, as after any pass that handed over nothing.
            self.epochs_left = 0

    def _finish_epoch(self) -> None:
        ended = replace(self._cursor)
        self._cursor.move_to(ended.epoch + 1)
        self.epochs_left, self._worker = max(0, self.epochs_left - 1), self._next_worker
        self.pause()
        if self._agreement:
            self._agreement.check(self.config, ended, finished=True)


def apply_maps(maps: Maps, item: Any) -> Any:
    for function in maps:
        try:
            item = function(*item) if isinstance(item, tuple) else function(item)
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError(f"{function!r}, given to map(), raised StopIteration.") from error
    return item
