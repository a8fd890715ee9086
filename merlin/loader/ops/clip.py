"""Values into a range."""

import math
from typing import Any

import numpy as np

from merlin.loader.columns.convert import DType, holds, integer_range
from merlin.loader.graph import Columns
from merlin.loader.ops.base import ValueOperator
from merlin.loader.ops.schemas import check_numbers, with_new_values
from merlin.loader.program import Emit, Value
from merlin.loader.program.numbers import Clamp
from merlin.loader.schema import ColumnSchema

Bounds = tuple[float, float]


class Clip(ValueOperator[Bounds], builtin=True):
    """Limits values to a range, in their own type.

    Args:
        min_value: the least value, or a dict of them by column. By default there is none.
        max_value: the largest value, or a dict of them by column. By default there is none.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["price"] >> ops.Clip(0, 10)
        >>> graph.transform({"price": [-2, 3, 20]})["price"].to_list()
        [0, 3, 10]
    """

    def __init__(
        self, min_value: Any = None, max_value: Any = None, *, columns: Columns | None = None
    ):
        super().__init__(columns, min_value=min_value, max_value=max_value)

    def _prepare(self, min_value: Any, max_value: Any) -> Bounds:
        if min_value is None and max_value is None:
            raise ValueError("Clip needs min_value, max_value or both.")
        low = -math.inf if min_value is None else _number("min_value", min_value)
        high = math.inf if max_value is None else _number("max_value", max_value)
        if not low <= high:
            raise ValueError(f"min_value must not exceed max_value, got {low} and {high}.")
        return low, high

    def _output_schema(self, column: ColumnSchema, bounds: Bounds) -> ColumnSchema:
        check_numbers(column)
        dtype = column.dtype
        if dtype is not None and not all(holds(dtype, bound) for bound in _within(bounds, dtype)):
            raise ValueError(
                f"Column {column.name!r} is {dtype}, so it cannot be clipped to {bounds}. Choose "
                "bounds of that type, or put Cast first."
            )
        return with_new_values(column, dtype)

    def _lower(self, bounds: Bounds, emit: Emit, x: Value) -> Value:
        if x.dtype.kind in "iuf":
            return emit(Clamp(), x, *_within(bounds, x.dtype))
        numbers = self._converted(x, np.dtype(np.uint8), emit)  # The array API orders no booleans.
        return self._converted(self._lower(bounds, emit, numbers), x.dtype, emit)


def _number(name: str, value: Any) -> float:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return value


def _within(bounds: Bounds, dtype: DType) -> Bounds:
    """A bound that lies beyond every value of `dtype` is moved to that type's limit."""
    low, high = bounds
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        return -most if -math.inf < low < -most else low, most if most < high < math.inf else high
    least, largest = integer_range(dtype)
    return max(low, least), min(high, largest)
