"""What a loader tells of its work: where the time goes, and the progress bar."""

import threading
import time
from collections import defaultdict
from typing import Any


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
        self._bar: Any = None

    def update(self, rows: int) -> None:
        if self._bar is None:
            self._bar = self._open()
        self._rows += rows
        if self._bar.update(min(self._steps.step, self._total - self._bar.n)):
            self._show_rate()

    def close(self) -> None:
        if self._bar is not None:
            self._show_rate()
            self._bar.close()

    def _open(self) -> Any:
        from tqdm.auto import tqdm  # Slow to import in a notebook.

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0  # Its watchdog thread would outlive the pass.

        done = self._steps.start
        return Bar(desc=f"epoch {self._epoch}", total=self._total, initial=done, unit="batch")

    def _show_rate(self) -> None:
        rate = self._rows / (time.perf_counter() - self._started)
        self._bar.set_postfix_str(f"{self._bar.format_sizeof(rate)} rows/s")
