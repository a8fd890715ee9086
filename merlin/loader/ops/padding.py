"""Ragged lists to a fixed length."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.columns import Batch, ListColumn, ScalarColumn
from merlin.loader.columns.leaves import all_offsets
from merlin.loader.columns.padding import pad_column
from merlin.loader.graph import ColumnSelector, Operator
from merlin.loader.schema import ColumnSchema, Schema


@dataclass(eq=False)
class Padding(Operator):
    """Pads and truncates each selected ragged column to `(rows, padding_size, ...)`.

    `side` is where the padding goes, and `keep` which end of a longer list stays. The padding is
    not valid, so a later lookup gives zeros for it; `mask=True` also adds it as the boolean
    column `name__mask`, true for real values. Strings are padded with "" by default.
    """

    padding_size: int
    padding_value: Any = 0
    _: KW_ONLY
    side: Literal["left", "right"] = "right"
    keep: Literal["first", "last"] = "first"
    mask: bool = False

    def __post_init__(self) -> None:
        self.padding_size = check_integer("padding_size", self.padding_size, 1)
        check_choice("side", self.side, ("right", "left"))
        check_choice("keep", self.keep, ("first", "last"))

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        schema = Schema(input_schema)
        for column in input_schema.select_by_name(col_selector.names):
            if not column.is_ragged:
                continue
            self._check_value(column)
            shape = [self.padding_size if size is None else size for size in column.shape]
            schema[column.name] = column.with_shape(shape)
            if self.mask:
                name = f"{column.name}__mask"
                if name in schema:
                    raise ValueError(f"There is already a column {name!r}; rename or drop it.")
                schema[name] = ColumnSchema(
                    name, dtype=bool, shape=shape[: column.shape.count(None)]
                )
        return schema

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        columns = dict(batch._columns)
        left, last = self.side == "left", self.keep == "last"
        for name in col_selector.names:
            if isinstance(lists := columns[name], ListColumn):
                padded = pad_column(
                    lists, self.padding_size, self.padding_value, left=left, last=last
                )
                columns[name] = padded
                if self.mask:
                    inner_axes = tuple(range(1 + len(all_offsets(lists)), padded.valid.ndim))
                    columns[f"{name}__mask"] = ScalarColumn._of(padded.valid.any(inner_axes))
        return Batch._of(columns, batch.num_rows)

    def _check_value(self, column: ColumnSchema) -> None:
        if column.dtype is not None and not _holds(column.dtype, self.padding_value):
            raise ValueError(
                f"padding_value={self.padding_value!r} does not fit column {column.name!r}, which "
                f"is {column.dtype}. Choose another value, or pad that column in its own branch."
            )


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    if dtype.kind == "O":
        return isinstance(value, str | bytes) or value == 0
    if not isinstance(value, int | float | np.number | np.bool_):
        return False
    if dtype.kind == "f":
        return not float(np.finfo(dtype).max) < abs(value) < np.inf
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= value <= high and value == int(value))
