"""How each array library does the few things that columns and tables need from all of them.

A library is recognised through `sys.modules`, so none is imported before the user imports it.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from merlin.loader.arrays.device import device_of, is_device_array
from merlin.loader.arrays.device import is_instance as is_instance
from merlin.loader.kernels.memory import HostArray


class Library(ABC):
    """The functions of the same names in `merlin.loader.arrays` say what each method does."""

    @abstractmethod
    def owns(self, array: object) -> bool: ...

    @abstractmethod
    def like(self, model: Any, array: HostArray) -> Any: ...

    def to_numpy(self, array: Any) -> HostArray:
        # NumPy has no bfloat16 of its own, so other libraries could not take it.
        return np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None)

    def take(self, array: Any, rows: HostArray) -> Any:
        return array[self.like(array, rows)]

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.reshape(shape)


class _Torch(Library):
    def owns(self, array: object) -> bool:
        return is_instance(array, "torch", "Tensor")

    def like(self, model: Any, array: HostArray) -> Any:
        return sys.modules["torch"].tensor(array, device=model.device)

    def to_numpy(self, array: Any) -> HostArray:
        if array.dtype == sys.modules["torch"].bfloat16:
            array = array.float()
        result: HostArray = array.numpy(force=True)
        return result


class _TensorFlow(Library):
    def owns(self, array: object) -> bool:
        return any(is_instance(array, "tensorflow", name) for name in ("Tensor", "Variable"))

    def like(self, model: Any, array: HostArray) -> Any:
        return sys.modules["tensorflow"].constant(array)

    def to_numpy(self, array: Any) -> HostArray:
        return super().to_numpy(array.numpy())

    def take(self, array: Any, rows: HostArray) -> Any:
        return sys.modules["tensorflow"].gather(array, rows)

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return sys.modules["tensorflow"].reshape(array, shape)


class _Jax(Library):
    def owns(self, array: object) -> bool:
        return is_instance(array, "jax", "Array")

    def like(self, model: Any, array: HostArray) -> Any:
        return sys.modules["jax"].numpy.asarray(array)


class _DeviceArrays(Library):
    def owns(self, array: object) -> bool:
        return is_device_array(array)

    def like(self, model: Any, array: HostArray) -> Any:
        return device_of(model).put(array)

    def to_numpy(self, array: Any) -> HostArray:
        return device_of(array).get(array)

    def take(self, array: Any, rows: HostArray) -> Any:
        with device_of(array).active() as xp:
            picks = self.like(array, rows.astype(np.int64).ravel())
            return xp.reshape(xp.take(array, picks, axis=0), (*rows.shape, *array.shape[1:]))

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        with device_of(array).active() as xp:
            return xp.reshape(array, shape)


TORCH, TENSORFLOW, JAX = _Torch(), _TensorFlow(), _Jax()
_LIBRARIES = (TORCH, TENSORFLOW, JAX, _DeviceArrays())


def library_of(array: object) -> Library | None:
    """The library of a framework's tensor or a device array; None for anything else."""
    if isinstance(array, np.ndarray):
        return None
    return next((library for library in _LIBRARIES if library.owns(array)), None)
