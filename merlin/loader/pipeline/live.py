"""What changes as a loader is used."""

from dataclasses import dataclass
from typing import Any

from merlin.loader.pipeline.cursor import Cursor
from merlin.loader.pipeline.job import Job
from merlin.loader.pipeline.passes import Pass
from merlin.loader.pipeline.stats import Stats


@dataclass
class Live:
    """A position, and the one pass that may be moving it. The loaders from `epochs` share it."""

    job: Job
    cursor: Cursor
    stats: Stats
    current: Pass | None = None

    def stop(self) -> None:
        current, self.current = self.current, None
        if current:
            current.end()

    def cut_short(self) -> None:
        """Stop, and have a loop that was still under way say why it ended."""
        if self.current:
            self.current.interrupted = self.current.epochs_left > 0
            self.stop()

    def interrupt(self) -> None:
        """The position is moving. A pass that has handed over nothing yet moves with it."""
        if current := self.current:
            current.pause()
            if current.started or not current.epochs_left:
                self.cut_short()

    def replace_job(self, job: Job) -> None:
        self.interrupt()
        self.job = job
        if self.current:
            self.current.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return Live, (self.job, self.cursor, self.stats)
