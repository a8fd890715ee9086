"""Nulls to a value."""

from typing import Any

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.arrays.device import Device
from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.convert import fit_for, holds
from merlin.loader.columns.leaves import valid_values
from merlin.loader.columns.padding import without_filler
from merlin.loader.graph import ColumnSelector
from merlin.loader.ops import on_device
from merlin.loader.ops.base import ValueOperator, with_new_values
from merlin.loader.ops.padding import PADDED
from merlin.loader.schema import ColumnSchema


class FillMissing(ValueOperator[Any]):
    """Replaces nulls and NaNs by `value`, which is then valid like any other.

    Padding must never become valid, or a pooled lookup would count it. So a column that has
    been through `Padding` is refused, and the rows that `pad_last` adds stay not valid.
    """

    def __init__(self, value: Any = 0, *, columns: Any = None) -> None:
        super().__init__(columns, value=value)

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        filled = super().transform(col_selector, batch)
        for name in self._names(col_selector) if batch._filler_rows else ():
            if isinstance(filled[name], ScalarColumn):  # The filler's lists are empty.
                filled._columns[name] = without_filler(batch, filled[name]._data)
        return filled

    def _settle(self, value: Any) -> Any:
        if not isinstance(value, int | float | str | bytes | np.number | np.bool_):
            raise TypeError(f"value must be a number or a string, got {value!r}.")
        return value

    def _describe(self, column: ColumnSchema, value: Any) -> ColumnSchema:
        if column.properties.get(PADDED):
            raise ValueError(
                f"Column {column.name!r} is padded, and its nulls cannot be told from its "
                "padding. Put FillMissing before Padding."
            )
        if column.dtype is not None and not holds(column.dtype, value):
            raise ValueError(
                f"value={value!r} does not fit column {column.name!r}, which is {column.dtype}. "
                "Give a dict with a value for each column, or put Cast first."
            )
        domain = column.int_domain
        if domain and None not in domain[:2] and holds(np.dtype(np.int64), value):
            within = domain.min <= value <= domain.max
            return column if within else with_new_values(column, column.dtype)
        return with_new_values(column, column.dtype)

    def _map(self, values: ScalarColumn, value: Any, name: str) -> ScalarColumn:
        data, valid = fit_for(values, value)._data, valid_values(values)
        if isinstance(data, Strings):
            return ScalarColumn._of(data.copy() if valid is None else data.where(valid, value))
        filled = data.copy()
        if valid is not None:
            filled.ravel()[np.flatnonzero(~valid)] = value
        if data.dtype.kind == "f":
            filled[np.isnan(filled)] = value
        return ScalarColumn._of(filled)

    def _map_on_device(
        self, device: Device, values: ScalarColumn, value: Any
    ) -> ScalarColumn | None:
        return on_device.fill_missing(device, values, value)
