"""Ragged lists to a fixed length."""

from typing import Any, Literal, cast

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import backend_of
from merlin.loader.columns.convert import fit_for, holds
from merlin.loader.columns.leaves import all_offsets, nest, owned
from merlin.loader.graph import BoundSelector, Columns, ColumnSelector
from merlin.loader.kernels.pad import Pad
from merlin.loader.ops.base import ColumnOperator, host_values, schema_of
from merlin.loader.ops.schemas import check_free
from merlin.loader.schema import ColumnSchema, Schema


class Padding(ColumnOperator, builtin=True):
    """Pads and truncates each selected ragged column to `(rows, padding_size, ...)`.

    The padding is not valid, so a later lookup gives zeros for it.

    Args:
        padding_size: the length of every list afterwards.
        padding_value: what the padding holds. Strings are padded with "" by default.
        side: where the padding goes.
        keep: which end of a longer list stays.
        mask: also add the boolean column `name__mask`, which is true for real values.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["seen"] >> ops.Padding(2, keep="last")
        >>> graph.transform({"seen": [[7, 8, 9], [5]]})["seen"].to_list()
        [[8, 9], [5, 0]]
    """

    unshown = ("padding_value", "side", "keep", "mask", "columns")

    def __init__(
        self,
        padding_size: int,
        padding_value: Any = 0,
        *,
        side: Literal["left", "right"] = "right",
        keep: Literal["first", "last"] = "first",
        mask: bool = False,
        columns: Columns | None = None,
    ) -> None:
        check_choice("side", side, ("right", "left"))
        check_choice("keep", keep, ("first", "last"))
        options = {"padding_value": padding_value, "side": side, "keep": keep, "mask": mask}
        super().__init__(columns, padding_size=padding_size, **options)
        self.padding_size = check_integer("padding_size", padding_size, 1)
        self.padding_value, self.side, self.keep, self.mask = padding_value, side, keep, mask

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        schema = Schema(input_schema)
        for column in input_schema.select_by_name(self._names(col_selector)):
            if not column.is_ragged:
                continue
            self._check(column)
            shape = [self.padding_size if size is None else size for size in column.shape]
            schema[column.name] = column.with_shape(shape).with_facts(is_padded=True)
            if self.mask:
                name, axes = f"{column.name}__mask", column.shape.count(None)
                check_free(name, schema)
                schema[name] = ColumnSchema(name, dtype=bool, shape=shape[:axes])
        return schema

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        assert isinstance(col_selector, BoundSelector)
        ragged = [name for name in self._names(col_selector) if col_selector.schema[name].is_ragged]
        endings = ("", "__mask") if self.mask else ("",)
        return {name + ending: [name] for name in ragged for ending in endings}

    def pads(self, selector: BoundSelector) -> dict[str, Pad]:
        left, last = self.side == "left", self.keep == "last"
        return {
            column.name: Pad(self.padding_size, self._fill(column), left, last)
            for column in selector.schema.select_by_name(self._names(selector))
            if column.shape[1:2] == (None,) and None not in column.shape[2:]
            if column.dtype is not None and column.dtype.kind != "O"
        }

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        columns = dict(batch.by_name)
        described = schema_of(col_selector, batch)
        for name in self._names(col_selector):
            # By the schema, an array whose width varies from batch to batch is ragged too.
            if depth := described[name].shape[1:].count(None):
                fill = self._fill(described[name])
                columns[name] = padded = self._pad(batch[name], depth, fill)
                if self.mask:
                    columns[f"{name}__mask"] = _mask(padded, depth)
        return batch.with_columns(columns)

    def _fill(self, column: ColumnSchema) -> Any:
        return column.facts.ignored or self.padding_value

    def _pad(self, column: Column, depth: int, fill: Any) -> ScalarColumn:
        is_marked = isinstance(column, ScalarColumn) and depth == 1 and column.valid is not None
        if is_marked and column.valid.shape[1:] == (self.padding_size,):  # A window has done it.
            return cast(ScalarColumn, column)
        left, last = self.side == "left", self.keep == "last"
        if (backend := backend_of(column)).on_host:
            values = host_values(column)
            column = nest(fit_for(values, fill) if fill else values, all_offsets(column))
        lists = backend.as_lists(column, depth)
        return backend.pad(lists, self.padding_size, fill, left=left, last=last)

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
    with backend_of(padded).active() as xp:
        if inner_axes:
            return ScalarColumn.unchecked(xp.any(padded.valid, axis=inner_axes))
        return owned(ScalarColumn.unchecked(padded.valid))
