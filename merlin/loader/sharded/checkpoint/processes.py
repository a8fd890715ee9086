"""How the processes that save or load one checkpoint work together, and how one works alone."""

from collections.abc import Callable

TEXT_BYTES = 64

Together = Callable[[Callable[[], None]], None]
"""Runs an action, waits until every process has, and raises on all if it failed on any."""
Gather = Callable[[str], list[str]]
"""Given this process's text, of at most `TEXT_BYTES` in ASCII, gives that of every process."""


def run_alone(action: Callable[[], None]) -> None:
    action()


def gather_alone(text: str) -> list[str]:
    return [text]
