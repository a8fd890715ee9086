"""Checks and decompresses the bytes of a page."""

from functools import cache
from typing import NamedTuple

import numpy as np

from merlin.loader.kernels.compiler import copy, inline, subroutine
from merlin.loader.kernels.machine import load8, load32, load64, store8, store64, varint
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet import DECLINED


class Zstd(NamedTuple):
    """The addresses of the library's functions, for kernels to call, and the room that it needs."""

    start: int = 0
    decompress: int = 0
    context_bytes: int = 0


@cache
def zstd() -> Zstd:
    """All zeros if zstandard was built without its optional cffi part, or that lacks a function."""
    try:
        from zstandard.backend_cffi import ffi, lib  # Late, since most data has no use for it.

        start, decompress = (
            int(ffi.cast("intptr_t", ffi.addressof(lib, name)))
            for name in ("ZSTD_initStaticDCtx", "ZSTD_decompressDCtx")
        )
        return Zstd(start, decompress, lib.ZSTD_estimateDCtxSize())
    except (ImportError, AttributeError):
        return Zstd()


@subroutine
def snappy(at: int, end: int, out: int, size: int) -> int:
    """Where the `size` bytes are that `at:end` stands for: at `out`, or where they already were."""
    claimed, at = varint(at, min(end, at + 5))
    if claimed != size:
        return DECLINED
    first, stop = out, out + size
    while at < end:
        at, out = _short_elements(at, end, out, first, stop)
        tag, after = load8(at), load32(at + 1)
        kind, length = tag & 3, (tag >> 2) + 1
        if kind == 0:  # Literal bytes.
            at += 1
            if length > 60:
                at += length - 60
                length = (after & (1 << 8 * (length - 60)) - 1) + 1
            if length > end - at or length > stop - out:
                return DECLINED
            if length == size and at + length == end:
                return at
            source, distance, at = at, length, at + length
        else:  # Bytes that were written `distance` ago.
            if kind == 1:
                length, distance, at = (tag >> 2 & 7) + 4, tag >> 5 << 8 | after & 255, at + 2
            else:
                distance, at = (after & 0xFFFF, at + 3) if kind == 2 else (after, at + 5)
            if not 0 < distance <= out - first or length > stop - out:
                return DECLINED
            source = out - distance
        if length <= min(16, distance):
            low, high = load64(source), load64(source + 8)
            store64(out, low)
            store64(out + 8, high)
        elif length <= distance:
            copy(out, source, length)
        elif distance >= 8:  # It repeats what it has just written.
            for i in range(0, length, 8):
                store64(out + i, load64(source + i))
        else:
            for i in range(length):
                store8(out + i, load8(source + i))
        out += length
    return first if out == stop and at == end else DECLINED


def _tag_table() -> HostArray:
    """For each tag: its length, a mask for the distance after it, and its own part of that."""
    kind, rest = np.arange(256) & 3, np.arange(256) >> 2
    lengths = np.choose(kind, [rest + 1, (rest & 7) + 4, rest + 1, 255])
    masks, highs = np.choose(kind, [0, 0xFF, 0xFFFF, 0]), (kind == 1) * (rest >> 3 << 8)
    return np.array(lengths | masks << 16 | highs << 32, np.int64)


_TAGS = _tag_table()


@inline
def _short_elements(at: int, end: int, out: int, first: int, stop: int) -> tuple[int, int]:
    """Do those of up to 16 bytes, but never the last. No branch tells a literal from a copy,
    since a dictionary's come in no order that the processor could learn."""
    tags = np.int64(_TAGS.ctypes.data).item()
    while at + 20 < end and out + 16 <= stop:
        word = load32(at)
        kind, entry = word & 3, load64(tags + 8 * (word & 255))
        length, distance = entry & 255, word >> 8 & entry >> 16 & 0xFFFF | entry >> 32
        literal = -np.int64(kind == 0).item()  # A mask.
        if (length > 16) | (distance > out - first) | (distance - 16 * literal < length):
            break
        source = at + 1 & literal | out - distance & ~literal
        low, high = load64(source), load64(source + 8)
        store64(out, low)
        store64(out + 8, high)
        out, at = out + length, at + 1 + kind + ((word >> 2 & 63) + 1 & literal)
    return at, out


def _crc_tables() -> HostArray:
    """`tables[n, byte]` is what a byte adds to the checksum when `n` more follow it."""
    table = np.arange(256, dtype=np.uint32)
    tables = []
    for _ in range(16):
        for _ in range(8):
            table = table >> 1 ^ (table & 1) * np.uint32(0xEDB88320)
        tables.append(table)
    return np.array(tables, np.uint32)


_CRC_TABLES = _crc_tables()


@subroutine
def crc32(at: int, end: int) -> int:
    """zlib's checksum, 16 bytes at a time. zlib's own can be reached only through the GIL."""
    tables, crc = np.int64(_CRC_TABLES.ctypes.data).item(), 0xFFFFFFFF
    while at + 16 <= end:
        low, high, crc = load64(at) ^ crc, load64(at + 8), 0
        for byte in range(8):
            crc ^= load32(tables + 1024 * (7 - byte) + 4 * (high >> 8 * byte & 255))
        for byte in range(8):
            crc ^= load32(tables + 1024 * (15 - byte) + 4 * (low >> 8 * byte & 255))
        at += 16
    while at < end:
        crc, at = crc >> 8 ^ load32(tables + 4 * ((crc ^ load8(at)) & 255)), at + 1
    return crc ^ 0xFFFFFFFF
