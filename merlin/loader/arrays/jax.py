"""JAX arrays."""

import sys
from typing import Any

import numpy as np

from merlin.loader.kernels.memory import HostArray


def owns(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))


def to_numpy(array: Any) -> HostArray:
    return np.asarray(array)


def take(array: Any, rows: HostArray) -> Any:
    return array[rows]


def like(model: Any, array: HostArray) -> Any:
    return sys.modules["jax"].numpy.asarray(array)
