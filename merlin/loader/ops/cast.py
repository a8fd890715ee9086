"""Values to another type."""

from typing import Any

from merlin.loader.arrays.device import Device
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.convert import DType, convert
from merlin.loader.ops import on_device
from merlin.loader.ops.base import ValueOperator, with_new_values
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.column_schema import value_dtype


class Cast(ValueOperator[DType]):
    """Converts to `dtype`, a NumPy type or `str`. A value outside its range is an error.

    Floats lose their fraction on the way to integers, and round on the way to narrower floats.
    """

    def __init__(self, dtype: Any, *, columns: Any = None) -> None:
        super().__init__(columns, dtype=dtype)

    def _settle(self, dtype: Any) -> DType:
        try:
            resolved = None if dtype is None else value_dtype(dtype)
        except (TypeError, ValueError):
            resolved = None
        if resolved is None or resolved.kind not in "biufO" or resolved.itemsize > 8:
            raise TypeError(f"dtype must be a NumPy type such as 'float32', or str; got {dtype!r}.")
        return resolved.newbyteorder("=")

    def _describe(self, column: ColumnSchema, dtype: DType) -> ColumnSchema:
        if column.dtype is not None and column.dtype.kind in "iu" and dtype.kind in "iu":
            return column.with_dtype(dtype)  # The same ids, so their domain still holds.
        return with_new_values(column, dtype)

    def _map(self, values: ScalarColumn, dtype: DType, name: str) -> ScalarColumn:
        return convert(values, dtype, name)

    def _map_on_device(
        self, device: Device, values: ScalarColumn, dtype: DType
    ) -> ScalarColumn | None:
        return on_device.cast(device, values, dtype)
