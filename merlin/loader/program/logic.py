"""The conditions of expressions, and the instructions that choose among values and nulls.

What a null holds means nothing here, until `Settle` has given the result its final form.
"""

import operator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrays import Array, Strings
from merlin.loader.arrays.device import device_of, dtype_of
from merlin.loader.columns.convert import DType
from merlin.loader.kernels import opcodes
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.opcodes import Operation
from merlin.loader.program.elementwise import InExpression, cast, like
from merlin.loader.program.values import Nulls, Traits

COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
"""The array API and Arrow have the same names for them, and the kernel has the same order."""
_BOOL = np.dtype(bool)
_FEW = 8
"""Up to here, comparing with every member beats a search."""


class _Condition(InExpression):
    def result_type(self, dtype: DType) -> DType:
        return _BOOL


@dataclass(frozen=True, eq=False)
class Compare(_Condition):
    """Numbers or text. A NaN meets only "!="."""

    symbol: str

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return getattr(xp, COMPARISONS[self.symbol])(x, y)

    def on_host(self, x: Any, y: Any) -> Array:
        if not isinstance(x, Strings):
            return self.apply(np, x, y)
        return _flags(pc.call_function(COMPARISONS[self.symbol], _texts(x, y)), x.shape)

    def operations(self, dtype: DType, *constants: Any) -> list[Operation] | None:
        code = opcodes.EQUAL + list(COMPARISONS).index(self.symbol)
        return opcodes.with_constants(Operation(code), dtype, *constants)


@dataclass(frozen=True, eq=False)
class IsIn(_Condition):
    """`members` are ascending, in the operand's type. There is at least one, and none is NaN."""

    members: HostArray

    def apply(self, xp: Any, x: Array) -> Array:
        if len(self.members) <= _FEW:
            return reduce(operator.or_, (x == like(x, member) for member in self.members))
        members, flat = like(x, self.members), xp.reshape(x, (-1,))
        places = xp.searchsorted(like(x, self.members[:-1]), flat, side="left")
        return xp.reshape(xp.take(members, places) == flat, x.shape)

    def on_host(self, x: Any) -> Array:
        if not isinstance(x, Strings):
            return self.apply(np, x)
        return _flags(pc.is_in(x.to_arrow().view(pa.large_binary()), self._bytes), x.shape)

    @cached_property
    def _bytes(self) -> pa.Array:
        return pa.array(self.members, pa.large_binary())

    def operations(self, dtype: DType) -> list[Operation] | None:
        is_few = len(self.members) <= 4 * _FEW
        return [opcodes.with_table(opcodes.IS_IN, self.members, dtype)] if is_few else None


@dataclass(frozen=True, eq=False)
class Bitwise(InExpression):
    """The "&" or "|" of integers or booleans."""

    symbol: str

    def apply(self, xp: Any, x: Array, y: Array) -> Array:
        return x & y if self.symbol == "&" else x | y


class Not(InExpression):
    def apply(self, xp: Any, x: Array) -> Array:
        return ~x

    def operations(self, dtype: DType) -> list[Operation] | None:
        return [Operation(opcodes.NOT)] if dtype.kind == "b" else None


class _OnNulls(InExpression):
    sees_nulls = True
    code: ClassVar[int | None] = None

    def operations(self, dtype: DType) -> list[Operation] | None:
        return None if self.code is None else [Operation(self.code)]


class And(_OnNulls):
    """False if either is, even if the other is null."""

    code = opcodes.AND

    def apply(self, xp: Any, x: Array, y: Array, x_valid: Array, y_valid: Array) -> Array:
        return (x | ~x_valid) & (y | ~y_valid)

    def validity(self, xp: Any, result: Array, *operands: Array) -> Array:
        return (operands[2] & operands[3]) | ~result


class Or(_OnNulls):
    """True if either is, even if the other is null."""

    code = opcodes.OR

    def apply(self, xp: Any, x: Array, y: Array, x_valid: Array, y_valid: Array) -> Array:
        return (x & x_valid) | (y & y_valid)

    def validity(self, xp: Any, result: Array, *operands: Array) -> Array:
        return (operands[2] & operands[3]) | result


class IsNull(_OnNulls, _Condition):
    code = opcodes.IS_NULL

    @property
    def traits(self) -> Traits:
        return Traits(nulls=Nulls.FILLED)

    def apply(self, xp: Any, x: Array, valid: Array) -> Array:
        return cast(xp.broadcast_to(~valid, x.shape), _BOOL)

    def validity(self, xp: Any, result: Array, x: Array, valid: Array) -> Array:
        return like(valid, True)


@dataclass(frozen=True, eq=False)
class IsItem(_OnNulls, _Condition):
    """True for the items of padded lists, and null for the padding.

    Neither a null nor padding is valid. The two can be told apart only if `nulls_hold_nan`.
    """

    nulls_hold_nan: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(nulls=Nulls.FILLED if self.nulls_hold_nan else Nulls.KEPT)

    def apply(self, xp: Any, x: Array, valid: Array) -> Array:
        if self.nulls_hold_nan:
            return valid | xp.isnan(x)
        return cast(xp.broadcast_to(valid, x.shape), _BOOL)

    def validity(self, xp: Any, result: Array, x: Array, valid: Array) -> Array:
        return result


@dataclass(frozen=True, eq=False)
class Constant(_OnNulls):
    """`value`, or a null for None, at each place of its operand."""

    value: Any
    dtype: DType

    @property
    def traits(self) -> Traits:
        return Traits(nulls=Nulls.FILLED)

    def result_type(self, dtype: DType) -> DType:
        return self.dtype

    def apply(self, xp: Any, x: Array, valid: Array) -> Array:
        value = device_of(valid).scalar(0 if self.value is None else self.value, self.dtype)
        return cast(xp.broadcast_to(value, x.shape), self.dtype)

    def on_host(self, x: Any, valid: Array) -> Array:
        if self.dtype.kind != "O":
            return self.apply(np, x, valid)
        text = "" if self.value is None else self.value
        return Strings.from_arrow(pa.repeat(text, x.size)).reshape(x.shape)

    def validity(self, xp: Any, result: Array, x: Array, valid: Array) -> Array:
        return like(valid, self.value is not None)

    def operations(self, dtype: DType) -> list[Operation] | None:
        values = opcodes.constant(0 if self.value is None else self.value, self.dtype, register=0)
        return [values, Operation(opcodes.ALL_NULL)] if self.value is None else [values]


class Choose(_OnNulls):
    """The first operand where the third, which has booleans, is true, and elsewhere the second."""

    code = opcodes.CHOOSE

    def apply(self, xp: Any, x: Array, y: Array, holds: Array, *valid: Array) -> Array:
        return _where(xp, holds & valid[2], x, y)

    def validity(self, xp: Any, result: Array, *operands: Array) -> Array:
        holds, x_valid, y_valid, is_known = operands[2:]
        chosen = holds & is_known
        return (chosen & x_valid) | (~chosen & y_valid)


@dataclass(frozen=True, eq=False)
class Only(_OnNulls):
    """The first operand where the second, which has booleans, is true. Elsewhere it is null.

    One that `is_guard` only spares the next step the errors in values that will not be used.
    """

    code = opcodes.ONLY

    is_guard: bool = False

    def apply(self, xp: Any, x: Array, *others: Array) -> Array:
        return _copy(x)

    def validity(self, xp: Any, result: Array, x: Array, *others: Array) -> Array:
        holds, x_valid, is_known = others
        return holds & x_valid & is_known


class Coalesce(_OnNulls):
    """The first operand, or the second where that is null."""

    code = opcodes.COALESCE

    def apply(self, xp: Any, x: Array, y: Array, x_valid: Array, y_valid: Array) -> Array:
        return _where(xp, x_valid, x, y)

    def validity(self, xp: Any, result: Array, *operands: Array) -> Array:
        return operands[2] | operands[3]


class AsHeld(_OnNulls):
    """Its nulls become valid, with the values that they hold."""

    code = opcodes.ALL_VALID

    def apply(self, xp: Any, x: Array, valid: Array) -> Array:
        return _copy(x)

    def validity(self, xp: Any, result: Array, x: Array, valid: Array) -> Array:
        return like(valid, True)


@dataclass(frozen=True, eq=False)
class Settle(_OnNulls):
    """Ends an expression. Its nulls get `blank`, which is NaN for floats, or else 0 or "".

    Padded lists come with their `IsItem`. Their padding is not valid, and holds 0 or "".
    """

    is_padded: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(nulls=Nulls.OWN)

    def apply(self, xp: Any, x: Array, *others: Array) -> Array:
        valid = self.validity(xp, x, x, *others)
        if isinstance(x, Strings):
            return x.where(np.broadcast_to(valid, x.shape), "")
        if self.is_padded and dtype_of(x).kind == "f":
            return xp.where(valid, x, xp.where(others[2], like(x, np.nan), like(x, 0)))
        return xp.where(valid, x, like(x, 0))

    def validity(self, xp: Any, result: Array, x: Array, *others: Array) -> Array:
        return others[1] & others[2] if self.is_padded else others[0]

    def operations(self, dtype: DType) -> list[Operation] | None:
        zeros = [opcodes.constant(0, dtype), Operation(opcodes.BLANK)]
        return None if self.is_padded else zeros if self.blank is None else []


def _copy(x: Any) -> Array:
    return x.copy() if isinstance(x, Strings) else cast(x, dtype_of(x))


def _where(xp: Any, chosen: Array, x: Any, y: Any) -> Array:
    if not isinstance(x, Strings):
        return xp.where(chosen, x, y)
    flags = pa.array(np.broadcast_to(chosen, x.shape).ravel())
    return Strings.from_arrow(pc.if_else(flags, *_texts(x, y))).reshape(x.shape)


def _texts(x: Strings, y: Strings) -> list[pa.Array]:
    """As bytes if either is."""
    kind = pa.large_binary() if x.binary or y.binary else pa.large_string()
    return [each.to_arrow().view(kind) for each in (x, y)]


def _flags(flags: pa.Array, shape: tuple[int, ...]) -> HostArray:
    return np.asarray(flags.to_numpy(zero_copy_only=False)).reshape(shape)
