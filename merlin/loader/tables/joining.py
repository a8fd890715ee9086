"""Puts together vectors that may be in several libraries, or on several devices."""

import operator
import sys
from collections.abc import Sequence
from functools import reduce

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, tensorflow, torch


def concatenate(parts: Sequence[Array]) -> Array:
    parts = _alike(parts)
    if torch.owns(parts[0]):
        return sys.modules["torch"].cat(parts)
    if tensorflow.owns(parts[0]):
        return sys.modules["tensorflow"].concat(parts, 0)
    return np.concatenate(parts)


def total(parts: Sequence[Array]) -> Array:
    return reduce(operator.add, _alike(parts))


def reshape(array: Array, shape: tuple[int, ...]) -> Array:
    if tensorflow.owns(array):
        return sys.modules["tensorflow"].reshape(array, shape)
    return array.reshape(shape)


def _alike(parts: Sequence[Array]) -> list[Array]:
    """In PyTorch if any part is, since that one may need its gradient."""
    if (model := next(filter(torch.owns, parts), None)) is not None:
        tensors = (
            part if torch.owns(part) else torch.like(model, arrays.to_numpy(part)) for part in parts
        )
        return [tensor.to(model) for tensor in tensors]
    if any(map(tensorflow.owns, parts)):
        return [sys.modules["tensorflow"].convert_to_tensor(part) for part in parts]
    return list(map(arrays.to_numpy, parts))
