"""Nulls to a value."""

from typing import Any

import numpy as np

from merlin.loader.columns.convert import holds
from merlin.loader.graph import Columns
from merlin.loader.ops.base import ValueOperator
from merlin.loader.ops.schemas import check_holds, with_new_values
from merlin.loader.program import Emit, Value
from merlin.loader.program.numbers import Fill
from merlin.loader.program.text import FillText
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

    def __init__(
        self, value: Any = 0, *, fill_val: Any = None, columns: Columns | None = None
    ) -> None:
        if fill_val is not None and not (isinstance(value, int) and value == 0):
            raise TypeError("fill_val is another name for value. Give only one of them.")
        super().__init__(columns, value=value if fill_val is None else fill_val)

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

    def _lower(self, value: Any, emit: Emit, x: Value) -> Value:
        if isinstance(value, str | bytes):
            return emit(FillText(blank=value), x)
        if not holds(x.dtype, value):  # Its type was only a guess.
            x = self._converted(x, np.dtype(type(value)), emit)
        return emit(Fill(blank=value), x)
