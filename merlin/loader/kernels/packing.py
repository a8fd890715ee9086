"""Integers in as few bits as they need, for files that only the cache holds.

They are cut into blocks. The bytes are each block's least value, each block's width in bits, and
then every value less its block's least. `unpack` trusts them.
"""

import numpy as np

from merlin.loader.kernels.compiler import kernel, stand_in
from merlin.loader.kernels.machine import load8, load64, store8, store64
from merlin.loader.kernels.memory import HostArray, address, empty, items_at

_BLOCK = 128
_WIDEST = 56  # With up to 7 bits before it, such a value lies within one word.


def pack(values: HostArray) -> HostArray:
    values = np.ascontiguousarray(values, np.int64)
    out = empty((9 * len(values) + 32,), np.uint8)
    return out[: _pack(address(values), len(values), address(out))]


def unpack(packed: HostArray, count: int) -> HostArray:
    _unpack(address(packed), count, address(out := empty((count,), np.int64)))
    return out


@kernel
def _pack(values: int, count: int, out: int) -> int:
    blocks = (count + _BLOCK - 1) // _BLOCK
    at = out + 9 * blocks
    for block in range(blocks):
        start, size = values + 8 * _BLOCK * block, min(_BLOCK, count - _BLOCK * block)
        least = most = load64(start)
        for row in range(size):
            value = load64(start + 8 * row)
            least, most = min(least, value), max(most, value)
        span, width = most - least, 0
        while width <= _WIDEST and span >> width:
            width += 1
        if width > _WIDEST:
            width = 64
            for row in range(size):
                store64(at + 8 * row, load64(start + 8 * row) - least)
        else:
            word = 0
            for row in range(size):
                bit = row * width
                word |= (load64(start + 8 * row) - least) << (bit & 7)
                store64(at + (bit >> 3), word)
                word >>= ((bit & 7) + width) & 56
        store64(out + 8 * block, least)
        store8(out + 8 * blocks + block, width)
        at += (size * width + 7) >> 3
    store64(at, 0)  # So that the last values can be loaded as whole words too.
    return at + 8 - out


@stand_in(_pack)
def _pack_in_numpy(values: int, count: int, out: int) -> int:
    numbers, starts = items_at(values, count, 8).view(np.int64), np.arange(0, count, _BLOCK)
    least = np.minimum.reduceat(numbers, starts)
    rest = (numbers - least.repeat(_BLOCK)[:count]).view(np.uint64)
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    widths = powers.searchsorted(np.maximum.reduceat(rest, starts), "right").astype(np.uint8)
    widths[widths > _WIDEST] = 64
    bits = np.unpackbits(rest.view(np.uint8), bitorder="little")[_kept_bits(widths, count)]
    parts = least.view(np.uint8), widths, np.packbits(bits, bitorder="little"), np.zeros(8, "u1")
    size = sum(map(len, parts))
    np.concatenate(parts, out=items_at(out, size, 1).view(np.uint8))
    return size


@kernel
def _unpack(packed: int, count: int, out: int) -> None:
    blocks = (count + _BLOCK - 1) // _BLOCK
    at = packed + 9 * blocks
    for block in range(blocks):
        start, size = out + 8 * _BLOCK * block, min(_BLOCK, count - _BLOCK * block)
        least, width = load64(packed + 8 * block), load8(packed + 8 * blocks + block)
        mask = -1 if width == 64 else (1 << width) - 1
        for row in range(size):
            bit = row * width
            store64(start + 8 * row, least + ((load64(at + (bit >> 3)) >> (bit & 7)) & mask))
        at += (size * width + 7) >> 3


@stand_in(_unpack)
def _unpack_in_numpy(packed: int, count: int, out: int) -> None:
    blocks = -(-count // _BLOCK)
    least = items_at(packed, blocks, 8).view(np.int64)
    kept = _kept_bits(items_at(packed + 8 * blocks, blocks, 1).view(np.uint8), count)
    size, bits = int(np.count_nonzero(kept)), np.zeros(len(kept), np.uint8)
    stored = items_at(packed + 9 * blocks, -(-size // 8), 1).view(np.uint8)
    bits[kept] = np.unpackbits(stored, count=size, bitorder="little")
    rest = np.packbits(bits, bitorder="little").view(np.int64)
    items_at(out, count, 8).view(np.int64)[:] = rest + least.repeat(_BLOCK)[:count]


def _kept_bits(widths: HostArray, count: int) -> HostArray:
    """For each of the 64 bits of each value, whether it is stored."""
    return (np.arange(64) < widths[:, None]).repeat(_BLOCK, axis=0)[:count].ravel()
