"""What a loader tells of its work: where the time goes, and the progress bar."""

import threading
import time
from collections import defaultdict
from typing import Any

from merlin.loader.progress import Bar


class Stats:
    """The counts belong to the caller's thread; the other times are added up over the workers."""

    def __init__(self) -> None:
        self.rows = self.batches = 0
        self.wait_seconds = 0.0
        self._stages = {"read": 0.0, "mix": 0.0}
        self._operators: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self._stages[stage] += seconds

    def add_operator(self, name: str, seconds: float) -> None:
        with self._lock:
            self._operators[name] += seconds

    def to_dict(self) -> dict[str, Any]:
        with self._lock:
            return {
                "rows": self.rows,
                "batches": self.batches,
                "wait_seconds": self.wait_seconds,
                **{f"{stage}_seconds": seconds for stage, seconds in self._stages.items()},
                "operator_seconds": dict(self._operators),
            }

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, ()


class Progress:
    """Appears with the first batch that is handed over, so that `peek` leaves no empty bar."""

    def __init__(self, epoch: int, steps: range, total: int) -> None:
        self._epoch, self._steps, self._total = epoch, steps, total
        self._rows, self._started = 0, time.perf_counter()
        self._bar: Bar | None = None

    def update(self, rows: int) -> None:
        if self._bar is None:
            label, done = f"epoch {self._epoch}", self._steps.start
            self._bar = Bar(label, self._total, "batch", shown=True, initial=done)
        self._rows += rows
        if self._bar.update(min(self._steps.step, self._total - self._bar.done)):
            self._show_rate(self._bar)

    def close(self) -> None:
        if self._bar is not None:
            self._show_rate(self._bar)
            self._bar.close()

    def _show_rate(self, bar: Bar) -> None:
        bar.show_rate(self._rows / (time.perf_counter() - self._started), "rows")
