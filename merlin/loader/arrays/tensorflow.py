"""TensorFlow tensors and variables."""

import sys
from typing import Any

import numpy as np

from merlin.loader.kernels.memory import HostArray


def owns(array: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return isinstance(array, (getattr(tf, "Tensor", ()), getattr(tf, "Variable", ())))


def to_numpy(array: Any) -> HostArray:
    return np.asarray(array.numpy())


def take(array: Any, rows: HostArray) -> Any:
    return sys.modules["tensorflow"].gather(array, rows)


def like(model: Any, array: HostArray) -> Any:
    return sys.modules["tensorflow"].constant(array)
