"""The instructions that give or parse text, which no array API has. It is always on the host."""

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.convert import DType, convert, fit_for
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.columns.rows import nan_under_nulls
from merlin.loader.program.elementwise import filled
from merlin.loader.program.numbers import Convert, Fill
from merlin.loader.program.values import Step


class ConvertText(Convert):
    """From or to text."""

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        column = columns[0].cpu()
        try:
            column = nest(convert(leaf(column), self.dtype, exact=False), all_offsets(column))
        except ValueError as error:
            raise ValueError(f"Column {step.reads[0].name!r} has {error}. {self.remedy}") from None
        return [column if self.blank is None else nan_under_nulls(column, step.real_rows(rows))]


class FillText(Fill):
    def result_type(self, dtype: DType) -> DType:
        return np.dtype(object)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        (column,) = columns
        text, valid = fit_for(leaf(column), self.blank).stored, valid_values(column)
        assert isinstance(text, Strings)
        text = text.copy() if valid is None else text.where(valid, self.blank)
        return [filled(step, rows, text, all_offsets(column))]
