"""Where the arrays of an array API library live, and how to make more of them there."""

import contextlib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.kernels.memory import HostArray


@dataclass(frozen=True)
class Device:
    """The device `place` of the module `library`. Compute only inside `with device.active()`."""

    library: str
    place: Any

    @cached_property
    def xp(self) -> Any:
        return importlib.import_module(self.library)

    @property
    def name(self) -> str:
        """Where its memory is, as a loader's `device=` would say it."""
        return "cpu"

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Sends this thread's work here, and gives the library."""
        return contextlib.nullcontext(self.xp)

    def finish(self) -> None:
        """Wait for the work that has been sent."""

    def put(self, array: HostArray) -> Any:
        with self.active() as xp:
            return xp.asarray(np.asarray(array, order="C"), copy=True, **self._placing)

    def get(self, array: Any) -> HostArray:
        return np.from_dlpack(array).copy()

    def scalar(self, value: Any, dtype: DTypeLike) -> Any:
        """Libraries disagree on how a Python number is promoted, but not on an array."""
        return self.put(np.array(value, dtype))

    def arange(self, size: int) -> Any:
        return self.xp.arange(size, dtype=self.xp.int64, **self._placing)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return self.xp.zeros(shape, dtype=self._type(dtype), **self._placing)

    def cast(self, array: Any, dtype: DTypeLike) -> Any:
        """Always a new array."""
        return self.xp.astype(array, self._type(dtype), copy=True)

    def concat(self, parts: Sequence[Any]) -> Any:
        return self.xp.concat(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.library, self.place)

    @property
    def _placing(self) -> dict[str, Any]:
        return {"device": self.place}

    def _type(self, dtype: DTypeLike) -> Any:
        return getattr(self.xp, np.dtype(dtype).name)
