"""Numbers to the intervals that they lie in."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays.device import Device
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.convert import DType, integer_range
from merlin.loader.columns.leaves import valid_values
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops import on_device
from merlin.loader.ops.base import ValueOperator, as_codes, check_numbers, with_codes
from merlin.loader.schema import ColumnSchema

_FEW = 64
"""Up to here, comparing with every boundary beats a search, whose branches are unpredictable."""


@dataclass(frozen=True)
class _Boundaries:
    given: HostArray
    _typed: dict[DType, HostArray] = field(default_factory=dict)

    def of_type(self, dtype: DType) -> HostArray:
        """Compared in the column's type, 0.7 is not below 0.7 and large integers stay exact."""
        if dtype not in self._typed:
            if dtype.kind == "f":
                with np.errstate(over="ignore"):
                    self._typed[dtype] = self.given.astype(dtype)
            else:
                least, most = integer_range(dtype)
                reached = [max(bound, least) for bound in self.given.tolist() if bound <= most]
                self._typed[dtype] = np.array(list(map(math.ceil, reached)), dtype)
        return self._typed[dtype]


class Bucketize(ValueOperator[_Boundaries]):
    """The number of `boundaries` that are at or below each value. NaN becomes a null."""

    def __init__(self, boundaries: Any, *, columns: Any = None) -> None:
        super().__init__(columns, boundaries=boundaries)

    def _settle(self, boundaries: Any) -> _Boundaries:
        given = np.array(arrays.to_numpy(boundaries))
        numbers = given.ndim == 1 and len(given) and given.dtype.kind in "iuf"
        if not numbers or np.isnan(given).any() or (given[1:] < given[:-1]).any():
            raise ValueError(f"boundaries must be numbers in ascending order, got {boundaries!r}.")
        return _Boundaries(given)

    def _describe(self, column: ColumnSchema, boundaries: _Boundaries) -> ColumnSchema:
        check_numbers(column)
        return with_codes(column, 0, len(boundaries.given))

    def _map(self, values: ScalarColumn, boundaries: _Boundaries, name: str) -> ScalarColumn:
        data, valid = values._data, values.valid
        if data.dtype.kind == "f" and (missing := np.isnan(data)).any():
            valid = ~missing if valid is None else ~missing & valid_values(values)
        return as_codes(_count_at_or_below(boundaries.of_type(data.dtype), data), valid)

    def _map_on_device(
        self, device: Device, values: ScalarColumn, boundaries: _Boundaries
    ) -> ScalarColumn | None:
        return on_device.bucketize(device, values, boundaries.of_type(values.dtype))


def _count_at_or_below(boundaries: HostArray, data: HostArray) -> HostArray:
    if len(boundaries) > _FEW:
        return np.asarray(np.searchsorted(boundaries, data, "right"), np.int64)
    counts = np.zeros(data.shape, np.uint8)
    for boundary in boundaries:
        counts += (data >= boundary).view(np.uint8)
    return counts.astype(np.int64)
