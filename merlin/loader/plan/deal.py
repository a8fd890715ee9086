"""How many rows each rank gets, and at which step."""

from dataclasses import dataclass
from functools import cached_property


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

    @property
    def has_empty_batch(self) -> bool:
        return self.quota(self.world_size - 1) < self.steps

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
