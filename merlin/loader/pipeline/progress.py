"""The progress bar of one epoch."""

import time


class Progress:
    def __init__(self, epoch: int, steps: range, total: int) -> None:
        from tqdm.auto import tqdm  # Slow to import in a notebook.

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0  # Its watchdog thread would outlive the pass.

        self._bar = Bar(desc=f"epoch {epoch}", total=total, initial=steps.start, unit="batch")
        self._stride, self._rows, self._started = steps.step, 0, time.perf_counter()

    def update(self, rows: int) -> None:
        self._rows += rows
        if self._bar.update(min(self._stride, self._bar.total - self._bar.n)):
            self._show_rate()

    def close(self) -> None:
        self._show_rate()
        self._bar.close()

    def _show_rate(self) -> None:
        rate = self._rows / (time.perf_counter() - self._started)
        self._bar.set_postfix_str(f"{self._bar.format_sizeof(rate)} rows/s")
