"""Values to standard scores."""

from typing import Any

import numpy as np

from merlin.loader import arrays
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

Moments = tuple[HostArray, HostArray]


class Normalize(ValueOperator[Moments]):
    """`(x - mean) / std`, as float32 unless the column is float64.

    `mean` and `std` are numbers, or arrays with an entry for each place in a dense column's rows.
    """

    def __init__(self, mean: Any, std: Any, *, columns: Any = None) -> None:
        super().__init__(columns, mean=_by_name(mean), std=_by_name(std))

    def _settle(self, mean: Any, std: Any) -> Moments:
        moments = _finite("mean", mean), _finite("std", std)
        if (moments[1] <= 0).any():
            raise ValueError(f"std must be above 0, got {std!r}. For a constant column, pass 1.")
        return moments

    def _describe(self, column: ColumnSchema, moments: Moments) -> ColumnSchema:
        check_numbers(column)
        for moment in moments:
            if moment.ndim and moment.shape != column.shape[-moment.ndim :]:
                raise ValueError(
                    f"A mean or std of shape {moment.shape} does not match the last axes of "
                    f"column {column.name!r}, of shape {column.shape}. For several columns, give "
                    "a dict by name."
                )
        return with_new_values(column, float_type(column.dtype)).with_tags(Tags.CONTINUOUS)

    def _map(self, values: ScalarColumn, moments: Moments, name: str) -> ScalarColumn:
        dtype = float_type(values.dtype)
        # Integers such as timestamps have more digits than float32 until they are centred.
        exact = dtype if values.dtype.kind == "f" else np.dtype(np.float64)

        def standardize(data: HostArray) -> HostArray:
            scores: HostArray = np.subtract(data, moments[0].astype(exact), dtype=exact)
            scores /= moments[1].astype(exact)
            return scores.astype(dtype, copy=False)

        try:
            with np.errstate(over="raise", divide="raise", invalid="raise"):
                return map_valid(values, standardize)
        except FloatingPointError:
            raise ValueError(
                f"The scores of column {name!r} are too large for {dtype}. Check mean and std."
            ) from None

    def _map_on_device(
        self, device: Device, values: ScalarColumn, moments: Moments
    ) -> ScalarColumn | None:
        return on_device.normalize(device, values, moments, float_type(values.dtype))


def _by_name(value: Any) -> Any:
    """A series such as `frame.mean()` is a dict: its order need not be that of the columns."""
    entries = value.to_dict() if hasattr(value, "to_dict") else None
    return entries if entries and all(isinstance(key, str) for key in entries) else value


def _finite(name: str, value: Any) -> HostArray:
    array = arrays.to_numpy(value)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite number or an array of them, got {value!r}.")
    return array.astype(np.float64)
