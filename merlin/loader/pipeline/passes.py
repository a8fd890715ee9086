"""Passes over the data, which hand batches over and move the cursor, and where each begins."""

import os
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from merlin.loader.errors import UsageWarning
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
        maps: Maps,
        epochs: int,
        worker: tuple[int, int],
    ) -> None:
        self.config, self._cursor, self._stats, self._maps = config, cursor, stats, maps
        self.epochs_left, self._worker = epochs, worker
        self._next_worker = worker  # Turns go on across the end of an epoch.
        self.started = self.interrupted = False
        self.exhausted = False  # The caller has been told of the end.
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
        self._stats.rows += bundle.rows_per_step
        self._stats.batches += 1
        if self._progress:
            self._progress.update(bundle.rows_per_step)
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
        if self.interrupted:
            warnings.warn(
                "This loop ended early, because its loader was iterated again or moved. For two "
                "loops at once, make two loaders.",
                UsageWarning,
                stacklevel=2,
            )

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
        index, count = self._worker
        steps = range(cursor.step + index, share.deal.steps, count)
        self._next_worker = steps.start + len(steps) * count - share.deal.steps, count
        if steps:
            self._last_step = steps[-1]
            if config.plan.shuffle:
                config = replace(config, reader=config.reader.in_epoch(cursor.epoch))
            self._bundles = produce(config, share, steps, self._stats)
            if config.progress and config.rank == index == 0:
                self._progress = Progress(cursor.epoch, steps, share.deal.steps)
        elif cursor.within_epoch or share.deal.steps:
            self._finish_epoch()
        else:  # No data: the epoch stays, as after any pass that handed over nothing.
            self.epochs_left = 0

    def _finish_epoch(self) -> None:
        self._cursor.move_to(self._cursor.epoch + 1)
        self.epochs_left, self._worker = max(0, self.epochs_left - 1), self._next_worker
        self.pause()


def apply_maps(maps: Maps, item: Any) -> Any:
    for function in maps:
        try:
            item = function(*item) if isinstance(item, tuple) else function(item)
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError(f"{function!r}, given to map(), raised StopIteration.") from error
    return item


def _new_name() -> str:
    return uuid.uuid4().hex


@dataclass
class LoaderRuntime:
    """What changes as a loader is used: its position, and the one pass that may be moving it.

    Every rule for where a pass begins is here. The loaders from `epochs` share one runtime.
    """

    config: LoaderConfig
    cursor: Cursor
    stats: Stats
    current: Pass | None = None
    placement: str = field(default_factory=_new_name)  # Changes when the caller sets the position.

    def begin(self, maps: Maps, epochs: int, worker: tuple[int, int] = (0, 1)) -> Pass:
        """End any earlier pass. Begin where the cursor was placed, or else at the next epoch."""
        self._cut_short()
        if not self.cursor.placed:
            self.cursor.move_to(self.cursor.epoch + 1)
        self.current = self.new_pass(maps, epochs, worker)
        return self.current

    def new_pass(self, maps: Maps, epochs: int, worker: tuple[int, int]) -> Pass:
        """A pass from the cursor, which does not become the current one."""
        self.config.check_ranks()
        return Pass(self.config, self.cursor, self.stats, maps, epochs, worker)

    def stop(self) -> None:
        current, self.current = self.current, None
        if current:
            current.end()

    def set_epoch(self, epoch: int) -> None:
        self.placement = _new_name()
        if epoch != self.cursor.epoch or not self.cursor.placed:
            self._interrupt()
            self.cursor.move_to(epoch)
        elif self.current and not self.current.epochs_left:
            self.stop()
        self.cursor.key()  # Draws the seed now, so that copies of the loader agree on it.

    def skip_epochs(self, epochs: int) -> None:
        """Begin the next pass this many epochs later than it would have begun.

        It keeps what `seed_fn` last gave, so that all the copies of a loader agree on its order.
        """
        cursor, seed = self.cursor, self.cursor.drawn_seed
        if epochs := epochs + (not cursor.placed):
            cursor.move_to(cursor.epoch + epochs)
            cursor.drawn_seed = seed

    def keep_position(self) -> None:
        """Have the next pass go on where the last one stopped, and not at the next epoch."""
        self.cursor.placed = True

    @property
    def is_resuming(self) -> bool:
        """Whether the next pass begins within an epoch."""
        return self.cursor.placed and self.cursor.within_epoch

    def replace_config(self, config: LoaderConfig) -> None:
        self._interrupt()
        self.config, self.placement = config, _new_name()
        if self.current:
            self.current.config = config

    def at_epoch_start(self) -> "LoaderRuntime":
        """A runtime with a position of its own, at the start of the current epoch."""
        self.cursor.key()  # Or the copy would call `seed_fn` a second time.
        cursor = replace(self.cursor)
        cursor.move_to(cursor.epoch)
        return LoaderRuntime(self.config, cursor, self.stats)

    def in_data_order(self, *, padded: bool) -> "LoaderRuntime":
        """A runtime of its own that does not shuffle. Unless `padded`, any mask is all true."""
        plan, pad_last = replace(self.config.plan, shuffle=False), self.config.pad_last and padded
        config = replace(self.config, plan=plan, pad_last=pad_last, progress=False)
        return LoaderRuntime(config, Cursor(0, None), Stats())

    def _cut_short(self) -> None:
        """Stop, and have a loop that was still under way say why it ended."""
        if self.current:
            self.current.interrupted = self.current.epochs_left > 0
            self.stop()

    def _interrupt(self) -> None:
        """The position is moving. A pass that has handed over nothing yet moves with it."""
        if current := self.current:
            current.pause()
            if current.started or not current.epochs_left:
                self._cut_short()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderRuntime, (self.config, self.cursor, self.stats, None, self.placement)
