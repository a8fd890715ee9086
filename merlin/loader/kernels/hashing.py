"""Hashes, and the permutations and random values that come from them.

Saved loader states, hash buckets and tables' first values depend on these exact bits.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel
from merlin.loader.kernels.machine import load64
from merlin.loader.kernels.memory import HostArray, empty

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_STEP_BITS = 11  # Normal values are interpolated between 2**11 steps of quantiles.


@inline
def scramble(value: np.uint64) -> np.uint64:
    """SplitMix64's output function: a bijection in which every bit affects every other."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inline
def hash_integer(value: int) -> np.uint64:
    return scramble(np.uint64(value) + _GOLDEN)


def permutation(size: int, key: int) -> HostArray:
    """`range(size)` as uint32, in the order that the 64-bit `key` decides."""
    order = empty((size,), np.uint32)
    _shuffle(order, np.uint64(key))
    return order


@kernel
def _shuffle(order: HostArray, state: np.uint64) -> None:
    for position in range(len(order)):
        state += _GOLDEN
        other = ((scramble(state) >> np.uint64(32)) * np.uint64(position + 1)) >> np.uint64(32)
        order[position] = order[other]
        order[other] = position


def hash_integers(values: HostArray) -> HostArray:
    """A uint64 hash of each value of a 1-D integer array, whatever its width."""
    hashes = values.astype(np.uint64)
    _hash_in_place(hashes)
    return hashes


@kernel
def _hash_in_place(values: HostArray) -> None:
    for i in range(len(values)):
        values[i] = hash_integer(values[i])


def hash_strings(data: HostArray, offsets: HostArray, salt: int = 0) -> HostArray:
    """A uint64 hash of each `data[offsets[i]:offsets[i + 1]]`. Trusts the offsets."""
    hashes = empty((len(offsets) - 1,), np.uint64)
    _hash_strings(data, offsets, np.uint64(salt), hashes)
    return hashes


@kernel
def _hash_strings(data: HostArray, offsets: HostArray, salt: np.uint64, out: HostArray) -> None:
    base = np.int64(data.ctypes.data)
    for i in range(len(out)):
        position, stop = offsets[i], offsets[i + 1]
        state = (salt + np.uint64(stop - position + 1)) * _GOLDEN
        while position + 8 <= stop:
            state = scramble(state ^ np.uint64(load64(base + position)))
            position += 8
        tail = np.uint64(0)
        for byte in range(stop - position):
            tail |= np.uint64(data[position + byte]) << np.uint64(8 * byte)
        out[i] = scramble(state ^ tail)


def truncated_normal(rows: HostArray, dim: int, deviation: float, key: int) -> HostArray:
    """These int64 rows of the float32 table that `key` decides: normal, cut at two deviations."""
    out = np.empty((len(rows), dim), np.float32)
    _draw(rows, np.uint64(key), _quantiles() * deviation, out)
    return out


@cache
def _quantiles() -> HostArray:
    normal = NormalDist()
    shares = np.linspace(normal.cdf(-2), normal.cdf(2), (1 << _STEP_BITS) + 1)
    return np.array([normal.inv_cdf(share) for share in shares])


@kernel
def _draw(rows: HostArray, key: np.uint64, quantiles: HostArray, out: HostArray) -> None:
    for i in range(len(out)):
        row_key = scramble(key + np.uint64(rows[i]))
        for column in range(out.shape[1]):
            bits = scramble(row_key + np.uint64(column))
            below = np.int64(bits >> np.uint64(64 - _STEP_BITS))
            between = np.int64(bits & np.uint64(0xFFFFFFFF)) * 2.0**-32
            out[i, column] = quantiles[below] + between * (quantiles[below + 1] - quantiles[below])
