"""Loads, stores and calls by address, in which every number is an int64."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from merlin.loader.kernels.compiler import inline

Record = np.void
"""One item of an array of `record_type`, which kernels pass by reference."""

STACK_BYTES = 512
_BYTE, _WORD = ir.IntType(8), ir.IntType(64)


def record_type(*names: str) -> np.dtype[Record]:
    return np.dtype([(name, np.int64) for name in names])


def _loader(bits: int) -> Any:
    def read(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            return builder.zext(builder.load(pointer, align=1), _WORD)

        return types.int64(types.int64), generate

    return intrinsic(read)


def _storer(bits: int) -> Any:
    def write(typing: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
            builder.store(builder.trunc(arguments[1], ir.IntType(bits)), pointer, align=1)

        return types.void(types.int64, types.int64), generate

    return intrinsic(write)


def _gatherer(bits: int) -> Any:
    def gather(typing: Any, out: Any, source: Any, picks: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            item = ir.IntType(bits)
            items = builder.inttoptr(arguments[1], item.as_pointer())
            values = ir.VectorType(item, 4)(ir.Undefined)
            for lane, pick in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
                value = builder.load(builder.gep(items, [pick]), align=1)
                values = builder.insert_element(values, value, _WORD(lane))
            builder.store(values, builder.inttoptr(arguments[0], values.type.as_pointer()), align=1)

        return types.void(types.int64, types.int64, types.UniTuple(types.int64, 4)), generate

    return intrinsic(gather)


def _set_bytes(typing: Any, address: Any, value: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _BYTE.as_pointer())
        cgutils.memset(builder, pointer, arguments[2], builder.trunc(arguments[1], _BYTE))

    return types.void(types.int64, types.int64, types.int64), generate


def _trailing_zeros(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate


def _high_product(typing: Any, one: Any, other: Any) -> Any:
    """The upper half of the product of two uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), _WORD)

    return types.uint64(types.uint64, types.uint64), generate


def _stack_space(typing: Any) -> Any:
    """The address of `STACK_BYTES` that last until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        space = cgutils.alloca_once(builder, _WORD, STACK_BYTES // 8)
        return builder.ptrtoint(space, _WORD)

    return types.int64(), generate


def _call(typing: Any, function: Any, values: Any) -> Any:
    """Call the C function at an address with a tuple of integers and addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * len(values))
        pointer = builder.inttoptr(arguments[0], kind.as_pointer())
        return builder.call(pointer, cgutils.unpack_tuple(builder, arguments[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(values))), generate


load8: Callable[[int], int] = _loader(8)
load32: Callable[[int], int] = _loader(32)
load64: Callable[[int], int] = _loader(64)
store8: Callable[[int, int], None] = _storer(8)
store32: Callable[[int, int], None] = _storer(32)
store64: Callable[[int, int], None] = _storer(64)
set_bytes: Callable[[int, int, int], None] = intrinsic(_set_bytes)
trailing_zeros: Callable[[int], int] = intrinsic(_trailing_zeros)
high_product: Callable[[np.uint64, np.uint64], np.uint64] = intrinsic(_high_product)
stack_space: Callable[[], int] = intrinsic(_stack_space)
call: Callable[[int, tuple[int, ...]], int] = intrinsic(_call)
_gather8, _gather32, _gather64 = map(_gatherer, (8, 32, 64))


@inline
def gather_four(out: int, source: int, width: int, picks: tuple[int, int, int, int]) -> None:
    """Copy the items `picks` of `source`, each of 1, 4 or 8 bytes, to `out` with one store."""
    if width == 4:
        _gather32(out, source, picks)
    elif width == 8:
        _gather64(out, source, picks)
    else:
        _gather8(out, source, picks)


@inline
def varint(at: int, end: int) -> tuple[int, int]:
    """The number at `at`, seven bits to a byte, and what follows it: past `end` if it is broken."""
    value = shift = 0
    while at < end and shift < 64:
        byte = load8(at)
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
        if byte < 128:
            return value, at
    return 0, end + 1
