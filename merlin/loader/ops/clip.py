"""Values into a range."""

import math
from typing import Any

import numpy as np

from merlin.loader.arrays.device import Device
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.convert import DType, holds, integer_range, is_vacant
from merlin.loader.ops import on_device
from merlin.loader.ops.base import ValueOperator, check_numbers, map_valid, with_new_values
from merlin.loader.schema import ColumnSchema

Bounds = tuple[float, float]


class Clip(ValueOperator[Bounds]):
    """Limits values to `min_value` and `max_value`, either of which may be left out."""

    def __init__(self, min_value: Any = None, max_value: Any = None, *, columns: Any = None):
        super().__init__(columns, min_value=min_value, max_value=max_value)

    def _settle(self, min_value: Any, max_value: Any) -> Bounds:
        if min_value is None and max_value is None:
            raise ValueError("Clip needs min_value, max_value or both.")
        low = -math.inf if min_value is None else _number("min_value", min_value)
        high = math.inf if max_value is None else _number("max_value", max_value)
        if not low <= high:
            raise ValueError(f"min_value must not exceed max_value, got {low} and {high}.")
        return low, high

    def _describe(self, column: ColumnSchema, bounds: Bounds) -> ColumnSchema:
        check_numbers(column)
        dtype = column.dtype
        if dtype is not None and not all(holds(dtype, bound) for bound in _within(bounds, dtype)):
            raise ValueError(
                f"Column {column.name!r} is {dtype}, so it cannot be clipped to {bounds}. Choose "
                "bounds of that type, or put Cast first."
            )
        return with_new_values(column, dtype)

    def _map(self, values: ScalarColumn, bounds: Bounds, name: str) -> ScalarColumn:
        if is_vacant(values):
            return map_valid(values, np.copy)
        low, high = map(values.dtype.type, _within(bounds, values.dtype))
        return map_valid(values, lambda data: data.clip(low, high))

    def _map_on_device(
        self, device: Device, values: ScalarColumn, bounds: Bounds
    ) -> ScalarColumn | None:
        return on_device.clip(device, values, *_within(bounds, values.dtype))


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
