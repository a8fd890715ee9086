"""The logarithm of counts and amounts."""

from merlin.loader.graph import Columns
from merlin.loader.ops.base import ValueOperator
from merlin.loader.ops.schemas import check_numbers, float_type, with_new_values
from merlin.loader.program import Emit, Value
from merlin.loader.program.numbers import Log1p
from merlin.loader.schema import ColumnSchema, Tags


class LogOp(ValueOperator[None], builtin=True):
    """Gives `log(1 + x)`, as float32 unless the column is float64. -1 or less is an error.

    Args:
        columns: the names or tags of the columns to work on; by default all that are selected.
        zero_nulls: whether an integer's null stays 0 as a float, in place of NaN.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["clicks"] >> ops.LogOp()
        >>> [round(x, 3) for x in graph.transform({"clicks": [0, 9]})["clicks"].to_list()]
        [0.0, 2.303]
    """

    unshown = ("columns", "zero_nulls")

    def __init__(self, *, columns: Columns | None = None, zero_nulls: bool = False) -> None:
        super().__init__(columns, zero_nulls=zero_nulls)

    def _output_schema(self, column: ColumnSchema, setting: None) -> ColumnSchema:
        check_numbers(column)
        return with_new_values(column, float_type(column.dtype)).with_tags(Tags.CONTINUOUS)

    def _lower(self, setting: None, emit: Emit, x: Value) -> Value:
        floats = self._converted(x, float_type(x.dtype), emit)
        return emit(Log1p(remedy="Put Clip(min_value=0) first."), floats)
