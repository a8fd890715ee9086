"""TensorFlow tensors and variables."""

import sys
from typing import Any

import numpy as np

from merlin.loader.kernels.memory import HostArray


def owns(array: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return isinstance(array, (getattr(tf, "Tensor", ()), getattr(tf, "Variable", ())))


def to_numpy(array: Any) -> HostArray:
    # NumPy has no bfloat16 of its own, so other libraries could not take it.
    return np.asarray(array.numpy(), np.float32 if array.dtype.name == "bfloat16" else None)


def take(array: Any, rows: HostArray) -> Any:
    return sys.modules["tensorflow"].gather(array, rows)


def like(model: Any, array: HostArray) -> Any:
    return sys.modules["tensorflow"].constant(array)
