"""Where a loader's time goes."""

import threading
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
