"""Work on threads, whose results are given in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """All the results. After an error or Ctrl-C, the items not yet begun are dropped."""
    if threads <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads, "merlin-open")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def stream_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """The results one by one, made at most `threads` ahead. Closing this ends the threads."""
    pool = ThreadPoolExecutor(threads, "merlin-ahead")
    try:
        yield from in_order((pool.submit(function, item) for item in items), threads)
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(futures: Iterable["Future[Result]"], ahead: int) -> Iterator[Result]:
    """Takes futures only as results are used, so that no more than `ahead` results wait."""
    waiting: deque[Future[Result]] = deque()
    for future in futures:
        waiting.append(future)
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()
