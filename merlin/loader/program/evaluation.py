"""Runs steps one by one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import backend_of
from merlin.loader.program.values import Step, Value


class UnevenBatchesError(Exception):
    """An operator gives each batch a width of its own, so they cannot be held as one."""


@dataclass
class Evaluation:
    """One batch on its way through the steps.

    If it is several batches, `parts` has the rows and generator of each, and no columns. An
    instruction that is not row-wise then gets them one by one, and adds to their extras.
    """

    rows: Batch  # No columns: the number of rows, the generator, and the extras so far.
    columns: dict[object, Column]  # By the values' keys, which are quicker to hash than they.
    parts: Sequence[Batch] = ()

    @classmethod
    def of(cls, rows: Batch, values: Iterable[Value], columns: Iterable[Column]) -> Self:
        evaluation = cls(rows, {})
        evaluation.assign(values, columns)
        return evaluation

    def assign(self, values: Iterable[Value], columns: Iterable[Column]) -> None:
        for value, column in zip(values, columns, strict=True):
            self.columns[value.key] = column

    def get(self, values: Iterable[Value]) -> list[Column]:
        return [self.columns[value.key] for value in values]

    def batch(self, values: Mapping[str, Value]) -> Batch:
        return self.rows.with_columns({name: self.columns[v.key] for name, v in values.items()})

    def run(self, step: Step) -> None:
        operands = self.get(step.operands)
        try:
            if self.parts and not step.instruction.traits.rowwise:
                made = _apart(step, operands, self.parts)
            else:
                made = step.instruction.evaluate(step, self.rows, *operands)
        except Exception as error:
            if step.label:
                error.add_note(step.label.note)
            raise
        if made:  # A check makes nothing, and an extra is no column.
            self.assign(step.makes, made)


def _apart(step: Step, operands: list[Column], parts: Sequence[Batch]) -> list[Column]:
    """Run on each batch, and join what is new. What passes through stays the same object."""
    results, places, stop = [], [], 0
    for number, rows in enumerate(parts):
        own = slice(stop, stop := stop + rows.num_rows)
        pairs = zip(step.operands, operands, strict=True)
        given = [column[number : number + 1] if x.per_batch else column[own] for x, column in pairs]
        places.append(({id(column): place for place, column in enumerate(given)}, given))
        results.append(step.instruction.evaluate(step, rows, *given))
    joined = []
    for value, columns in zip(step.makes, zip(*results, strict=True), strict=False):
        passed = {found.get(id(one)) for (found, _), one in zip(places, columns, strict=True)}
        if len(passed) == 1 and (place := passed.pop()) is not None:
            joined.append(operands[place])
        elif {column.shape[1:] for column in columns} != {value.schema.shape[1:]}:
            raise UnevenBatchesError
        else:
            joined.append(backend_of(*columns).concatenate(columns))
    return joined
