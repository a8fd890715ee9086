"""The operands of an expression, and how they are brought together and given to an instruction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.convert import holds
from merlin.loader.expressions.literals import nanoseconds
from merlin.loader.expressions.types import BOOL, NANOSECONDS, Type
from merlin.loader.program import Emit, Instruction, Value, calculation, lists, logic
from merlin.loader.program.elementwise import Elementwise
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.program.numbers import Convert
from merlin.loader.program.text import ConvertText
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.shapes import Shape

_WIDEN = "Cast an operand to a wider type first, with .cast('int64') or .cast('float64')."


@dataclass(frozen=True)
class Operand:
    """A `value`, or else a `constant`, which is None for a null."""

    type: Type
    value: Value | None = None
    constant: Any = None
    choices: tuple[Any, ...] = ()
    """It is one of these constants, as they were written, and so takes the type that it meets."""
    lists: ColumnSchema | None = None
    """A column at whose items it has its values."""
    items: "Operand | None" = None
    """If those lists are padded, their `IsItem`."""

    @classmethod
    def written(cls, constant: Any) -> Self:
        choices = () if constant is None or isinstance(constant, bool) else (constant,)
        return cls(Type.of_constant(constant), constant=constant, choices=choices)

    @property
    def shape(self) -> Shape:
        return (None,) if self.value is None else self.value.schema.shape


@dataclass(frozen=True)
class Writer:
    """Emits the steps of one term, whose results are named `text`.

    Within a branch of `when`, only what is `taken` can be an error.
    """

    emit: Emit
    text: str
    taken: Operand | None = None

    def __call__(self, instruction: Elementwise, kind: Type, *operands: Operand) -> Operand:
        """Its result, of the type `kind`. That of constants is a constant."""
        if not (given := [each for each in operands if each.value is not None]):
            return self._folded(instruction, kind, operands)
        widest, (first, *others) = max(given, key=lambda each: len(each.shape)), operands
        reads = [self.value(first, widest)]
        is_plain = not instruction.sees_nulls and first.type.kind != "O"
        if is_plain and all(each.constant is not None for each in others):
            made = self.emit(instruction, reads[0], *(each.constant for each in others))
            made = made.described_as(self._schema(kind, widest.shape))
            self.emit.steps[-1] = replace(self.emit.steps[-1], makes=(made,))
        else:
            reads += [self.value(each, widest) for each in others]
            made = self.step(instruction, kind, widest.shape, *reads)
        return Operand(kind, made, lists=_lists_of(given), items=self._items_of(given))

    def checked(self, function: type[Elementwise], kind: Type, *operands: Operand) -> Operand:
        """A calculation, which for integers may overflow."""
        first, *others = operands
        first = first if kind.kind == "f" else self._if_taken(first, operands)
        return self(function(remedy=_WIDEN), kind, first, *others)

    def step(self, instruction: Instruction, kind: Type, shape: Shape, *reads: Value) -> Value:
        return self.emit.step(instruction, reads, [self._schema(kind, shape)])[0]

    def value(self, operand: Operand, like: Operand) -> Value:
        """`operand`, at each place of `like`."""
        assert like.value is not None
        kind, shape = operand.type, like.shape
        if operand.value is None or kind.is_null:
            constant = self._constant(operand, kind).constant
            return self.step(logic.Constant(constant, kind.dtype), kind, shape, like.value)
        if operand.shape == shape:
            return operand.value
        if len(operand.shape) > 1:
            raise TypeError(
                f"{self.text} has lists of the shapes {operand.shape} and {shape}, whose items do "
                "not match. Pad both alike, or neither."
            )
        spread = operand.value.schema.with_shape(shape)
        return self.emit.step(lists.Spread(), [operand.value, like.value], [spread])[0]

    def where(self, holds: Operand, x: Operand) -> Operand:
        """`x` where a condition holds, and elsewhere null."""
        return self(logic.Only(), x.type, x, holds)

    def to(self, x: Operand, kind: Type, remedy: str = _WIDEN) -> Operand:
        """`x` in another type. A time can only get a finer unit, or become the number it holds."""
        if x.value is None and (x.choices or x.constant is None or x.type == kind):
            return self._constant(x, kind)
        if x.type.is_null:
            return x if kind.is_null else replace(x, type=kind, value=self.value(Operand(kind), x))
        if (before := x.type.dtype) != (after := kind.dtype):
            text = "O" in (before.kind, after.kind)
            if after.kind != "O" and not np.can_cast(before, after):
                x = self._if_taken(x, [x])
            named = replace(self, text=x.value.name if x.value else self.text)
            x = named((ConvertText if text else Convert)(after, remedy=remedy), Type(after), x)
        return replace(x, type=kind, choices=())

    def in_unit(self, x: Operand, kind: Type) -> Operand:
        """`to`, for a time and a type whose unit is as fine or finer."""
        if x.type.unit in (None, kind.unit) or (x.value is None and x.choices):
            return self.to(x, kind)
        factor = Operand(kind, constant=NANOSECONDS[x.type.unit] // NANOSECONDS[str(kind.unit)])
        remedy = f"Read the times in one unit with Dataset(dtypes=), as {kind.unit!r} is too fine."
        return self(calculation.Times(remedy=remedy), kind, self.to(x, kind), factor)

    def _constant(self, x: Operand, kind: Type) -> Operand:
        if (constant := x.constant) is None or kind.kind == "O":
            return Operand(kind, constant=constant)
        if x.type.time and x.choices:
            constant = nanoseconds(constant) // NANOSECONDS[str(kind.unit or x.type.unit)]
        if kind.dtype.kind != "f" and not holds(kind.dtype, constant):
            raise ValueError(f"{self.text} has {x.constant!r}, which {kind.dtype} cannot hold.")
        with np.errstate(over="ignore"):
            return Operand(kind, constant=kind.dtype.type(constant).item())

    def _if_taken(self, x: Operand, operands: Sequence[Operand]) -> Operand:
        shape = max((each.shape for each in operands), key=len)
        if self.taken is None or self.taken.shape not in ((None,), shape):
            return x
        if all(each.value is None for each in operands):
            return x
        return self(logic.Only(is_guard=True), x.type, x, self.taken)

    def _items_of(self, operands: Sequence[Operand]) -> Operand | None:
        found = dict.fromkeys(each.items for each in operands if each.items)
        return reduce(partial(self, logic.Bitwise("&"), BOOL), found) if found else None

    def _folded(self, instruction: Elementwise, kind: Type, operands: Sequence[Operand]) -> Operand:
        row, writer = Value(ColumnSchema("", dtype=bool)), Writer(Emit(), self.text)
        first = replace(operands[0], value=writer.value(operands[0], Operand(BOOL, row)))
        made = writer(instruction, kind, first, *operands[1:]).value
        evaluation = Evaluation.of(Batch.unchecked({}, 1), [row], [ScalarColumn([True])])
        for step in writer.emit.steps:
            evaluation.run(step)
        assert made is not None
        (column,) = evaluation.get([made])
        is_valid = column.valid is None or column.valid[0]
        return Operand(kind, constant=column.to_list()[0] if is_valid else None)

    def _schema(self, kind: Type, shape: Shape) -> ColumnSchema:
        return ColumnSchema(self.text, dtype=kind.dtype, shape=shape)


def _lists_of(operands: Sequence[Operand]) -> ColumnSchema | None:
    """The one of which most is known, since a history can leak and is cut at its other end."""
    columns = [each.lists for each in operands if each.lists is not None]
    return max(
        columns, key=lambda one: (bool(one.facts.own_rows), bool(one.facts.history)), default=None
    )
