"""A pool of threads that never holds up the process.

The standard executor finishes all queued work at exit, and its failed futures form reference
cycles that keep whole windows alive until the cyclic collector runs.
"""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_PATIENCE_SECONDS = 5.0
"""How long closing waits for running work. A thread that is stuck is then left behind."""
_EXIT_SECONDS = 600.0
_NAME = "merlin-loader-"


class Task(Generic[Result]):
    _result: Result

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function: Callable[[], Result] | None = function
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def result(self) -> Result:
        """Wait for the task; raise what it raised."""
        with self._running:
            if hasattr(self, "_result"):
                return self._result
        raise self._error or CancelledError()


class Workers:
    """Runs tasks in the order submitted, so a task may wait for any earlier one."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, _NAME + name
        self._queue: SimpleQueue[Task[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._failed: list[Task[Any]] = []
        self.cancelled = False
        _open.add(self)

    def submit(self, function: Callable[[], Result]) -> Task[Result]:
        if self.cancelled:
            raise CancelledError()
        task = Task(function)
        self._queue.put(task)
        if len(self._threads) < self._size:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return task

    def _work(self) -> None:
        while task := self._queue.get():
            try:
                if task._function and not self.cancelled:
                    task._result = task._function()
            except BaseException as error:
                task._error = error
                self._failed.append(task)
            task._function = None
            task._running.release()
            del task  # It would keep its result alive while this thread is idle.


def close(*pools: Workers) -> None:
    """Drop the queued tasks of `pools`, and wait for their threads to end."""
    if all(pool.cancelled for pool in pools):  # As after exit, when `time` may be gone.
        return
    for pool in pools:
        pool.cancelled = True
        for _ in range(pool._size):
            pool._queue.put(None)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for pool in pools:
        for thread in pool._threads:
            if thread is not threading.current_thread():  # The collector can run anywhere.
                thread.join(max(0.0, deadline - time.monotonic()))
        pool._threads.clear()
    for pool in pools:
        while pool._failed:  # An error's traceback leads back to its task.
            pool._failed.pop()._error = None


@atexit.register
def _close_all() -> None:
    """A thread that comes back from Arrow or PyTorch during the shutdown aborts the process.

    So wait for each one for as long as the process computes. One that is stuck does not come back.
    """
    close(*_open)
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        while thread.name.startswith(_NAME) and thread.is_alive() and time.monotonic() < deadline:
            computed = time.process_time()
            thread.join(1)
            if thread.is_alive() and time.process_time() - computed < 0.01:
                return


_open: "weakref.WeakSet[Workers]" = weakref.WeakSet()
