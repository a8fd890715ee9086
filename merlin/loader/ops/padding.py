"""Ragged lists to a fixed length."""

from typing import Any, Literal

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.columns import Batch, Column, ScalarColumn, on_device
from merlin.loader.columns.convert import fit_for, holds
from merlin.loader.columns.leaves import all_offsets, nest, owned
from merlin.loader.columns.padding import as_lists, pad_column
from merlin.loader.graph import ColumnSelector
from merlin.loader.ops.base import ColumnOperator, check_free, host_values
from merlin.loader.schema import ColumnSchema, Schema

PADDED = "padded"
"""The property of a column in which what is not valid may be padding."""


class Padding(ColumnOperator):
    """Pads and truncates each selected ragged column to `(rows, padding_size, ...)`.

    `side` is where the padding goes, and `keep` which end of a longer list stays. The padding is
    not valid, so a later lookup gives zeros for it; `mask=True` also adds it as the boolean
    column `name__mask`, true for real values. Strings are padded with "" by default.
    """

    def __init__(
        self,
        padding_size: int,
        padding_value: Any = 0,
        *,
        side: Literal["left", "right"] = "right",
        keep: Literal["first", "last"] = "first",
        mask: bool = False,
        columns: Any = None,
    ) -> None:
        check_choice("side", side, ("right", "left"))
        check_choice("keep", keep, ("first", "last"))
        options = {"padding_value": padding_value, "side": side, "keep": keep, "mask": mask}
        unusual = {key: each for key, each in options.items() if each not in (0, "right", "first")}
        super().__init__(columns, padding_size=padding_size, **unusual)
        self._needs_selection = False
        self.padding_size = check_integer("padding_size", padding_size, 1)
        self.padding_value, self.side, self.keep, self.mask = padding_value, side, keep, mask

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        schema = Schema(input_schema)
        for column in input_schema.select_by_name(self._names(col_selector)):
            if not column.is_ragged:
                continue
            self._check(column)
            shape = [self.padding_size if size is None else size for size in column.shape]
            schema[column.name] = column.with_shape(shape).with_properties({PADDED: True})
            if self.mask:
                name, axes = f"{column.name}__mask", column.shape.count(None)
                check_free(name, schema)
                schema[name] = ColumnSchema(name, dtype=bool, shape=shape[:axes])
        return schema

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        columns, schema = dict(batch._columns), col_selector._schema
        for name in self._names(col_selector):
            # By the schema, an array whose width varies from batch to batch is ragged too.
            shape = batch[name].shape if schema is None else schema[name].shape
            if depth := shape[1:].count(None):
                columns[name] = padded = self._pad(batch[name], depth)
                if self.mask:
                    columns[f"{name}__mask"] = _mask(padded, depth)
        return batch._with(columns)

    def _pad(self, column: Column, depth: int) -> ScalarColumn:
        fill, left, last = self.padding_value, self.side == "left", self.keep == "last"
        if device := on_device.device_of(column):
            with device.active():
                lists = on_device.as_lists(device, column, depth)
                return on_device.pad_column(device, lists, self.padding_size, fill, left, last)
        values = host_values(column)
        lists = nest(fit_for(values, fill) if fill else values, all_offsets(column))
        return pad_column(as_lists(lists, depth), self.padding_size, fill, left=left, last=last)

    def _check(self, column: ColumnSchema) -> None:
        if None in column.shape[column.shape.count(None) :]:
            raise ValueError(f"Only the first axes of a column can be padded, got {column}.")
        value = self.padding_value
        if column.dtype is not None and value != 0 and not holds(column.dtype, value):
            raise ValueError(
                f"padding_value={value!r} does not fit column {column.name!r}, which is "
                f"{column.dtype}. Choose another value, or leave it out with columns=."
            )


def _mask(padded: ScalarColumn, depth: int) -> Column:
    inner_axes = tuple(range(1 + depth, padded.valid.ndim))
    if device := on_device.device_of(padded):
        with device.active() as xp:
            valid = xp.any(padded.valid, axis=inner_axes) if inner_axes else padded.valid
            return owned(ScalarColumn._of(valid))
    return ScalarColumn._of(padded.valid.any(inner_axes))
