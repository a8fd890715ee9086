"""Lets the thread that waits for a sort end it early, as after Ctrl-C or another task's error."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Stop(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self.interrupts: list[Callable[[], object]] = []
        self.lock = threading.Lock()


_STOP: ContextVar[_Stop] = ContextVar("stop")


def map_until_stopped(
    task: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """All the results. No task runs on this thread, where DuckDB would swallow a Ctrl-C."""
    stop = _Stop()
    with ThreadPoolExecutor(threads, "merlin-sort", _STOP.set, (stop,)) as pool:
        futures: list[Future[Result]] = []
        try:
            futures += (pool.submit(task, item) for item in items)
            return [future.result() for future in futures]
        except BaseException:
            stop.set()
            running = {future for future in futures if not future.cancel()}
            while running:  # DuckDB forgets an interrupt that comes before its query.
                with stop.lock:
                    for interrupt in stop.interrupts:
                        interrupt()
                running = wait(running, 0.1).not_done
            raise


def check_not_stopped() -> None:
    """Ends a task whose result nobody waits for any more."""
    if (stop := _STOP.get(None)) and stop.is_set():
        raise CancelledError


def until_stopped(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        check_not_stopped()
        yield item


@contextlib.contextmanager
def interruptible(interrupt: Callable[[], object]) -> Iterator[None]:
    """For a long call that `interrupt` can end from another thread."""
    stop = _STOP.get(_Stop())
    stop.interrupts.append(interrupt)
    try:
        yield
    finally:
        with stop.lock:
            stop.interrupts.remove(interrupt)
