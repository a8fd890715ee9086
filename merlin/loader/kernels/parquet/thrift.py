"""Picks integers out of Thrift's compact protocol, in which footers and page headers are written.

One loop reads any struct. A table of rules says which fields to keep, and where in a record.
"""

import ctypes
import sys
import zlib
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from merlin.loader.kernels.compiler import kernel, stand_in, subroutine
from merlin.loader.kernels.machine import (
    STACK_BYTES,
    Record,
    load8,
    load64,
    set_bytes,
    stack_space,
    store64,
    varint,
)
from merlin.loader.kernels.memory import HostArray, address
from merlin.loader.kernels.parquet import DECLINED
from merlin.loader.kernels.parquet.codecs import crc32

BOOL, _FALSE, _BYTE, _I16, I32, I64, _DOUBLE, BINARY, _LIST, _SET, _MAP, STRUCT = range(1, 13)
LIST_OF = 16
"""Added to the type of a list's items."""
FORBIDDEN = 64
"""The type of a field whose presence declines the whole struct."""

_MISSING_BYTE = 0x80
MISSING = int(np.full(8, _MISSING_BYTE, np.uint8).view(np.int64)[0])
"""What a record holds for a field that is not there. It is negative."""

_LAST_FIELD = 15  # It has no rule, and stands for all that come later.
_FRAME_BYTES = 24
_MOST_INTERPRETED = 2**20  # Python takes longer over a footer of more bytes than numba to compile.


class Keep(NamedTuple):
    """What to do with one field of a struct.

    An integer or a bool is kept under `name`, bytes as their checksum, and a list of small
    integers as one bit for each.
    In a list of structs with a `name`, each starts a new record, which keeps there how many follow.
    """

    type: int
    name: str | None = None
    fields: Mapping[int, "Keep"] | None = None


def rules_for(record: np.dtype[Record], fields: Mapping[int, Keep]) -> HostArray:
    """`rules[struct, field]` is a type, an offset in the record, and the struct within.

    Struct 0 is any that is skipped, and struct 1 the outermost. Type 0 is any.
    """
    offsets = {name: 8 * number for number, name in enumerate(record.names or ())}
    structs, rules = [{}, fields], []
    for struct in structs:
        rules.append([(0, -1, 0)] * (_LAST_FIELD + 1))
        for number, (kind, name, inner) in struct.items():
            rules[-1][number] = kind, offsets[name] if name else -1, len(structs) if inner else 0
            structs += [inner] if inner else []
    return np.array(rules, np.int64)


def read_records(
    stored: bytes, rules: HostArray, record: np.dtype[Record], count: int
) -> HostArray | None:
    """Up to `count` records from the struct that `stored` begins with, or None if it is odd."""
    records, start = np.empty(1 + count, record), address(np.frombuffer(stored, np.uint8))
    end = _read_records(
        start, start + len(stored), address(rules), address(records), record.itemsize, len(records)
    )
    return None if end == DECLINED else records[1:]  # The first is the outermost struct's own.


@kernel
def _read_records(at: int, end: int, rules: int, record: int, size: int, count: int) -> int:
    return read_struct(at, end, rules, record, size, count)


@stand_in(_read_records)
def _interpret(at: int, end: int, rules: int, record: int, size: int, count: int) -> object:
    """The same code, run by Python with ctypes for its loads and stores."""
    if end - at > _MOST_INTERPRETED:
        return NotImplemented
    stack = np.empty(STACK_BYTES // 8, np.int64)
    words = (ctypes.c_int64 * (sys.maxsize // 8)).from_address(0)
    names: dict[str, Any] = globals() | {
        "load8": (ctypes.c_uint8 * sys.maxsize).from_address(0).__getitem__,
        "load64": lambda place: words[place >> 3],
        "store64": lambda place, value: words.__setitem__(place >> 3, value),
        "set_bytes": ctypes.memset,
        "stack_space": lambda: address(stack),
        "crc32": lambda start, stop: zlib.crc32(ctypes.string_at(start, stop - start)),
    }
    for name in "read_struct", "varint", "_signed":
        names[name] = FunctionType(names[name].py_func.__code__, names)
    return names["read_struct"](at, end, rules, record, size, count)


def struct_as_dict(stored: bytes, at: int) -> tuple[dict[int, Any], int]:
    """For stand-ins: the integers and structs of a page's header by field, and where it ends."""
    fields: dict[int, Any] = {}
    field = 0
    while byte := stored[at]:
        kind, field, at = byte & 15, field + (byte >> 4), at + 1
        if byte < 16 or kind not in (I32, I64, BINARY, STRUCT, BOOL, _FALSE):
            raise ValueError("A page's header has no such field.")
        if kind == STRUCT:
            fields[field], at = struct_as_dict(stored, at)
        elif kind > _FALSE:
            value = shift = 0
            while (byte := stored[at]) > 127:
                value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
            value, at = value | byte << shift, at + 1
            if kind == BINARY:
                at += value
            else:
                fields[field] = value >> 1 ^ -(value & 1)
    return fields, at + 1


@subroutine
def read_struct(at: int, end: int, rules: int, record: int, size: int, count: int) -> int:
    """Fill up to `count` records of `size` bytes, and return where the struct ends."""
    set_bytes(record, _MISSING_BYTE, size * count)
    stack = top = stack_space()
    struct, field, items, kind = 1, 0, 0, 0  # `items` are what is left of a list of `kind`.
    while at < end:
        in_list = items > 0
        if in_list:
            items -= 1
        else:
            byte, at = load8(at), at + 1
            if byte == 0:  # The struct ends.
                if top == stack:
                    return at
                top -= _FRAME_BYTES
                struct, field, items, kind = load64(top), load64(top + 8), load64(top + 16), STRUCT
                continue
            kind, field = byte & 15, field + (byte >> 4)
            if byte < 16:
                field, at = varint(at, end)
                field = _signed(field)
            if not 0 < field < 2**15:
                return DECLINED

        rule = rules + 24 * (struct * (_LAST_FIELD + 1) + min(field, _LAST_FIELD))
        expected, offset = load64(rule), load64(rule + 8)
        if kind == _LIST and not in_list and at < end:
            kind, items, at = load8(at) & 15, load8(at) >> 4, at + 1
            if items == 15:
                items, at = varint(at, end)
            if items < 0 or (expected and expected != LIST_OF + kind):
                return DECLINED
            if offset >= 0 and kind != STRUCT:
                store64(record + offset, 0)
        elif expected and not in_list and expected != (BOOL if kind == _FALSE else kind):
            return DECLINED
        elif _I16 <= kind <= I64:
            value, at = varint(at, end)
            if kind != I64 and value >> 32:
                return DECLINED
            value = _signed(value)
            if offset >= 0:
                bits = load64(record + offset) | 1 << (value if 0 <= value < 62 else 62)
                store64(record + offset, bits if in_list else value)
        elif kind == STRUCT:
            if top + _FRAME_BYTES > stack + STACK_BYTES:
                return DECLINED
            if offset >= 0:
                record, count = record + size, count - 1
                if count == 0:
                    return DECLINED
                store64(record + offset, items)
            store64(top, struct)
            store64(top + 8, field)
            store64(top + 16, items)
            top, struct, field, items = top + _FRAME_BYTES, load64(rule + 16), 0, 0
        elif kind == BINARY:
            length, at = varint(at, end)
            if not 0 <= length <= end - at:
                return DECLINED
            if offset >= 0:
                store64(record + offset, crc32(at, at + length))
            at += length
        elif BOOL <= kind <= _FALSE and not in_list:  # The type is the value.
            if offset >= 0:
                store64(record + offset, kind == BOOL)
        elif BOOL <= kind <= _BYTE or kind == _DOUBLE:
            at += 8 if kind == _DOUBLE else 1
        else:  # Parquet has no maps, sets or lists of lists.
            return DECLINED
    return DECLINED


@subroutine
def _signed(zigzag: int) -> int:
    return (zigzag >> 1 & 2**63 - 1) ^ -(zigzag & 1)
