"""The arrays that a column can hold, and the few operations that work on all of them."""

from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from merlin.loader.arrays.deferred import Deferred
from merlin.loader.arrays.device import device_of, is_device_array
from merlin.loader.arrays.libraries import library_of as library_of
from merlin.loader.arrays.strings import Strings as Strings
from merlin.loader.kernels.memory import HostArray

Tensor: TypeAlias = Any
"""A framework's tensor or a device array. Their libraries are optional, and so have no types."""

Array: TypeAlias = HostArray | Tensor
"""Numbers, in any library."""

Values: TypeAlias = Array | Strings | Deferred
"""What a column can hold."""

_Kind = TypeVar("_Kind", bound=Values)


def on_host(array: object) -> bool:
    """Whether kernels can work on `array`."""
    return isinstance(array, np.ndarray | Strings)


def to_numpy(array: object) -> HostArray:
    """`array` on the host, sharing its memory where that is possible."""
    if isinstance(array, np.ndarray):
        return array
    library = library_of(array)
    return library.to_numpy(array) if library else np.asarray(array)


def take(array: _Kind, rows: HostArray) -> _Kind:
    """`array[rows]` on the array's own device. Trusts the rows."""
    if isinstance(array, Strings):
        return cast(_Kind, array.take(rows))
    library = library_of(array)
    return cast(_Kind, library.take(array, rows) if library else array[rows])


def like(model: object, array: HostArray) -> Array:
    """`array` in the library of `model`, and on its device."""
    library = library_of(model)
    return library.like(model, array) if library else array


def reshape(array: _Kind, shape: tuple[int, ...]) -> _Kind:
    """A view where that is possible. `shape` has no -1, which an empty array could not resolve."""
    library = library_of(array)
    return cast(_Kind, library.reshape(array, shape) if library else array.reshape(shape))


def rows(array: _Kind, start: int, stop: int) -> _Kind:
    """A view of `array[start:stop]`. The array API wants the other axes spelled out."""
    index: Any = (slice(start, stop), ...) if is_device_array(array) else slice(start, stop)
    return cast(_Kind, array[index])


def subtract(array: Array, amounts: int | HostArray) -> Array:
    """`array - amounts` on the array's own device."""
    if not is_device_array(array):
        return array - amounts
    with device_of(array).active():
        return array - like(array, np.asarray(amounts))
