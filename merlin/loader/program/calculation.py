"""The arithmetic of expressions. Floats may become infinite or NaN, but no integer may wrap."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.arrays.device import dtype_of
from merlin.loader.columns.convert import DType, integer_range
from merlin.loader.kernels import opcodes
from merlin.loader.kernels.logarithm import log1p
from merlin.loader.kernels.opcodes import Operation
from merlin.loader.program.elementwise import InExpression, cast, example, like
from merlin.loader.program.values import Step


class _Calculation(InExpression):
    """Of floats or integers. Its errors quote the expression, by which its result is named."""

    code: ClassVar[int | None] = None

    def faults(self, xp: Any, result: Array, x: Array, /, *others: Any) -> Array | None:
        return None if dtype_of(x).kind == "f" else self.overflows(xp, result, x, *others)

    def overflows(self, xp: Any, result: Array, x: Array, /, *others: Any) -> Array | None:
        return None

    def problem(self, dtype: DType) -> str:
        return f"for which the result overflows {dtype}"

    def operations(self, dtype: DType, *constants: Any) -> list[Operation] | None:
        if self.code is None:
            return None
        operations = opcodes.with_constants(Operation(self.code), dtype, *constants)
        if dtype.kind != "f" and (dtype.itemsize < 8 or self.code == opcodes.ABSOLUTE):
            least, most = integer_range(dtype)
            operations.append(Operation(opcodes.CHECK_VALID, max(least, -most), most))
        return operations

    def _error(self, step: Step, operands: Sequence[Array], errors: Array) -> ValueError:
        (made,), found = step.makes, " and ".join(str(example(one, errors)) for one in operands)
        return ValueError(f"{made.name} overflows {made.dtype} for {found}. {self.remedy}".strip())


class Plus(_Calculation):
    code = opcodes.ADD

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x + y

    def overflows(self, xp: Any, result: Array, x: Array, y: Array) -> Array:
        return (result < x) != (y < like(y, 0))


class Minus(_Calculation):
    code = opcodes.SUBTRACT

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x - y

    def overflows(self, xp: Any, result: Array, x: Array, y: Array) -> Array:
        return (result > x) != (y < like(y, 0))


class Times(_Calculation):
    code = opcodes.MULTIPLY

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x * y

    def overflows(self, xp: Any, result: Array, x: Array, y: Array) -> Array:
        # A product that has wrapped is off by twice this or more, and floats round far less.
        error = cast(x, np.float64) * cast(y, np.float64) - cast(result, np.float64)
        return xp.abs(error) > like(error, 2.0 ** (8 * dtype_of(x).itemsize - 1))


class Quotient(_Calculation):
    """Of floats."""

    code = opcodes.DIVIDE

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x / y


class FloorQuotient(_Calculation):
    """Of integers. A divisor of 0 counts as 1, so whoever emits it makes that a null first."""

    code = opcodes.DIVIDE

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x // _divisor(xp, x, y)

    def overflows(self, xp: Any, result: Array, x: Array, y: Array) -> Array | None:
        return _is_too_large(x, y) if dtype_of(x).kind == "i" else None


class Remainder(_Calculation):
    """That of `FloorQuotient`, which has the sign of the divisor."""

    code = opcodes.REMAINDER

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x % _divisor(xp, x, y)


class Absolute(_Calculation):
    code = opcodes.ABSOLUTE

    def apply(self, xp: Any, x: Array) -> Array:
        return xp.abs(x)

    def overflows(self, xp: Any, result: Array, x: Array) -> Array:
        return result < like(x, 0)


class Floor(_Calculation):
    """Of floats, like those that follow."""

    code = opcodes.FLOOR

    def apply(self, xp: Any, x: Array) -> Array:
        return xp.floor(x)


class Root(_Calculation):
    code = opcodes.ROOT

    def apply(self, xp: Any, x: Array) -> Array:
        return xp.sqrt(x)


class Exponential(_Calculation):
    def apply(self, xp: Any, x: Array) -> Array:
        return xp.exp(x)


class Logarithm(_Calculation):
    """`Log1p`, for which no value is an error."""

    def apply(self, xp: Any, x: Array) -> Array:
        return xp.log1p(x)

    def on_host(self, x: Array) -> Array:
        if x.dtype != np.float32:
            return self.apply(np, x)
        result, outside = log1p(x), x <= -1
        result[outside] = np.log1p(x[outside])
        return result

    def operations(self, dtype: DType, *constants: Any) -> list[Operation] | None:
        return [Operation(opcodes.LOG)] if dtype == np.float32 else None


def _is_too_large(x: Array, y: Array) -> Array:
    return (x == like(x, integer_range(dtype_of(x))[0])) & (y == like(y, -1))


def _divisor(xp: Any, x: Array, y: Array) -> Array:
    """With 1 wherever a processor would trap."""
    traps = y == like(y, 0)
    if dtype_of(x).kind == "i":
        traps = traps | _is_too_large(x, y)
    return xp.where(traps, like(y, 1), y)
