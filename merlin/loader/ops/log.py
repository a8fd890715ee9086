"""The logarithm of counts and amounts."""

import numpy as np

from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.backends import Backend
from merlin.loader.columns.convert import DType
from merlin.loader.graph import Columns
from merlin.loader.kernels.arithmetic import LOG, Instruction, log1p
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import Instructions, ValueOperator, cast_instructions, map_valid
from merlin.loader.ops.schemas import check_numbers, float_type, with_new_values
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

    def _prepare(self) -> None:
        return None

    def _output_schema(self, column: ColumnSchema, setting: None) -> ColumnSchema:
        check_numbers(column)
        return with_new_values(column, float_type(column.dtype)).with_tags(Tags.CONTINUOUS)

    def _compute(self, values: ScalarColumn, setting: None, name: str) -> ScalarColumn:
        def log(data: HostArray) -> HostArray:
            floats = data.astype(float_type(data.dtype), copy=False)
            if np.count_nonzero(too_small := floats <= -1):
                raise ValueError(
                    f"Column {name!r} has the value {data[too_small][0]}, but log(1 + x) needs "
                    "x > -1. Put Clip(min_value=0) first."
                )
            result: HostArray = log1p(floats) if floats.dtype == np.float32 else np.log1p(floats)
            return result

        return map_valid(values, log)

    def _instructions(self, before: DType, after: DType, setting: None) -> Instructions:
        return (
            None if after == np.float64 else [*cast_instructions(before, after), Instruction(LOG)]
        )

    def _compute_on_device(
        self, backend: Backend, values: ScalarColumn, setting: None
    ) -> ScalarColumn | None:
        xp, device, dtype = backend.xp, backend.device, float_type(values.dtype)
        floats, valid = device.cast(values.stored, dtype), backend.valid_values(values)
        if bool(xp.any((floats <= -1.0) & valid)):
            return None
        logs = xp.log1p(xp.where(valid, floats, device.scalar(0, dtype)))
        return ScalarColumn.unchecked(xp.where(valid, logs, floats), values.valid)
