"""The instruction that joins columns along a new last axis."""

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.leaves import nest
from merlin.loader.program.elementwise import aligned
from merlin.loader.program.values import Instruction, Step


class StackColumns(Instruction):
    """Its operands have one type and shape. The fused kernel writes them straight into place."""

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        backend, parts, levels = aligned(step, columns)
        with backend.active() as xp:
            data, valid = xp.stack([part.numbers for part in parts], axis=-1), None
            if any(part.valid is not None for part in parts):
                valid = xp.stack([backend.valid_values(part) for part in parts], axis=-1)
        return [nest(ScalarColumn.unchecked(data, valid), levels)]
