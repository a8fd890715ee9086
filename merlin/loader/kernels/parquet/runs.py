"""Parquet's encoding of small integers, in which levels, bools and dictionary indices are stored.

It is a series of runs. A run either repeats one value or packs its values `bits` apiece, in eights.
"""

from merlin.loader.kernels.compiler import inline, subroutine, variable
from merlin.loader.kernels.machine import (
    gather_four,
    load8,
    load32,
    load64,
    set_bytes,
    store64,
    trailing_zeros,
    varint,
)
from merlin.loader.kernels.parquet import DECLINED

_PACKED = -1
_MAX_INDEX_BITS = 28  # So that two indices fit in one load, wherever in a byte they start.


@inline
def _run(at: int, end: int, bits: int, wanted: int) -> tuple[int, int, int, int]:
    """The run at `at`: how many of the `wanted` values it has, which is 0 if it is broken; the
    value that it repeats, or `_PACKED`; where its values are; and where the next run is."""
    header, at = varint(at, min(end, at + 5))
    if header & 1:
        length, value, size = (header >> 1) * 8, _PACKED, (header >> 1) * bits
    else:
        length, size = header >> 1, (bits + 7) >> 3
        value = load32(at) & (1 << 8 * size) - 1
    is_sound = at + size <= end and length < 2**31 and value < 1 << bits
    return min(length, wanted) if is_sound else 0, value, at, at + size


@inline
def repeats(at: int, end: int, value: int, count: int) -> bool:
    """Whether the first run is `count` times `value`, the highest level: 1, 2 or 3."""
    length, repeated, _, _ = _run(at, end, 1 + (value > 1), count)
    return length == count and repeated == value


@subroutine
def unpack(at: int, bits: int, count: int, out: int) -> None:
    """Give a byte to each of `count` packed values of 1 or 2 bits. Trusts that they are there."""
    fours = ((1 << 4 * bits) - 1) * 0x0000000100000001
    twos = ((1 << 2 * bits) - 1) * 0x0001000100010001
    ones = ((1 << bits) - 1) * 0x0101010101010101
    for eight in range((count + 7) >> 3):
        word = load32(at + eight * bits) & (1 << 8 * bits) - 1
        word = (word | word << 32 - 4 * bits) & fours
        word = (word | word << 16 - 2 * bits) & twos
        store64(out + 8 * eight, (word | word << 8 - bits) & ones)


@subroutine
def decode_bytes(at: int, end: int, bits: int, count: int, out: int) -> bool:
    """Give a byte to each of `count` values of 1 or 2 bits."""
    while count:
        length, value, packed, at = _run(at, end, bits, count)
        if length == 0:
            return False
        if value == _PACKED:
            unpack(packed, bits, length, out)
        else:
            set_bytes(out, value, length)
        out, count = out + length, count - length
    return True


@subroutine
def find_zeros(at: int, end: int, count: int, out: int, most: int) -> int:
    """Store as int64 where the zeros are among `count` values of one bit, and return how many."""
    found = position = 0
    while position < count:
        length, value, packed, at = _run(at, end, variable(1), count - position)
        if length == 0:
            return DECLINED
        for first in range(0, 0 if value == 1 else length, 64):
            zeros = ~load64(packed + (first >> 3)) if value == _PACKED else -1
            if length - first < 64:
                zeros &= ~(-1 << length - first)
            while zeros:
                if found == most:
                    return DECLINED
                bit = trailing_zeros(zeros)
                store64(out + 8 * found, position + first + bit)
                found, zeros = found + 1, zeros ^ 1 << bit
        position += length
    return found


@subroutine
def look_up(
    at: int, end: int, count: int, dictionary: int, entries: int, width: int, out: int
) -> bool:
    """Store the dictionary's entry for each of `count` indices, as each is unpacked."""
    bits, at = load8(at), at + 1
    if bits > _MAX_INDEX_BITS or (count and at > end):
        return False
    while count:
        length, index, packed, at = _run(at, end, bits, count)
        if length == 0 or index >= entries:
            return False
        done = 0
        if index == _PACKED and width == 4:
            done = _look_up_eights(packed, bits, length, dictionary, entries, 4, out)
        elif index == _PACKED and width == 8:
            done = _look_up_eights(packed, bits, length, dictionary, entries, 8, out)
        for i in range(done, length):
            entry = _index(packed, bits, i) & (1 << bits) - 1 if index == _PACKED else index
            if entry >= entries:
                return False
            store64(out + i * width, load64(dictionary + entry * width))
        out, count = out + length * width, count - length
    return True


@inline
def _look_up_eights(
    at: int, bits: int, count: int, dictionary: int, entries: int, width: int, out: int
) -> int:
    """Do whole eights, whose shifts are all alike, up to any bad index. Return how many values."""
    mask = (1 << bits) - 1
    for done in range(0, count - 7, 8):
        for half in range(2):
            low, high = _index(at, bits, 4 * half), _index(at, bits, 4 * half + 2)
            a, b, c, d = low & mask, low >> bits & mask, high & mask, high >> bits & mask
            if a >= entries or b >= entries or c >= entries or d >= entries:
                return done
            gather_four(out + (done + 4 * half) * width, dictionary, width, (a, b, c, d))
        at += bits
    return count & ~7


@inline
def _index(at: int, bits: int, number: int) -> int:
    """A word that begins with one of the packed values."""
    return load64(at + (number * bits >> 3)) >> (number * bits & 7)
