"""Where a loader stands in its data."""

from collections.abc import Callable
from dataclasses import dataclass

from merlin.loader.arguments import check_integer
from merlin.loader.plan.epoch import Stage
from merlin.loader.plan.order import derive_key


@dataclass
class Cursor:
    """Counts the batches that were handed over, never those that were prepared."""

    seed: int
    seed_fn: Callable[[], int] | None
    epoch: int = 0
    drawn_seed: int | None = None  # What `seed_fn` gave for this epoch.
    earlier: tuple[Stage, ...] = ()  # This epoch's steps on other topologies.
    step: int = 0  # Steps since then.
    placed: bool = True  # No batch has been handed over since the position was set.

    def move_to(self, epoch: int) -> None:
        """Go to the start of `epoch`."""
        if epoch != self.epoch:
            self.epoch, self.drawn_seed = epoch, None
        self.earlier, self.step, self.placed = (), 0, True

    def key(self) -> int:
        """What this epoch's order is derived from."""
        if self.seed_fn is None:
            return derive_key(self.seed, self.epoch)
        if self.drawn_seed is None:
            self.drawn_seed = check_integer("The result of seed_fn", self.seed_fn(), -(2**63))
        return derive_key(self.drawn_seed, self.epoch)
