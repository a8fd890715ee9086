"""The package's one progress bar."""

import os
import sys
import threading
from functools import cache
from typing import Any, Self


class Bar:
    """Counts up to `total`, and is drawn only where somebody watches: in a terminal or a notebook.

    `shown` overrules that either way, and `TQDM_DISABLE` hides every bar. A hidden one never
    touches tqdm, which takes its lock even when it is disabled. `options` go to tqdm.
    """

    def __init__(
        self, label: str, total: int, unit: str, *, shown: bool | None = None, **options: Any
    ) -> None:
        self.total, self.done = total, options.get("initial", 0)
        self._drawn: Any = None
        if (_is_watched() if shown is None else shown) and not _is_disabled():
            self._drawn = _tqdm()(desc=label, total=total, unit=unit, disable=False, **options)

    def update(self, count: int = 1) -> bool:
        """Count, and say whether the bar was drawn anew."""
        self.done += count
        return self._drawn is not None and bool(self._drawn.update(count))

    def reset(self, total: int | None = None, label: str | None = None) -> None:
        self.total, self.done = self.total if total is None else total, 0
        if self._drawn is not None:
            if label:
                self._drawn.set_description(label, refresh=False)
            self._drawn.reset(self.total)

    def show_rate(self, rate: float, unit: str) -> None:
        if self._drawn is not None:
            self._drawn.set_postfix_str(f"{self._drawn.format_sizeof(rate)} {unit}/s")

    def close(self) -> None:
        if self._drawn is not None:
            self._drawn.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def print_above_bars(line: str) -> None:
    _tqdm().write(line, sys.stderr)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(getattr(sys.stderr, "isatty", bool)())


def _is_disabled() -> bool:
    return os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")


@cache
def _tqdm() -> Any:
    from tqdm.auto import tqdm  # Slow to import in a notebook.

    class OwnTqdm(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # Its watchdog thread would outlive the bar.

    def renew_lock() -> None:
        """tqdm's own is shared with forks, so one that dies while it draws blocks all others."""
        OwnTqdm.set_lock(threading.RLock())

    renew_lock()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=renew_lock)
    return OwnTqdm
