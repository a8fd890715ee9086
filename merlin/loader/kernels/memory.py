"""Buffers for kernels to fill."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

HostArray = NDArray[Any]

ALIGNMENT = 64
"""What JAX and TensorFlow need to share memory. TensorFlow accepts less, and later aborts."""
_POOLED_BYTES = 1 << 15


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    """Like `np.empty`, but large arrays come from Arrow's pool.

    The pool reuses pages that NumPy would fault in afresh, and meets `ALIGNMENT`.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _POOLED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pa.allocate_buffer(size))


def address(array: HostArray) -> int:
    """Where `array` starts. The caller keeps the array alive while the address is in use."""
    if type(array) is not np.ndarray:
        return int(array.ctypes.data)
    # NumPy's ABI puts it right after the object's header. Asking NumPy takes five times as long.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def items_at(start: int, count: int, width: int, step: int | None = None) -> HostArray:
    """The memory at an address, as `count` items of `width` bytes that begin `step` apart."""
    step = width if step is None else step
    memory = {"data": (int(start), False), "shape": (int(count),), "strides": (int(step),)}
    interface = memory | {"typestr": f"|V{width}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def copy_items(out: int, addresses: HostArray, width: int) -> None:
    """Copy the items of `width` bytes that lie at `addresses` to consecutive places."""
    if len(addresses) and width:
        first = addresses.min()  # The view has gaps, which only indexing does not touch.
        everything = items_at(first, addresses.max() - first + 1, width, step=1)
        items_at(out, len(addresses), width)[:] = everything[addresses - first]


def row_bytes(array: HostArray) -> int:
    """The size of `array[i]`."""
    return array.itemsize * math.prod(array.shape[1:])
