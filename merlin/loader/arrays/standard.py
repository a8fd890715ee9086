"""Device arrays: those that are worked on where they are, through the array API standard.

They are CuPy's, and those of array-api-strict, which runs the same code without a GPU.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from merlin.loader.arrays import cupy
from merlin.loader.arrays.device import Device
from merlin.loader.kernels.memory import HostArray

_STRICT = "array_api_strict"


def owns(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return False
    return cupy.owns(array) or type(array).__module__.startswith(_STRICT)


def device_of(array: Any) -> Device:
    return gpu(array.device.id) if cupy.owns(array) else Device(_STRICT, array.device)


@cache
def gpu(number: int) -> Device:
    return cupy.CupyDevice("cupy", number)


def dtype_of(array: Any) -> np.dtype[Any]:
    """The standard lets a library have types of its own, but fixes their names."""
    return np.dtype(str(array.dtype).rpartition(".")[2])


def to_numpy(array: Any) -> HostArray:
    return device_of(array).get(array)


def take(array: Any, rows: HostArray) -> Any:
    with device_of(array).active() as xp:
        picks = like(array, rows.astype(np.int64).ravel())
        return xp.reshape(xp.take(array, picks, axis=0), (*rows.shape, *array.shape[1:]))


def like(model: Any, array: HostArray) -> Any:
    return device_of(model).put(array)


def copy(array: Any) -> Any:
    """In C order, and at the start of memory of its own."""
    with device_of(array).active() as xp:
        flat = xp.reshape(array, (math.prod(array.shape),))
        return xp.reshape(xp.asarray(flat, copy=True), array.shape)
