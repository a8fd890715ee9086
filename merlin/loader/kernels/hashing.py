"""Hashes, and the permutations and random values that come from them.

Saved loader states, hash buckets and tables' first values depend on these exact bits.
"""

import inspect
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel, stand_in
from merlin.loader.kernels.machine import load64
from merlin.loader.kernels.memory import HostArray, empty

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)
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


@inline
def _draw_below(bound: int, state: np.uint64) -> np.uint64:
    return ((scramble(state) >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32)


scramble_each: Callable[[HostArray], HostArray] = inspect.unwrap(scramble)
"""For stand-ins: its Python function serves an array of uint64 too."""


def permutation(size: int, key: int) -> HostArray:
    """`range(size)` as uint32, in the order that the 64-bit `key` decides."""
    order = empty((size,), np.uint32)
    _shuffle(order, np.uint64(key))
    return order


@kernel
def _shuffle(order: HostArray, state: np.uint64) -> None:
    for position in range(len(order)):
        state += _GOLDEN
        other = _draw_below(position + 1, state)
        order[position] = order[other]
        order[other] = position


@stand_in(_shuffle)
def _shuffle_in_numpy(order: HostArray, state: np.uint64) -> None:
    """A place ends with the last position that drew it, or else with what moved to it."""
    counts, half = np.arange(1, len(order) + 1, dtype=np.uint64), np.uint64(32)
    draws = (scramble_each(state + counts * _GOLDEN) >> half) * counts >> half
    pairs = np.sort(draws << half | counts - np.uint64(1))
    others, positions = (pairs >> half).astype(np.uint32), pairs.astype(np.uint32)
    # What moves is the position that drew the same place before, or else what moved to that place.
    is_again = np.append(False, others[1:] == others[:-1])[: len(order)]
    order[positions] = np.where(is_again, np.roll(positions, 1), others)
    is_known = np.empty(len(order), bool)
    is_known[positions] = is_again | (others == positions)
    while len(waiting := np.flatnonzero(~is_known)):
        is_known[waiting], order[waiting] = is_known[order[waiting]], order[order[waiting]]
    is_last = ~np.roll(is_again, -1)
    order[others[is_last]] = positions[is_last]


def shuffle_spans(values: HostArray, offsets: HostArray, key: int) -> None:
    """Shuffle each `values[offsets[i]:offsets[i + 1]]` in place."""
    _shuffle_spans(values, offsets, np.uint64(key))


@kernel
def _shuffle_spans(values: HostArray, offsets: HostArray, state: np.uint64) -> None:
    for span in range(len(offsets) - 1):
        own = values[offsets[span] : offsets[span + 1]]
        for position in range(len(own)):
            state += _GOLDEN
            other = _draw_below(position + 1, state)
            own[position], own[other] = own[other], own[position]


@stand_in(_shuffle_spans)
def _shuffle_spans_in_numpy(values: HostArray, offsets: HostArray, state: np.uint64) -> None:
    for start, stop in pairwise(offsets.tolist()):
        order = np.empty(stop - start, np.uint32)
        _shuffle_in_numpy(order, state + np.uint64(start - offsets[0]) * _GOLDEN)
        values[start:stop] = values[start:stop][order]


def hash_integers(values: HostArray) -> HostArray:
    """A uint64 hash of each value of a 1-D integer array, whatever its width."""
    hashes = values.astype(np.uint64)
    _hash_in_place(hashes)
    return hashes


@kernel
def _hash_in_place(values: HostArray) -> None:
    for i in range(len(values)):
        values[i] = hash_integer(values[i])


@stand_in(_hash_in_place)
def _hash_in_numpy(values: HostArray) -> None:
    values[:] = scramble_each(values + _GOLDEN)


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


@stand_in(_hash_strings)
def _hash_strings_in_numpy(
    data: HostArray, offsets: HostArray, salt: np.uint64, out: HostArray
) -> None:
    padded = np.append(data[offsets[0] : offsets[-1]], np.zeros(8, np.uint8))
    words = np.ndarray(len(padded) - 7, np.uint64, padded.data, strides=(1,))
    rows, at, left = np.arange(len(out)), offsets[:-1] - offsets[0], np.diff(offsets)
    out[:] = (salt + (left + 1).astype(np.uint64)) * _GOLDEN
    while len(rows):
        out[rows] = scramble_each(out[rows] ^ words[at] & _LOW_BYTES[np.minimum(left, 8)])
        goes_on = left >= 8
        rows, at, left = rows[goes_on], at[goes_on] + 8, left[goes_on] - 8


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
