"""A running sum of short vectors, held in the processor's registers.

Left to the compiler, such a loop goes through memory, and spends longer on checks for overlap and
on its remainder than on the additions. Here the vector instructions are spelled out, and LLVM fits
them to the processor. Their width is the length of the tuple `lanes`, so it is part of a kernel's
type. All of these trust their indices.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

_WORD = ir.IntType(32)


def lanes_for(size: int) -> tuple[int, ...]:
    """The widest of a few widths that fits a vector of `size` numbers."""
    return (0,) * next((width for width in (64, 32, 16, 8) if width <= size), 1)


def _new_sum(typing: Any, lanes: Any, like: Any) -> Any:
    """A sum of zeros, of the dtype of the array `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = context.get_data_type(like.dtype)
        vector = ir.VectorType(number, len(lanes))
        total = cgutils.alloca_once(builder, vector)
        builder.store(vector(None), total)
        return builder.bitcast(total, number.as_pointer())

    return CPointer(like.dtype)(lanes, like), generate


def _add_scaled(typing: Any, lanes: Any, total: Any, source: Any, start: Any, weight: Any) -> Any:
    """`total += weight * source.flat[start:start + len(lanes)]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        held = _as_vector(builder, arguments[1], context.get_data_type(total.dtype), len(lanes))
        values = builder.load(_at(context, builder, source, arguments[2:4], len(lanes)), align=1)
        weights = _spread(builder, arguments[4], len(lanes))
        scaled = builder.fmul(weights, _as_floats(builder, values, source.dtype))
        builder.store(builder.fadd(builder.load(held), scaled), held)

    return types.void(lanes, total, source, types.int64, total.dtype), generate


def _store_divided(typing: Any, lanes: Any, total: Any, out: Any, start: Any, divisor: Any) -> Any:
    """`out.flat[start:start + len(lanes)] = total / divisor`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        held = _as_vector(builder, arguments[1], context.get_data_type(total.dtype), len(lanes))
        result = builder.fdiv(builder.load(held), _spread(builder, arguments[4], len(lanes)))
        builder.store(result, _at(context, builder, out, arguments[2:4], len(lanes)), align=1)

    return types.void(lanes, total, out, types.int64, total.dtype), generate


new_sum: Callable[..., Any] = intrinsic(_new_sum)
add_scaled: Callable[..., None] = intrinsic(_add_scaled)
store_divided: Callable[..., None] = intrinsic(_store_divided)


def _as_vector(builder: Any, pointer: Any, number: Any, width: int) -> Any:
    return builder.bitcast(pointer, ir.VectorType(number, width).as_pointer())


def _at(context: Any, builder: Any, kind: Any, place: Any, width: int) -> Any:
    array, index = place
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return _as_vector(builder, first, context.get_data_type(kind.dtype), width)


def _spread(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, width)(None))


def _as_floats(builder: Any, values: Any, stored: Any) -> Any:
    """numba has no 16-bit floats, so float16 arrives as uint16 bits, and bfloat16 as int16."""
    if stored not in (types.uint16, types.int16):
        return values
    words, floats = (ir.VectorType(kind, values.type.count) for kind in (_WORD, ir.FloatType()))
    bits = builder.shl(builder.sext(values, words), words([16] * words.count))
    if stored == types.int16:
        return builder.bitcast(bits, floats)

    def all_lanes(value: int) -> Any:
        return words([value] * words.count)

    # The sign, exponent and fraction in their float32 places; the product then fixes the bias.
    bits = builder.and_(builder.ashr(bits, all_lanes(3)), all_lanes(0x8FFFE000))
    exponent = all_lanes(0x0F800000)
    infinite = builder.icmp_unsigned("==", builder.and_(bits, exponent), exponent)
    bits = builder.select(infinite, builder.or_(bits, all_lanes(0x7F800000)), bits)
    return builder.fmul(builder.bitcast(bits, floats), floats([2.0**112] * words.count))
