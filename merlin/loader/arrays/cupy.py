"""CuPy arrays."""

import sys
from typing import Any

from merlin.loader.kernels.memory import HostArray


def owns(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def to_numpy(array: Any) -> HostArray:
    result: HostArray = array.get()
    return result


def take(array: Any, rows: HostArray) -> Any:
    return array[rows]


def like(model: Any, array: HostArray) -> Any:
    with model.device:
        return sys.modules["cupy"].asarray(array)
