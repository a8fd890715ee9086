"""Many columns as one."""

from typing import Any

import numpy as np

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.convert import EXACT_IN_FLOAT64
from merlin.loader.columns.leaves import all_offsets, nest, valid_values
from merlin.loader.columns.on_device import first_device, to_host
from merlin.loader.graph import ColumnSelector
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.ops import on_device
from merlin.loader.ops.base import (
    ColumnOperator,
    check_free,
    check_name,
    check_numbers,
    host_values,
)
from merlin.loader.ops.padding import PADDED
from merlin.loader.schema import ColumnSchema, Schema


class Stack(ColumnOperator):
    """Replaces `k` columns of numbers by the column `name`, with a last axis of size `k`.

    Scalars give `(rows, k)`. Lists must have the same lengths, and give lists of `k`-vectors.
    The type is NumPy's common type of the columns; the tags are those that they all have.
    """

    def __init__(self, name: str, *, columns: Any = None) -> None:
        super().__init__(columns, name=name)
        self.name = check_name(name)

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        parts = input_schema.select_by_name(self._names(col_selector))
        if not parts:
            raise ValueError(f"No columns are selected to stack as {self.name!r}.")
        for part in parts:
            check_numbers(part)
            if part.shape != parts.first.shape:
                raise ValueError(f"Stacked columns need one shape, got {parts.first} and {part}.")
        schema = input_schema - parts
        check_free(self.name, schema)
        padded = any(part.properties.get(PADDED) for part in parts)
        schema[self.name] = ColumnSchema(
            self.name,
            frozenset.intersection(*(part.tags for part in parts)),
            {PADDED: True} if padded else None,
            _common_type(parts),
            (*parts.first.shape, len(parts)),
        )
        return schema

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        parts, stacked = {name: batch[name] for name in self._names(col_selector)}, None
        if device := first_device(parts.values()):
            with device.active():
                stacked = on_device.stack(device, list(parts.values()))
        if stacked is None:
            stacked = self._stack({name: to_host(column) for name, column in parts.items()})
        others = {name: column for name, column in batch.items() if name not in parts}
        return batch._with(others | {self.name: stacked})

    def _stack(self, columns: dict[str, Column]) -> Column:
        parts = {name: host_values(column) for name, column in columns.items()}
        first = next(iter(parts))
        levels, shape = all_offsets(columns[first]), parts[first]._data.shape
        values = empty((*shape, len(parts)), np.result_type(*{p.dtype for p in parts.values()}))
        valid = None
        for place, (name, part) in enumerate(parts.items()):
            parallel = all(map(np.array_equal, all_offsets(columns[name]), levels))
            if part._data.shape != shape or not parallel:
                raise ValueError(f"The lists in columns {first!r} and {name!r} differ in length.")
            if values.dtype.kind == "f" and part.dtype.kind in "iu" and part.dtype.itemsize == 8:
                _check_exact(part._data, name)
            values[..., place] = part._data
            if part.valid is not None:
                valid = np.ones(values.shape, bool) if valid is None else valid
                valid[..., place] = valid_values(part)
        return nest(ScalarColumn._of(values, valid), levels)


def _common_type(parts: Schema) -> np.dtype[Any] | None:
    dtypes = [part.dtype for part in parts if part.dtype is not None]
    if len(dtypes) < len(parts):
        return None
    common = np.result_type(*set(dtypes))
    if common.kind == "f" and all(dtype.kind != "f" for dtype in dtypes):
        raise TypeError(f"No integer type holds all of {parts.column_names}. Put Cast first.")
    return common


def _check_exact(integers: HostArray, name: str) -> None:
    if max(int(integers.max(initial=0)), -int(integers.min(initial=0))) > EXACT_IN_FLOAT64:
        raise ValueError(
            f"Column {name!r} has integers that would be rounded beside floats. Stack it "
            "separately, or put Cast first."
        )
