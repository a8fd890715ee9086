"""The elementwise instructions on numbers: arithmetic, conversions and checks."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.arrays.device import device_of, dtype_of
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.convert import DType, in_range, integer_range
from merlin.loader.kernels import opcodes
from merlin.loader.kernels.logarithm import log1p
from merlin.loader.kernels.opcodes import Operation
from merlin.loader.program.elementwise import Elementwise, cast, like
from merlin.loader.program.values import Nulls


class _OnFloats(Elementwise):
    def result_type(self, dtype: DType) -> DType:
        if dtype.kind != "f":
            raise TypeError(f"{type(self).__name__} takes floats, not {dtype}. Convert them first.")
        return dtype


class _Arithmetic(_OnFloats):
    """Finite operands must have a finite result."""

    code: ClassVar[int]

    def faults(self, xp: Any, result: Array, x: Array, y: Array) -> Array:
        wrong = xp.isfinite(x) & ~xp.isfinite(result)
        return wrong & xp.isfinite(y) if y.shape == x.shape else wrong  # A constant is no excuse.

    def problem(self, dtype: DType) -> str:
        return "whose result is not finite"

    def operations(self, dtype: DType, *constants: Any) -> list[Operation] | None:
        operation = Operation(self.code, first=True, spares_nulls=True)
        return opcodes.with_constants(operation, dtype, *constants)


class Add(_Arithmetic):
    code = opcodes.ADD

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x + y


class Subtract(_Arithmetic):
    code = opcodes.SUBTRACT

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x - y


class Multiply(_Arithmetic):
    code = opcodes.MULTIPLY

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x * y


class Divide(_Arithmetic):
    code = opcodes.DIVIDE

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x / y


class Log1p(_OnFloats):
    def apply(self, xp: Any, x: Array) -> Array:
        return xp.log1p(x)

    def on_host(self, x: Array) -> Array:
        return log1p(x) if x.dtype == np.float32 else self.apply(np, x)

    def faults(self, xp: Any, result: Array, x: Array) -> Array:
        return x <= -1.0

    def problem(self, dtype: DType) -> str:
        return "but log(1 + x) needs x > -1"

    def operations(self, dtype: DType) -> list[Operation] | None:
        return [Operation(opcodes.LOG, spares_nulls=True)] if dtype == np.float32 else None


class Clamp(Elementwise):
    def apply(self, xp: Any, x: Array, low: Array, high: Array) -> Array:
        # Libraries' own functions disagree on -0.0.
        return xp.where(x < low, low, xp.where(x > high, high, x))

    def operations(self, dtype: DType, *bounds: Any) -> list[Operation] | None:
        if len(bounds) < 2 or any(each.ndim for each in bounds):
            return None
        return [opcodes.with_table(opcodes.CLIP, bounds, dtype)._replace(spares_nulls=True)]


class Fill(Elementwise):
    """Nulls and NaNs become `blank`, and are then valid."""

    nulls = Nulls.FILLED

    def apply(self, xp: Any, x: Array) -> Array:
        dtype = dtype_of(x)
        return (
            xp.where(xp.isnan(x), like(x, self.blank), x) if dtype.kind == "f" else cast(x, dtype)
        )

    def operations(self, dtype: DType) -> list[Operation]:
        nans = [Operation(opcodes.NAN_TO_NULL)] if dtype.kind == "f" else []
        return [*nans, opcodes.constant(self.blank, dtype), Operation(opcodes.COALESCE)]


@dataclass(frozen=True, eq=False)
class Convert(Elementwise):
    """By the lossy policy of `columns/convert.py`."""

    dtype: DType
    nulls: Nulls = Nulls.KEPT  # `CHOSEN` says that the user wants what they turn into.

    def result_type(self, dtype: DType) -> DType:
        return self.dtype

    def apply(self, xp: Any, x: Array) -> Array:
        return cast(x, self.dtype)

    def faults(self, xp: Any, result: Array, x: Array) -> Array | None:
        if np.can_cast(dtype_of(x), self.dtype):
            return None
        return ~in_range(device_of(x), ScalarColumn.unchecked(x), result, self.dtype)

    def problem(self, dtype: DType) -> str:
        return f"which {dtype} cannot hold"

    def operations(self, before: DType) -> list[Operation] | None:
        if (after := self.dtype).kind == "b" or after == before:
            return [] if after == before else None
        codes = {"?": [opcodes.TO_INTEGERS], "f": [opcodes.WIDEN]}.get(before.char, [])
        if before.kind != "f" == after.kind:
            codes.append(opcodes.TO_FLOAT32 if after == np.float32 else opcodes.TO_FLOAT64)
        elif before.kind == "f" and after != np.float64:
            codes.append(opcodes.ROUND if after == np.float32 else opcodes.TRUNCATE)
        if after.kind == "f" or np.can_cast(before, after):
            return list(map(Operation, codes))
        return [*map(Operation, codes), Operation(opcodes.CHECK_RANGE, *integer_range(after))]


@dataclass(frozen=True, eq=False)
class CheckRange(Elementwise):
    """Gives its integers as they are, but those outside two constants are a fault."""

    reason: str

    def apply(self, xp: Any, x: Array, low: Array, high: Array) -> Array:
        return cast(x, dtype_of(x))

    def faults(self, xp: Any, result: Array, x: Array, low: Array, high: Array) -> Array:
        return (x < low) | (x > high)

    def problem(self, dtype: DType) -> str:
        return self.reason

    def operations(self, dtype: DType, low: Any, high: Any) -> list[Operation]:
        return [Operation(opcodes.CHECK_RANGE, int(low), int(high))]
