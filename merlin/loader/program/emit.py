"""How an operator writes its steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from merlin.loader.columns import Batch, Column
from merlin.loader.program.elementwise import Elementwise
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.program.values import Instruction, Label, Step, Value
from merlin.loader.schema import ColumnSchema


@dataclass
class Emit:
    """Collects the steps of one operator. Each method adds one, and gives what that makes."""

    label: Label | None = None
    steps: list[Step] = field(default_factory=list)
    extras: dict[str, Value] = field(default_factory=dict)

    def __call__(self, instruction: Elementwise, first: Value, *others: object) -> Value:
        """The `others` are values like `first`, and then constants, which get its type."""
        reads = (first, *(each for each in others if isinstance(each, Value)))
        for other in reads[1:]:
            if (other.dtype, other.schema.shape) != (first.dtype, first.schema.shape):
                raise TypeError(f"{first.schema} and {other.schema} need one type and shape.")
        constants = tuple(np.asarray(each, first.dtype) for each in others[len(reads) - 1 :])
        dtype = instruction.result_type(first.dtype)
        schema = first.schema if dtype == first.dtype else first.schema.with_dtype(dtype)
        made = Value(schema, self._per_batch(reads))
        self.steps.append(Step(instruction, reads, (made,), self.label, constants=constants))
        return made

    def step(
        self,
        instruction: Instruction,
        reads: Iterable[Value],
        makes: Iterable[ColumnSchema | Value],
        *,
        optional: Iterable[Value] = (),
        after: Iterable[Value] = (),
    ) -> tuple[Value, ...]:
        """Any other instruction. It `makes` new values, which are given or only described."""
        reads, optional = tuple(reads), tuple(optional)
        per_batch = self._per_batch(reads + optional)
        made = tuple(one if isinstance(one, Value) else Value(one, per_batch) for one in makes)
        self.steps.append(Step(instruction, reads, made, self.label, optional, tuple(after)))
        return made

    def extra(self, name: str, instruction: Instruction, reads: Iterable[Value]) -> None:
        """An instruction that gives no column, but adds `name` to the batch's extras."""
        (self.extras[name],) = self.step(instruction, reads, [ColumnSchema(name)])

    def typed(
        self, lower: Callable[..., Value], reads: Sequence[Value], makes: ColumnSchema
    ) -> Value:
        """`lower(self, *reads)`, which needs their types. If one is unknown, the batch shows it."""
        if all(value.dtype is not None for value in reads):
            return lower(self, *reads).described_as(makes)
        return self.step(_Untyped(lower), reads, [makes])[0]

    def _per_batch(self, operands: Sequence[Value]) -> bool:
        shared = [value.name for value in operands if value.per_batch]
        if 0 < len(shared) < len(operands):
            raise needs_rows(self.label.name if self.label else "A step", min(shared))
        return bool(shared)


def needs_rows(operator: str, name: str) -> ValueError:
    return ValueError(
        f"{operator} needs {name!r} for each row, but the whole batch shares it. Leave out "
        "per_batch=True, or leave the column out of this operator."
    )


@dataclass(frozen=True, eq=False)
class _Untyped(Instruction):
    lower: Callable[..., Value]

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        pairs = zip(step.reads, columns, strict=True)
        reads = [Value(value.schema.with_dtype(column.dtype)) for value, column in pairs]
        result, evaluation = self.lower(emit := Emit(), *reads), Evaluation.of(rows, reads, columns)
        for each in emit.steps:
            evaluation.run(each)
        return evaluation.get([result])
