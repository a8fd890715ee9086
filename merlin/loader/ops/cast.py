"""Values to another type."""

import contextlib
from typing import Any

from merlin.loader.columns.convert import DType
from merlin.loader.ops.base import ValueOperator
from merlin.loader.ops.schemas import with_new_values
from merlin.loader.program import Emit, Value
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.column_schema import value_dtype


class Cast(ValueOperator[DType], builtin=True):
    """Converts to `dtype`, a NumPy type or `str`. A value outside its range is an error.

    Floats lose their fraction on the way to integers, and round on the way to narrower floats.
    Numbers are printed as text, and text is parsed as numbers.

    Args:
        dtype: The new type, or a dict of types by column.
        columns: The columns to convert, by default all that are selected.
        zero_nulls: whether an integer's null stays 0 as a float, in place of NaN.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["price", "zip"] >> ops.Cast({"price": "int32", "zip": str})
        >>> result = graph.transform({"price": [2.9], "zip": [10115]})
        >>> result["price"].to_list(), result["zip"].to_list()
        ([2], ['10115'])
    """

    unshown = ("columns", "zero_nulls")

    def __init__(self, dtype: Any, *, columns: Any = None, zero_nulls: bool = False) -> None:
        super().__init__(columns, dtype=dtype, zero_nulls=zero_nulls)

    def _prepare(self, dtype: Any) -> DType:
        with contextlib.suppress(TypeError, ValueError):
            if (parsed := value_dtype(dtype)).kind in "biufO" and parsed.itemsize <= 8:
                return parsed.newbyteorder("=")
        raise TypeError(f"dtype must be a NumPy type such as 'float32', or str; got {dtype!r}.")

    def _output_schema(self, column: ColumnSchema, dtype: DType) -> ColumnSchema:
        if column.dtype is not None and column.dtype.kind in "iu" and dtype.kind in "iu":
            return column.with_dtype(dtype)  # The same ids, so their domain still holds.
        return with_new_values(column, dtype)

    def _lower(self, dtype: DType, emit: Emit, x: Value) -> Value:
        remedy = "Choose another type, or first replace such values with Clip or FillMissing."
        return self._converted(x, dtype, emit, remedy, copies=True)  # Times become plain numbers.
