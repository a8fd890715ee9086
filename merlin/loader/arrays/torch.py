"""PyTorch tensors."""

import sys
from typing import Any

from merlin.loader.kernels.memory import HostArray


def owns(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(array: Any) -> HostArray:
    if array.dtype == sys.modules["torch"].bfloat16:  # NumPy has no such type.
        array = array.float()
    result: HostArray = array.numpy(force=True)
    return result


def take(array: Any, rows: HostArray) -> Any:
    return array[like(array, rows)]


def like(model: Any, array: HostArray) -> Any:
    return sys.modules["torch"].tensor(array, device=model.device)
