"""log(1 + x) for float32, with the same bits on every processor, fused or not."""

from typing import Any

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel, stand_in
from merlin.loader.kernels.memory import HostArray, empty

_LN_2 = float(np.log(2))
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))


def log1p(values: HostArray) -> HostArray:
    """For values above -1."""
    out = empty(values.shape, np.float32)
    _log1p_each(values.ravel(), out.ravel())
    return out


@kernel
def _log1p_each(values: HostArray, out: HostArray) -> None:
    for i in range(len(values)):
        out[i] = log1p_of(np.float64(values[i]))


@inline
def log1p_of(x: Any) -> Any:
    """To 12 digits, without a call or a branch, so that a loop over it is vectorised."""
    bits = np.float64(1 + x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # From sqrt(1/2) to sqrt(2).
    excess = mantissa - 1 if exponent else x
    s = excess / (2 + excess)
    z = s * s
    series = 1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z / 13)))))
    result = np.int32(exponent) * _LN_2 + 2 * s * series
    return np.float32(result if (x < np.inf) & (x != 0) else x)


@stand_in(_log1p_each)
def _log1p_in_numpy(values: HostArray, out: HostArray) -> None:
    x = values.astype(np.float64)
    bits = (1 + x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    excess = np.where(exponent, (bits - (exponent << 52)).view(np.float64) - 1, x)
    s = excess / (2 + excess)
    z, series = s * s, s * s / 13
    for odd in range(11, 1, -2):
        series = z * (1 / odd + series)
    out[:] = np.where((x < np.inf) & (x != 0), exponent * _LN_2 + 2 * s * (1 + series), x)
