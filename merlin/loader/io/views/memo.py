"""Keeps what was worked out for large groups, of which a shuffle reads each in many runs."""

from collections.abc import Callable
from typing import Any

from merlin.loader.kernels.memory import HostArray

_MOST_BYTES = 2**25


class Memo:
    """Past a budget, and in another process, arrays are made again when they are needed."""

    def __init__(self) -> None:
        self._arrays: dict[object, HostArray] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, key: object, make: Callable[[], HostArray]) -> HostArray:
        if (found := self._arrays.get(key)) is None:
            found = make()
            if self._bytes + found.nbytes <= _MOST_BYTES:
                self._arrays[key], self._bytes = found, self._bytes + found.nbytes
        return found
