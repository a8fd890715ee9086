"""Tasks on a Dask cluster, whose workers may die at any time."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from merlin.loader.arrays.libraries import is_instance

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERLESS_SECONDS = 600.0


def check_client(client: Any) -> None:
    if not is_instance(client, "distributed", "Client"):
        raise TypeError(f"client must be a dask.distributed.Client, got {client!r}.")


def map_on_cluster(
    client: Any, task: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """The results in order, made at most `ahead` in advance. Closing this cancels the rest."""
    import cloudpickle  # type: ignore[import-untyped]

    # A task can be large, so it is sent once. Unlike scattered data, Dask can make it again.
    shared = client.submit(pickle.loads, cloudpickle.dumps(task), pure=False)
    waiting: deque[Any] = deque()
    try:
        for item in items:
            waiting.append(client.submit(_call, shared, item, pure=False))
            if len(waiting) > ahead:
                yield result_of(client, waiting.popleft())
        while waiting:
            yield result_of(client, waiting.popleft())
    finally:
        client.cancel([*waiting, shared])


def result_of(client: Any, future: Any) -> Any:
    """Dask recomputes what a dead worker held, but would wait for ever if none were left."""
    staffed = time.monotonic()
    while True:
        try:
            future.exception(timeout=1)  # It waits for the end, and leaves the result where it is.
            return future.result(timeout=WORKERLESS_SECONDS)
        except TimeoutError:
            if future.status == "error":
                raise
        if client.nthreads():
            staffed = time.monotonic()
        elif time.monotonic() - staffed > WORKERLESS_SECONDS:
            raise TimeoutError(
                f"The Dask cluster has had no workers for {WORKERLESS_SECONDS:.0f} s."
            )


def making_room() -> AbstractContextManager[object]:
    """A task that waits for others must give up its thread, or they may never get one."""
    import distributed

    try:
        distributed.get_worker()
    except ValueError:
        return nullcontext()
    return cast(AbstractContextManager[object], distributed.worker_client())


def _call(task: Callable[[Item], Result], item: Item) -> Result:
    return task(item)
