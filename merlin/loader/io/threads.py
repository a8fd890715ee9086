"""Overlaps the requests that opening a data set makes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """The results in order. After an error or Ctrl-C, the items not yet begun are dropped."""
    if threads <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads, "merlin-open")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
