"""Integers in as few bits as they need, for files that only the cache holds.

They are cut into blocks, so that any stretch can be read and checked by itself. A `BLOCK` describes
each, and the bytes are every value less its block's least. `unpack` trusts the blocks.
"""

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel, stand_in
from merlin.loader.kernels.machine import load8, load32, load64, store8, store32, store64
from merlin.loader.kernels.memory import HostArray, address, empty, items_at

BLOCK = np.dtype([("least", np.int64), ("checksum", np.uint32), ("width", np.uint8)])
BLOCK_ROWS = 128
SLACK = 8
"""The bytes that must follow the last value, so that it can be loaded as a whole word too."""

_BLOCK_BYTES = BLOCK.itemsize
_WIDEST = 56  # With up to 7 bits before it, such a value lies within one word.
_ODD = 0x5851F42D4C957F2D


def pack(values: HostArray) -> tuple[HostArray, HostArray]:
    """The blocks, and the bytes."""
    values = np.ascontiguousarray(values, np.int64)
    blocks = np.empty(-(-len(values) // BLOCK_ROWS), BLOCK)
    out = empty((8 * len(values) + SLACK,), np.uint8)
    return blocks, out[: _pack(address(values), len(values), address(blocks), address(out))]


def packed_bytes(blocks: HostArray, count: int) -> int:
    """What the first `count` values of these blocks take."""
    widths, (whole, rest) = blocks["width"], divmod(count, BLOCK_ROWS)
    bits = sum(widths[:whole].tobytes()) * BLOCK_ROWS + (rest and rest * int(widths[whole]))
    return (bits + 7) // 8


def unpack(blocks: HostArray, packed: HostArray, count: int) -> HostArray | None:
    """The `count` values that end with a block, or None if their bytes are damaged."""
    out = empty((count,), np.int64)
    return out if _unpack(address(blocks), address(packed), count, address(out)) else None


@inline
def _checksum(values: int, count: int) -> int:
    """Fletcher's two sums, which need no table and no multiplication for each value."""
    total = running = 0
    for row in range(count):
        total += load64(values + 8 * row)
        running += total
    return ((total * _ODD + running + running) * _ODD >> 32) & 0xFFFFFFFF


@kernel
def _pack(values: int, count: int, blocks: int, out: int) -> int:
    at = out
    for first in range(0, count, BLOCK_ROWS):
        start, size = values + 8 * first, min(BLOCK_ROWS, count - first)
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
        block = blocks + first // BLOCK_ROWS * _BLOCK_BYTES
        store64(block, least)
        store32(block + 8, _checksum(start, size))
        store8(block + 12, width)
        at += (size * width + 7) >> 3
    return at - out


@stand_in(_pack)
def _pack_in_numpy(values: int, count: int, blocks: int, out: int) -> int:
    numbers, starts = items_at(values, count, 8).view(np.int64), np.arange(0, count, BLOCK_ROWS)
    least = np.minimum.reduceat(numbers, starts)
    rest = (numbers - least.repeat(BLOCK_ROWS)[:count]).view(np.uint64)
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    widths = powers.searchsorted(np.maximum.reduceat(rest, starts), "right").astype(np.uint8)
    widths[widths > _WIDEST] = 64
    described = _blocks_at(blocks, count)
    described["least"], described["width"] = least, widths
    described["checksum"] = _checksums(numbers)
    bits = np.unpackbits(rest.view(np.uint8), bitorder="little")[_kept_bits(widths, count)]
    packed = np.packbits(bits, bitorder="little")
    items_at(out, len(packed), 1).view(np.uint8)[:] = packed
    return len(packed)


@kernel
def _unpack(blocks: int, packed: int, count: int, out: int) -> bool:
    for first in range(0, count, BLOCK_ROWS):
        start, size = out + 8 * first, min(BLOCK_ROWS, count - first)
        block = blocks + first // BLOCK_ROWS * _BLOCK_BYTES
        least, width = load64(block), load8(block + 12)
        mask = -1 if width == 64 else (1 << width) - 1
        for row in range(size):
            bit = row * width
            store64(start + 8 * row, least + ((load64(packed + (bit >> 3)) >> (bit & 7)) & mask))
        if _checksum(start, size) != load32(block + 8):
            return False
        packed += (size * width + 7) >> 3
    return True


@stand_in(_unpack)
def _unpack_in_numpy(blocks: int, packed: int, count: int, out: int) -> bool:
    described = _blocks_at(blocks, count)
    kept = _kept_bits(described["width"], count)
    size, bits = int(np.count_nonzero(kept)), np.zeros(len(kept), np.uint8)
    stored = items_at(packed, -(-size // 8), 1).view(np.uint8)
    bits[kept] = np.unpackbits(stored, count=size, bitorder="little")
    values = items_at(out, count, 8).view(np.int64)
    values[:] = np.packbits(bits, bitorder="little").view(np.int64)
    values += described["least"].repeat(BLOCK_ROWS)[:count]
    return np.array_equal(_checksums(values), described["checksum"])


def _blocks_at(start: int, count: int) -> HostArray:
    return items_at(start, -(-count // BLOCK_ROWS), _BLOCK_BYTES).view(BLOCK)


def _checksums(values: HostArray) -> HostArray:
    rows = np.arange(len(values))
    later = np.minimum(BLOCK_ROWS - rows % BLOCK_ROWS, len(values) - rows)
    sums = np.add.reduceat(values * (_ODD + 2 * later), rows[::BLOCK_ROWS])
    return np.asarray((sums * _ODD >> 32).astype(np.uint32))


def _kept_bits(widths: HostArray, count: int) -> HostArray:
    """For each of the 64 bits of each value, whether it is stored."""
    return (np.arange(64) < widths[:, None]).repeat(BLOCK_ROWS, axis=0)[:count].ravel()
