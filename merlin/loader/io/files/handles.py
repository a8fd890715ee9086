"""Keeps a bounded number of files open between reads, for all data sets together."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

MAX_IDLE = 64


class Handles:
    """The idle readers of one file. Each serves one thread at a time, and closes when dropped.

    Opening a Parquet reader gives up the GIL several times, which on a busy interpreter takes
    longer than decoding a row group.
    """

    _lock = threading.Lock()
    _oldest_first: list["weakref.ref[Handles]"] = []  # noqa: RUF012

    def __init__(self) -> None:
        self._idle: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Handles, ()

    @contextlib.contextmanager
    def borrow(self, make: Callable[[], Any]) -> Iterator[Any]:
        with self._lock:
            handle = self._idle.pop() if self._idle else None
            if handle is not None:
                self._oldest_first.remove(weakref.ref(self))
        if handle is None:
            handle = make()
        yield handle  # After an error its state is unknown, so it is not kept.
        with self._lock:
            self._idle.append(handle)
            self._oldest_first.append(weakref.ref(self))
            if len(self._oldest_first) > MAX_IDLE and (oldest := self._oldest_first.pop(0)()):
                oldest._idle.pop(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=Handles._lock.acquire,
        after_in_parent=Handles._lock.release,
        after_in_child=Handles._lock.release,
    )
