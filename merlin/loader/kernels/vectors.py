"""Adding one short vector to another.

Left to the compiler, such a loop spends longer on checks for overlap and on its remainder than on
the additions. Here the vector instructions are spelled out, and LLVM fits them to the processor.
"""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from merlin.loader.kernels.compiler import inline
from merlin.loader.kernels.memory import HostArray


def _as_floats(builder: Any, values: Any, stored: Any) -> Any:
    """numba has no 16-bit floats, so float16 arrives as uint16 bits, and bfloat16 as int16."""
    if stored not in (types.uint16, types.int16):
        return values
    words, floats = (
        ir.VectorType(kind, values.type.count) for kind in (ir.IntType(32), ir.FloatType())
    )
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


def _adder(lanes: int) -> Any:
    def add(typing: Any, out: Any, at: Any, source: Any, start: Any, weight: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            def pointer(kind: Any, array: Any, index: Any) -> Any:
                first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
                vector = ir.VectorType(context.get_data_type(kind.dtype), lanes)
                return builder.bitcast(first, vector.as_pointer())

            target = pointer(out, *arguments[:2])
            total = builder.load(target, align=1)
            values = builder.load(pointer(source, *arguments[2:4]), align=1)
            first = builder.insert_element(total, arguments[4], ir.IntType(32)(0))
            weights = builder.shuffle_vector(
                first, first, ir.VectorType(ir.IntType(32), lanes)([0] * lanes)
            )
            scaled = builder.fmul(weights, _as_floats(builder, values, source.dtype))
            builder.store(builder.fadd(total, scaled), target, align=1)

        return types.void(out, types.int64, source, types.int64, out.dtype), generate

    return intrinsic(add)


_add_64, _add_32, _add_8, _add_1 = map(_adder, (64, 32, 8, 1))


@inline
def add_scaled(
    out: HostArray, at: int, source: HostArray, start: int, size: int, weight: float
) -> None:
    """`out.flat[at:at + size] += weight * source.flat[start:start + size]`. Trusts the ranges."""
    done = 0
    while size - done >= 64:
        _add_64(out, at + done, source, start + done, weight)
        done += 64
    if size & 32:
        _add_32(out, at + done, source, start + done, weight)
        done += 32
    for _ in range(size >> 3 & 3):
        _add_8(out, at + done, source, start + done, weight)
        done += 8
    for lane in range(size & 7):
        _add_1(out, at + done + lane, source, start + done + lane, weight)
