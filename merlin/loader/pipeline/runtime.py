"""The rules for where a loader's passes begin."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from merlin.loader.pipeline.agreement import Agreement
from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.pipeline.passes import Maps, Pass
from merlin.loader.pipeline.position import Cursor
from merlin.loader.pipeline.reporting import Stats
from merlin.loader.plan import Plan


@dataclass
class Shared:
    """What a loader shares with its views: the position, and the one pass that may be moving it."""

    cursor: Cursor
    plan: Plan  # It says which rows the cursor's steps are.
    stats: Stats = field(default_factory=Stats)
    agreement: Agreement | None = None
    placements: int = 0  # How often the caller has set the position.
    current: Pass | None = None
    # Where the cursor stood before each batch that a trainer has fetched, and not yet used.
    unused: deque[Cursor] = field(default_factory=deque)

    @property
    def position(self) -> Cursor:
        cursor = replace(self.cursor)  # Copied first, as a trainer's thread may be fetching.
        return next(iter(self.unused.copy()), cursor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.position, self.plan, self.stats, self.agreement, self.placements)


class LoaderRuntime:
    """What changes as a loader is used. The loader, `tf.data` and the trainers all ask it."""

    def __init__(self, config: LoaderConfig, shared: Shared) -> None:
        self._config, self.shared, self.cursor = config, shared, shared.cursor
        self._latest: Pass | None = None

    @property
    def config(self) -> LoaderConfig:
        if self._config.plan is not self.shared.plan:
            self._config = replace(self._config, plan=self.shared.plan)
        return self._config

    @property
    def is_resuming(self) -> bool:
        """Whether the next pass begins within an epoch."""
        return self.cursor.placed and self.cursor.within_epoch

    @property
    def is_untouched(self) -> bool:
        """Whether the position was neither moved nor set."""
        return not (self.shared.placements or self.cursor.epoch or self.cursor.within_epoch)

    @property
    def next_epoch(self) -> int:
        """The epoch in which the next pass begins."""
        position = self.shared.position
        return position.epoch + (not position.placed)

    @property
    def steps_left(self) -> int:
        """The steps from the cursor to the end of its epoch."""
        config, cursor = self.config, self.cursor
        topology = config.world_size, config.batch_size, config.rank
        return config.plan.share(cursor.key(), cursor.earlier, *topology).steps - cursor.step

    # Passes

    def begin(
        self, maps: Maps, epochs: int, worker: tuple[int, int] = (0, 1), *, go_on: bool = False
    ) -> Pass:
        """End any earlier pass, and begin another.

        It begins at the position if that was placed or `go_on` says so, or else at the next epoch.
        """
        self._cut_short()
        self._take_back()
        if not (self.cursor.placed or go_on):
            self.cursor.move_to(self.cursor.epoch + 1)
        self.shared.current = self._latest = self.new_pass(maps, epochs, worker)
        return self._latest

    def new_pass(self, maps: Maps, epochs: int, worker: tuple[int, int]) -> Pass:
        """A pass from the cursor, which does not become the current one."""
        self.config.check_ranks()
        shared = self.shared
        return Pass(self.config, self.cursor, shared.stats, shared.agreement, maps, epochs, worker)

    def own_pass(self) -> Pass | None:
        """The pass that is under way, unless a view began it."""
        current = self.shared.current
        return current if current and current is self._latest and not current.exhausted else None

    def stop(self) -> None:
        current, self.shared.current = self.shared.current, None
        if current:
            current.end()

    # Setting the position

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        self._take_back()
        self.shared.placements += 1
        if epoch != self.cursor.epoch or not self.cursor.placed or step:
            self._interrupt()
            self.cursor.move_to(epoch)
            self.cursor.step = step
        elif self.shared.current and not self.shared.current.epochs_left:
            self.stop()
        self.cursor.key()  # Draws the seed now, so that copies of the loader agree on it.

    def restored(self, plan: Plan) -> None:
        """The cursor has been moved to a stored position, which goes with `plan`."""
        self._interrupt()
        self.shared.plan, self.shared.unused = plan, deque()
        self.shared.placements += 1
        if current := self.shared.current:
            current.config = replace(current.config, plan=plan)

    def skip_epochs(self, epochs: int) -> None:
        """Begin the next pass this many epochs later than it would have begun.

        It keeps what `seed_fn` last gave, so that all the copies of a loader agree on its order.
        """
        cursor, seed = self.cursor, self.cursor.drawn_seed
        if epochs := epochs + (not cursor.placed):
            cursor.move_to(cursor.epoch + epochs)
            cursor.drawn_seed = seed

    # Other configs

    def reconfigure(self, config: LoaderConfig, *, replan: bool = False) -> None:
        """Give other batches. The rest of an epoch keeps the windows that it began with."""
        replan = replan and not self.cursor.within_epoch
        if replan or self.own_pass():
            self._interrupt()
        self._config = config
        if replan:
            self.shared.plan = config.plan
        if current := self.shared.current:
            own = current is self._latest
            current.config = self.config if own else replace(current.config, plan=self.shared.plan)

    def view(self, *, padded: bool = True) -> "LoaderRuntime":
        """A runtime with the same position. Unless `padded`, any mask is all true."""
        config = self.config if padded else replace(self.config, pad_last=False)
        return LoaderRuntime(config, self.shared)

    def at_epoch_start(self) -> "LoaderRuntime":
        """A runtime with a position of its own, at the start of the current epoch."""
        self.cursor.key()  # Or the copy would call `seed_fn` a second time.
        cursor = replace(self.cursor)
        cursor.move_to(cursor.epoch)
        return LoaderRuntime(self.config, Shared(cursor, self.shared.plan, self.shared.stats))

    def in_data_order(self) -> "LoaderRuntime":
        """A runtime with a position of its own, which does not shuffle."""
        shared = Shared(Cursor(0, None), replace(self.shared.plan, shuffle=False))
        return LoaderRuntime(replace(self.config, progress=False), shared)

    def _take_back(self) -> None:
        """Move the cursor back before the batches that a trainer fetched and never used."""
        if self.shared.unused:
            self._cut_short()
            vars(self.cursor).update(vars(self.shared.position))
        self.shared.unused = deque()

    def _cut_short(self) -> None:
        """Stop, and have a loop that was still under way raise."""
        if current := self.shared.current:
            current.interrupted = current.epochs_left > 0
            self.stop()

    def _interrupt(self) -> None:
        """The position is moving. A pass that has handed over nothing yet moves with it."""
        if current := self.shared.current:
            current.pause()
            if current.started or not current.epochs_left:
                self._cut_short()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderRuntime, (self.config, self.shared)
