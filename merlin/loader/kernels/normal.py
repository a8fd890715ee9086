"""Random values that depend only on their place in a table."""

from functools import cache
from statistics import NormalDist

import numpy as np

from merlin.loader.kernels.compiler import kernel
from merlin.loader.kernels.hashing import scramble
from merlin.loader.kernels.memory import HostArray

_STEP_BITS = 11


def truncated_normal(rows: range, dim: int, deviation: float, key: int) -> HostArray:
    """These rows of the float32 table that `key` decides: normal, cut at two deviations."""
    out = np.empty((len(rows), dim), np.float32)
    _draw(rows.start, rows.step, np.uint64(key), _quantiles() * deviation, out)
    return out


@cache
def _quantiles() -> HostArray:
    normal = NormalDist()
    shares = np.linspace(normal.cdf(-2), normal.cdf(2), (1 << _STEP_BITS) + 1)
    return np.array([normal.inv_cdf(share) for share in shares])


@kernel
def _draw(start: int, step: int, key: np.uint64, quantiles: HostArray, out: HostArray) -> None:
    for i in range(len(out)):
        row_key = scramble(key + np.uint64(start + i * step))
        for column in range(out.shape[1]):
            bits = scramble(row_key + np.uint64(column))
            below = np.int64(bits >> np.uint64(64 - _STEP_BITS))
            between = np.int64(bits & np.uint64(0xFFFFFFFF)) * 2.0**-32
            out[i, column] = quantiles[below] + between * (quantiles[below + 1] - quantiles[below])
