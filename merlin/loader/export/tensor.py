"""An array whose arithmetic writes ONNX nodes, instead of computing.

Runtimes have few operators for narrow or unsigned types. So every integer is *held* as int64,
a uint64 by its bits, and float16 as float32. Results are wrapped or rounded to the type that they
stand for.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike
from onnx import helper

from merlin.loader.columns.convert import DType
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema.shapes import Shape

BOOL, INT64, UINT64, FLOAT64, TEXT = map(np.dtype, (bool, np.int64, np.uint64, np.float64, object))


class UnexportableError(Exception):
    """Its text says why and what to do, and the caller adds the operator and the column."""


class Sizes(tuple[int | None, ...]):
    """A shape that knows its tensor, which can tell the sizes that vary when the graph is run."""

    of: "Tensor"


class Tensor:
    """The result of the operator `op` on `inputs`. A size that varies is None in `shape`.

    Tensors that are computed alike have one `key`, and become one node.
    """

    __array_ufunc__ = None  # So NumPy leaves `array + tensor` to us.

    def __init__(
        self, op: str, inputs: Sequence["Tensor"], dtype: DType, shape: Shape, **attributes: Any
    ) -> None:
        self.op, self.attributes = op, attributes
        self.inputs: tuple[Tensor, ...] = tuple(inputs)
        self.dtype, self._shape, self.ndim = dtype, tuple(shape), len(shape)
        self.stored = self._stored()
        self.key: bytes = digest(self.operation, *(each.key for each in inputs))

    @property
    def shape(self) -> Sizes:
        sizes = Sizes(self._shape)
        sizes.of = self
        return sizes

    @cached_property
    def operation(self) -> bytes:
        return digest(self.op, *(part for pair in self.attributes.items() for part in pair))

    @property
    def value(self) -> HostArray | None:
        """What it holds, if it is a constant."""
        return self.attributes["value"] if self.op == "Constant" else None

    def viewed_as(self, dtype: DType) -> "Tensor":
        """For a type that is held in the same way."""
        other = object.__new__(Tensor)
        vars(other).update(vars(self), dtype=dtype)
        return other

    def _stored(self) -> DType:
        """The type that ONNX sees."""
        if self.op in ("Input", "Cast"):
            return self.dtype
        if self.value is not None:
            return self.value.dtype
        return next((x.stored for x in self.inputs if x.dtype == self.dtype), held(self.dtype))

    def __bool__(self) -> bool:
        raise TypeError("An exported graph cannot branch on a value.")

    def __add__(self, other: Any) -> "Tensor":
        return _arithmetic("Add", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return _arithmetic("Sub", self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return _arithmetic("Sub", other, self)

    def __mul__(self, other: Any) -> "Tensor":
        return _arithmetic("Mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Tensor":
        return narrowed(pointwise("Neg", self))

    def __truediv__(self, other: Any) -> "Tensor":
        x, y = alike(self, other)
        if x.dtype.kind != "f":
            x, y = astype(x, FLOAT64), astype(y, FLOAT64)
        return _arithmetic("Div", x, y)

    def __mod__(self, other: Any) -> "Tensor":
        x, y = alike(self, other)
        if x.dtype.kind == "f":
            rest = pointwise("Mod", x, y, fmod=1)
            return where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
        return _on_bits("Mod", x, _divisor(y)) if x.dtype == UINT64 else _mod(x, _divisor(y))

    def __floordiv__(self, other: Any) -> "Tensor":
        x, y = alike(self, other)
        if x.dtype.kind == "f":  # As NumPy does it: 1.0 // 0.1 is 9, though 1.0 / 0.1 is 10.
            rest = pointwise("Mod", x, y, fmod=1)
            whole = (x - rest) / y - astype((rest != 0) & ((rest < 0) != (y < 0)), x.dtype)
            below = pointwise("Floor", whole)
            return where(y == 0, x / y, where(whole - below > 0.5, below + 1, below))
        if x.dtype == UINT64:
            return where(y == 0, 0, _on_bits("Div", x, _divisor(y)))
        safe = _divisor(y)
        whole = pointwise("Div", x, safe)  # Rounded towards 0.
        whole = whole - astype((whole * safe != x) & ((x < 0) != (safe < 0)), x.dtype)
        if safe is y:
            return whole
        return where(y == 0, 0, whole if x.dtype.kind == "u" else where(y == -1, -x, whole))

    def __rshift__(self, other: Any) -> "Tensor":
        if self.dtype.kind != "u":
            raise TypeError(f"ONNX shifts only unsigned integers, not {self.dtype}.")
        return _on_bits("BitShift", *alike(self, other), direction="RIGHT")

    def __and__(self, other: Any) -> "Tensor":
        return _logic("And", *alike(self, other), absorbs=False)

    def __or__(self, other: Any) -> "Tensor":
        return _logic("Or", *alike(self, other), absorbs=True)

    def __xor__(self, other: Any) -> "Tensor":
        return pointwise("Xor" if self.dtype == BOOL else "BitwiseXor", *alike(self, other))

    def __invert__(self) -> "Tensor":
        if self.dtype != BOOL:
            return narrowed(pointwise("BitwiseXor", constant(-1), self))
        if self.value is not None:
            return constant(~self.value)
        return self.inputs[0] if self.op == "Not" else pointwise("Not", self)

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return pointwise("Equal", *alike(self, other), dtype=BOOL)

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return ~self.__eq__(other)

    def __lt__(self, other: Any) -> "Tensor":
        return _compare("Less", self, other)

    def __le__(self, other: Any) -> "Tensor":
        return _compare("LessOrEqual", self, other)

    def __gt__(self, other: Any) -> "Tensor":
        return _compare("Greater", self, other)

    def __ge__(self, other: Any) -> "Tensor":
        return _compare("GreaterOrEqual", self, other)


def digest(*parts: object) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != TEXT:
            hashed.update(f"{part.dtype}{part.shape}".encode())
            hashed.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, pa.Array):
            hashed.update(pa.record_batch({"": part}).serialize())
        else:
            hashed.update(
                repr((part.shape, part.tolist()) if isinstance(part, np.ndarray) else part).encode()
            )
    return hashed.digest()


def held(dtype: DType) -> DType:
    return INT64 if dtype.kind in "iu" else np.dtype(np.float32) if dtype == np.float16 else dtype


def onnx_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """For text, 0 stands for "", as in a column's blanks."""
    array = np.asarray(value, dtype)
    if array.dtype == TEXT and not array.ndim and not array.item():
        array = np.array("", TEXT)
    stored = array.astype(held(array.dtype), copy=False)
    return Tensor("Constant", (), array.dtype, array.shape, value=stored)


def retyped(x: Tensor, dtype: DType) -> Tensor:
    """ONNX's own conversion. Its result really has `dtype`, however we hold that."""
    return Tensor("Cast", [x], dtype, x.shape, to=onnx_type(dtype))


def taken_in(x: Tensor) -> Tensor:
    """`x` as we hold its type."""
    return x if held(x.dtype) == x.stored else retyped(x, held(x.dtype)).viewed_as(x.dtype)


def given_out(x: Tensor) -> Tensor:
    """`x`, stored in its own type."""
    return x if x.stored == x.dtype else retyped(x, x.dtype)


def narrowed(x: Tensor) -> Tensor:
    """Wrapped or rounded to the type that it stands for."""
    return x if x.dtype == UINT64 else taken_in(given_out(x))


def astype(x: Tensor, dtype: DTypeLike, /, *, copy: bool = True) -> Tensor:
    if (dtype := np.dtype(dtype)) == x.dtype:
        return x
    if x.dtype.kind in "iu" and dtype.kind in "iu":
        return x.viewed_as(dtype) if np.can_cast(x.dtype, dtype) else narrowed(x.viewed_as(dtype))
    if x.dtype == UINT64:
        x = given_out(x)
    return taken_in(retyped(x, dtype))


def alike(*operands: Any) -> list[Tensor]:
    """As tensors of one type. A Python number takes that of the others."""
    typed = [each.dtype for each in operands if hasattr(each, "dtype")]
    dtype = np.result_type(*typed or operands)
    return [
        astype(each, dtype) if isinstance(each, Tensor) else constant(each, dtype)
        for each in operands
    ]


def pointwise(op: str, *inputs: Tensor, dtype: DType | None = None, **attributes: Any) -> Tensor:
    """An operator that broadcasts. By default its type is that of its last input."""
    ndim = max(each.ndim for each in inputs)
    axes = zip(*((1,) * (ndim - each.ndim) + each.shape for each in inputs), strict=True)
    shape = tuple(_broadcast(set(sizes)) for sizes in axes)
    return Tensor(op, inputs, inputs[-1].dtype if dtype is None else dtype, shape, **attributes)


def where(condition: Tensor, if_true: Any, if_false: Any, /) -> Tensor:
    x, y = alike(if_true, if_false)
    if condition.value is not None and not condition.ndim and x.ndim >= y.ndim and condition.value:
        return x
    if condition.op == "Not":
        condition, x, y = condition.inputs[0], y, x
    if y.op == "Where" and y.inputs[0].key == condition.key:
        y = y.inputs[2].viewed_as(y.dtype)
    if x.op == "Where" and x.inputs[2].key == y.key:
        condition, x = condition & x.inputs[0], x.inputs[1].viewed_as(x.dtype)
    if x.dtype == BOOL:
        return astype(where(condition, astype(x, INT64), astype(y, INT64)), BOOL)
    return pointwise("Where", condition, x, y)


def in_float64(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """For functions whose float32 versions differ from one library to the next."""
    return astype(function(*(astype(each, FLOAT64) for each in operands)), operands[0].dtype)


def _broadcast(sizes: set[int | None]) -> int | None:
    return next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)


def _arithmetic(op: str, x: Any, y: Any) -> Tensor:
    return narrowed(pointwise(op, *alike(x, y)))


def _compare(op: str, x: Tensor, y: Any) -> Tensor:
    pair = alike(x, y)
    if pair[0].dtype == TEXT:
        raise UnexportableError("ONNX cannot put strings in order. Use == or is_in().")
    if pair[0].dtype in (BOOL, UINT64):  # With its top bit flipped, a uint64 sorts as an int64.
        pair = [astype(each, INT64) ^ -(2**63) for each in pair]
    return pointwise(op, *pair, dtype=BOOL)


def _logic(op: str, x: Tensor, y: Tensor, *, absorbs: bool) -> Tensor:
    if x.dtype != BOOL:
        return pointwise(f"Bitwise{op}", x, y)
    for one, other in (x, y), (y, x):
        if one.value is not None and not one.ndim and bool(one.value) != absorbs:
            return other
    return x if x.key == y.key else pointwise(op, x, y)


def _on_bits(op: str, x: Tensor, y: Tensor, **attributes: Any) -> Tensor:
    result = pointwise(op, retyped(x, UINT64), retyped(y, UINT64), **attributes)
    return taken_in(result).viewed_as(x.dtype)


def _mod(x: Tensor, y: Tensor) -> Tensor:
    return pointwise("Mod", x, y, fmod=0)


def _divisor(y: Tensor) -> Tensor:
    """1 in place of the integers by which dividing can end the process: 0, and -1 for the least."""
    if y.value is not None and (y.value > 0).all():
        return y
    return where(y == 0 if y.dtype.kind == "u" else (y == 0) | (y == -1), 1, y)
