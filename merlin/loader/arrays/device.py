"""Where arrays live, and how to make more of them there.

A *device array* is one that is worked on where it is, through the array API standard: CuPy's.
A framework's tensor is not one, even on a GPU.
"""

import contextlib
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.arrays.strings import Strings
from merlin.loader.kernels.memory import HostArray

_DLPACK_MANAGED = 13
_ON_HOST = np.ndarray, Strings


@dataclass(frozen=True)
class Device:
    """The host, and the base of other devices. Compute only inside `with device.active()`.

    Its methods are the calls in which array libraries differ. The rest is the standard's, on `xp`.
    """

    place: Any = None
    library = "numpy"

    @property
    def xp(self) -> Any:
        return sys.modules.get(self.library) or importlib.import_module(self.library)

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
        return array

    def get(self, array: Any) -> HostArray:
        return np.asarray(array)

    def scalar(self, value: object, dtype: DTypeLike) -> Any:
        """Libraries disagree on how a Python number is promoted, but not on an array."""
        return self.put(np.array(value, dtype))

    def arange(self, size: int) -> Any:
        return self.xp.arange(size, dtype=np.int64)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return self.xp.zeros(shape, dtype)

    def cast(self, array: Any, dtype: DTypeLike) -> Any:
        """Always a new array."""
        return array.astype(dtype, order="C")

    def least(self, integers: Any) -> int:
        """Of a non-empty array. On a small one, `np.min` takes several times as long."""
        return int(integers.ravel()[integers.argmin()])

    def greatest(self, integers: Any) -> int:
        return int(integers.ravel()[integers.argmax()])

    def concat(self, parts: Sequence[Any]) -> Any:
        return self.xp.concatenate(parts)


class CupyDevice(Device):
    """`place` is a GPU's number.

    All work goes on the legacy default stream, which orders it across threads and with cuDF's.
    Its memory comes from CuPy's own pool. Importing cuDF sets RMM as CuPy's allocator, which calls
    `cudaMalloc` for each array or, under `cudf.pandas`, gives managed memory.
    """

    library = "cupy"

    @classmethod
    def of(cls, array: Any) -> Device | None:
        return cls(array.device.id) if is_instance(array, "cupy", "ndarray") else None

    @property
    def name(self) -> str:
        return f"cuda:{self.place}"

    @contextlib.contextmanager
    def active(self) -> Iterator[Any]:
        cupy = self.xp
        pooled = cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc)
        with cupy.cuda.Device(self.place), cupy.cuda.Stream.null, pooled:
            yield cupy

    def finish(self) -> None:
        with self.active() as cupy:
            cupy.cuda.Stream.null.synchronize()

    def put(self, array: HostArray) -> Any:
        with self.active() as cupy:
            return cupy.asarray(np.asarray(array, order="C"))

    def get(self, array: Any) -> HostArray:
        with self.active():
            return np.asarray(array.get())


CPU = Device()

DEVICE_FINDERS: list[Callable[[Any], Device | None]] = [CupyDevice.of]
"""One for each library of device arrays. It gives None for what is not that library's."""


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance(value, module.name)`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def device_of(array: object) -> Device:
    """The device of a device array, and `CPU` for anything else."""
    if not isinstance(array, _ON_HOST):
        for find in DEVICE_FINDERS:
            if device := find(array):
                return device
    return CPU


def is_device_array(array: object) -> bool:
    return not isinstance(array, _ON_HOST) and device_of(array) is not CPU


def dtype_of(array: Any) -> np.dtype[Any]:
    """The standard lets a library have types of its own, but fixes their names."""
    dtype = array.dtype
    return dtype if isinstance(dtype, np.dtype) else np.dtype(str(dtype).rpartition(".")[2])


def unmanaged(array: Any) -> Any:
    """`array`, or a copy if it is in CUDA's managed memory, which no framework takes by DLPack."""
    return device_copy(array) if array.__dlpack_device__()[0] == _DLPACK_MANAGED else array


def device_copy(array: Any) -> Any:
    """In C order, and at the start of memory of its own."""
    with device_of(array).active() as xp:
        flat = xp.reshape(array, (math.prod(array.shape),))
        return xp.reshape(xp.asarray(flat, copy=True), array.shape)
