"""Nulls to a value."""

from typing import Any

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.backends import Backend
from merlin.loader.columns.convert import DType, fit_for, holds
from merlin.loader.columns.leaves import valid_values
from merlin.loader.columns.rows import without_filler
from merlin.loader.graph import Columns, ColumnSelector
from merlin.loader.kernels.arithmetic import FILL_FLOATS, FILL_INTEGERS, Instruction
from merlin.loader.ops.base import Instructions, ValueOperator
from merlin.loader.ops.schemas import check_holds, with_new_values
from merlin.loader.schema import ColumnSchema


class FillMissing(ValueOperator[Any], builtin=True):
    """Replaces nulls and NaNs by `value`, which is then valid like any other.

    Padding must never become valid, or a pooled lookup would count it. So a column that has been
    through `Padding` is refused, and the rows that `pad_last` adds stay not valid.

    Args:
        value: a number or a string that the column's type can hold, or a dict of them by column.
        fill_val: NVTabular's name for `value`.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["price"] >> ops.FillMissing(5)
        >>> graph.transform({"price": [3.0, None]})["price"].to_list()
        [3.0, 5.0]
    """

    fills_nulls = True

    def __init__(
        self, value: Any = 0, *, fill_val: Any = None, columns: Columns | None = None
    ) -> None:
        if fill_val is not None and not (isinstance(value, int) and value == 0):
            raise TypeError("fill_val is another name for value. Give only one of them.")
        super().__init__(columns, value=value if fill_val is None else fill_val)

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        filled = super().transform(col_selector, batch)
        if not batch.filler_rows:
            return filled
        names = [name for name in self._names(col_selector) if filled[name].offsets is None]
        # Lists need nothing, since those of the filler are empty. Nor does a whole batch's column.
        names = [name for name in names if len(filled[name]) == batch.num_rows]
        blanked = {name: without_filler(batch, filled[name].stored) for name in names}
        return filled.with_columns({**filled.by_name, **blanked})

    def _prepare(self, value: Any) -> Any:
        if not isinstance(value, int | float | str | bytes | np.number | np.bool_):
            raise TypeError(f"value must be a number or a string, got {value!r}.")
        return value

    def _output_schema(self, column: ColumnSchema, value: Any) -> ColumnSchema:
        if column.facts.is_padded:
            raise ValueError(
                f"Column {column.name!r} is padded, and its nulls cannot be told from its "
                "padding. Put FillMissing before Padding."
            )
        check_holds(column, value)
        domain = column.int_domain
        if domain and None not in domain[:2] and holds(np.dtype(np.int64), value):
            within = domain.min <= value <= domain.max
            return column if within else with_new_values(column, column.dtype)
        return with_new_values(column, column.dtype)

    def _compute(self, values: ScalarColumn, value: Any, name: str) -> ScalarColumn:
        data, valid = fit_for(values, value).stored, valid_values(values)
        if isinstance(data, Strings):
            return ScalarColumn.unchecked(
                data.copy() if valid is None else data.where(valid, value)
            )
        filled = data.copy()
        if valid is not None:
            filled.ravel()[np.flatnonzero(~valid)] = value
        if data.dtype.kind == "f":
            filled[np.isnan(filled)] = value
        return ScalarColumn.unchecked(filled)

    def _instructions(self, before: DType, after: DType, value: Any) -> Instructions:
        if before.kind == "f":
            return [Instruction(FILL_FLOATS, floats=(float(before.type(value)), 0))]
        return [Instruction(FILL_INTEGERS, (int(value), 0))]

    def _compute_on_device(
        self, backend: Backend, values: ScalarColumn, value: Any
    ) -> ScalarColumn | None:
        xp, data, present = backend.xp, values.stored, backend.valid_values(values)
        if values.dtype.kind == "f":
            present = present & ~xp.isnan(data)
        filling = backend.device.scalar(value, values.dtype)
        return ScalarColumn.unchecked(xp.where(present, data, filling))
