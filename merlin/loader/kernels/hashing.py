"""Hashes and permutations. Saved loader states and hash buckets depend on these exact bits."""

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel, load
from merlin.loader.kernels.memory import HostArray, empty

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline
def scramble(value: np.uint64) -> np.uint64:
    """SplitMix64's output function: a bijection in which every bit affects every other."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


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
        values[i] = scramble(values[i] + _GOLDEN)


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
            state = scramble(state ^ np.uint64(load(base + position)))
            position += 8
        tail = np.uint64(0)
        for byte in range(stop - position):
            tail |= np.uint64(data[position + byte]) << np.uint64(8 * byte)
        out[i] = scramble(state ^ tail)
