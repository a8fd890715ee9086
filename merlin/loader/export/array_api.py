"""The array API's elementwise functions on tensors. It is the `xp` that instructions are given."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.arrays.device import DEVICE_FINDERS, Device
from merlin.loader.export import shaping
from merlin.loader.export.tensor import (
    BOOL,
    Tensor,
    alike,
    astype,
    constant,
    in_float64,
    narrowed,
    pointwise,
    where,
)
from merlin.loader.kernels.memory import HostArray


class _Graph(Device):
    library = __name__

    def put(self, array: HostArray) -> Tensor:
        return constant(array)

    def cast(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        return astype(array, dtype)


DEVICE_FINDERS.append(lambda array: _Graph() if isinstance(array, Tensor) else None)


equal, not_equal, less, less_equal = operator.eq, operator.ne, operator.lt, operator.le
greater, greater_equal, broadcast_to = operator.gt, operator.ge, shaping.broadcast_to


def _inexact(op: str) -> Callable[..., Tensor]:
    return partial(in_float64, partial(pointwise, op))


def _rounding(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: pointwise(op, x) if x.dtype.kind == "f" else x


exp, log, sqrt = map(_inexact, ("Exp", "Log", "Sqrt"))
floor, ceil, round = map(_rounding, ("Floor", "Ceil", "Round"))


def abs(x: Tensor, /) -> Tensor:
    return x if x.dtype.kind in "bu" else narrowed(pointwise("Abs", x))


def trunc(x: Tensor, /) -> Tensor:
    return where(x < 0, ceil(x), floor(x))


def log1p(x: Tensor, /) -> Tensor:
    # Below 1e-8, x is nearer to the answer than 1 + x can get.
    return in_float64(lambda x: where(abs(x) < 1e-8, x, pointwise("Log", x + 1)), x)


def isnan(x: Tensor, /) -> Tensor:
    return pointwise("IsNaN", x, dtype=BOOL) if x.dtype.kind == "f" else constant(False)


def isinf(x: Tensor, /) -> Tensor:
    return abs(x) == math.inf if x.dtype.kind == "f" else constant(False)


def isfinite(x: Tensor, /) -> Tensor:
    if x.value is not None:
        return constant(np.isfinite(x.value))
    return abs(x) < math.inf if x.dtype.kind == "f" else constant(True)


def minimum(x: Any, y: Any, /) -> Tensor:
    x, y = alike(x, y)
    return where((x < y) | isnan(x), x, y)


def maximum(x: Any, y: Any, /) -> Tensor:
    x, y = alike(x, y)
    return where((x > y) | isnan(x), x, y)
