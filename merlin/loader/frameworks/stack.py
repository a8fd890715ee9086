"""Trainers tell their data little about a call, so the rest is read from the call stack."""

import inspect
from collections.abc import Iterator
from types import FrameType


def frames_in(*packages: str) -> Iterator[FrameType]:
    """The callers whose modules' names begin with one of `packages`, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(packages):
            yield frame
