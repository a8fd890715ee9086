"""One file per array library, and the few operations that columns need from all of them.

A library is recognised through `sys.modules`, so none is imported before the user imports it.
"""

from typing import Any, Protocol

import numpy as np

from merlin.loader.arrays import jax, standard, tensorflow, torch
from merlin.loader.arrays.strings import Strings as Strings
from merlin.loader.kernels.memory import HostArray

Array = Any
"""A NumPy, CuPy or framework array, or `Strings`."""


class Library(Protocol):
    """What each file in this folder provides."""

    def owns(self, array: Array) -> bool: ...

    def to_numpy(self, array: Array) -> HostArray: ...

    def take(self, array: Array, rows: HostArray) -> Array: ...

    def like(self, model: Array, array: HostArray) -> Array: ...


_LIBRARIES: tuple[Library, ...] = (torch, tensorflow, jax, standard)


def library_of(array: Array) -> Library | None:
    """The library of a framework or device array; None for anything else."""
    return next((library for library in _LIBRARIES if library.owns(array)), None)


def on_host(array: Array) -> bool:
    """Whether kernels can work on `array`."""
    return isinstance(array, np.ndarray | Strings)


def to_numpy(array: Array) -> HostArray:
    """`array` on the host, sharing its memory where that is possible."""
    if isinstance(array, np.ndarray):
        return array
    library = library_of(array)
    return library.to_numpy(array) if library else np.asarray(array)


def take(array: Array, rows: HostArray) -> Array:
    """`array[rows]` on the array's own device. Trusts the rows."""
    if isinstance(array, Strings):
        return array.take(rows)
    library = library_of(array)
    return library.take(array, rows) if library else array[rows]


def like(model: Array, array: HostArray) -> Array:
    """`array` in the library of `model`, and on its device."""
    library = library_of(model)
    return library.like(model, array) if library else array


def rows(array: Array, start: int, stop: int) -> Array:
    """A view of `array[start:stop]`. The array API wants the other axes spelled out."""
    return array[start:stop, ...] if standard.owns(array) else array[start:stop]


def subtract(array: Array, amounts: int | HostArray) -> Array:
    """`array - amounts` on the array's own device."""
    if not standard.owns(array):
        return array - amounts
    with standard.device_of(array).active():
        return array - standard.like(array, np.asarray(amounts))
