"""The logarithm of counts and amounts."""

from typing import Any

import numpy as np

from merlin.loader.arrays.device import Device
from merlin.loader.columns import ScalarColumn
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops import on_device
from merlin.loader.ops.base import (
    ValueOperator,
    check_numbers,
    float_type,
    map_valid,
    with_new_values,
)
from merlin.loader.schema import ColumnSchema, Tags


class LogOp(ValueOperator[None]):
    """`log(1 + x)`, as float32 unless the column is float64. -1 or less is an error."""

    def __init__(self, *, columns: Any = None) -> None:
        super().__init__(columns)

    def _settle(self) -> None:
        return None

    def _describe(self, column: ColumnSchema, setting: None) -> ColumnSchema:
        check_numbers(column)
        return with_new_values(column, float_type(column.dtype)).with_tags(Tags.CONTINUOUS)

    def _map(self, values: ScalarColumn, setting: None, name: str) -> ScalarColumn:
        def log(data: HostArray) -> HostArray:
            floats = data.astype(float_type(data.dtype), copy=False)
            if (too_small := floats <= -1).any():
                raise ValueError(
                    f"Column {name!r} has the value {data[too_small][0]}, but log(1 + x) needs "
                    "x > -1. Put Clip(min_value=0) first."
                )
            result: HostArray = np.log1p(floats)
            return result

        return map_valid(values, log)

    def _map_on_device(
        self, device: Device, values: ScalarColumn, setting: None
    ) -> ScalarColumn | None:
        return on_device.log(device, values, float_type(values.dtype))
