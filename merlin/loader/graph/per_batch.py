"""Values that belong to a whole batch, such as negatives that all its rows share.

They leave a graph as extras. Within it each is a column with one row for each batch, so that later
operators select, check and transform it like any other, and at the cost of that one row.
"""

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.leaves import valid_values
from merlin.loader.program import Emit, Instruction, Step, Traits, Value


def publish(emit: Emit, value: Value) -> None:
    """Add the value's one row to the extras, under its name."""
    emit.extra(value.name, _Publish(), [value])


class _Publish(Instruction):
    traits = Traits(rowwise=False)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        described, column = step.reads[0].schema, columns[0].cpu()
        is_told = described.facts.fill is not None or column.dtype.kind in "fO"
        if not (is_told or (valid := valid_values(column)) is None or valid.all()):
            raise ValueError(f"{described.name!r} has nulls, which would be 0. Add FillMissing.")
        rows.extras[described.name] = column[0]
        return []
