"""Trainers tell their data little about a call, so the rest is read from the call stack."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType


def frames_in(*packages: str, thread: int | None = None) -> Iterator[FrameType]:
    """The callers whose modules' names begin with one of `packages`, innermost first."""
    frame = inspect.currentframe() if thread is None else sys._current_frames().get(thread)
    while frame:
        if frame.f_globals.get("__name__", "").startswith(packages):
            yield frame
        frame = frame.f_back
