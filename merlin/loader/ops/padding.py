"""Lists to a fixed length."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import backend_of
from merlin.loader.columns.convert import convert, fit_for, holds
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest, owned
from merlin.loader.columns.rows import without_padding
from merlin.loader.graph import BoundSelector, Columns
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pad import Pad
from merlin.loader.ops.base import ColumnOperator, host_values
from merlin.loader.ops.schemas import IGNORED, check_free, is_sequence, keeps_last, padding_of
from merlin.loader.program import Emit, Instruction, Step, Value
from merlin.loader.schema import ColumnSchema


class Padding(ColumnOperator, builtin=True):
    """Pads and cuts each selected list to `(rows, padding_size, ...)`.

    The padding is not valid, so a later lookup gives zeros for it. In a list of operators, or after
    `"*"`, it pads the targets too.

    Args:
        padding_size: the length of every list afterwards.
        padding_value: what the padding holds. By default that is the code which codes keep for it,
            -100 in a target where 0 could be a label, "" in strings, and otherwise 0.
        side: where the padding goes.
        keep: which end of a longer list stays. By default a list in time order, such as a history,
            keeps its last items, and any other its first.
        mask: also add the boolean column `name__mask`, which is true for real values.
        axes: "lists" pads what varies in length, and a list of one length if it is named.
            "ragged" pads just the axes that the schema has as None.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["seen"] >> ops.Padding(2, keep="last")
        >>> graph.transform({"seen": [[7, 8, 9], [5]]})["seen"].to_list()
        [[8, 9], [5, 0]]
    """

    unshown = ("padding_value", "side", "keep", "mask", "axes", "columns")

    def __init__(
        self,
        padding_size: int,
        padding_value: Any = None,
        *,
        side: Literal["left", "right"] = "right",
        keep: Literal["first", "last"] | None = None,
        mask: bool = False,
        axes: Literal["lists", "ragged"] = "lists",
        columns: Columns | None = None,
    ) -> None:
        check_choice("side", side, ("right", "left"))
        check_choice("keep", keep, (None, "first", "last"))
        check_choice("axes", axes, ("lists", "ragged"))
        options = {"side": side, "keep": keep, "mask": mask, "axes": axes}
        super().__init__(columns, padding_size=padding_size, padding_value=padding_value, **options)
        self.padding_size = check_integer("padding_size", padding_size, 1)
        self.padding_value, self.side, self.keep, self.mask = padding_value, side, keep, mask
        self._only_ragged = axes == "ragged"

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        made = dict(columns)
        for column in self._lists(selector):
            self._check(column)
            sizes, fill, name = self.sizes(column), self._fill(column), column.name
            padded = column.with_shape((None, *sizes, *column.shape[1 + len(sizes) :]))
            if _must_widen(column, fill):
                padded = padded.with_dtype(np.int64)
            held = fill if fill or column.dtype != object else ""
            padded = padded.with_facts(is_padded=True, padding=held, fixed_sizes=())
            (made[name],) = emit.step(self, [columns[name]], [padded])
            if self.mask:
                check_free(f"{name}__mask", made)
                mask = ColumnSchema(f"{name}__mask", dtype=bool, shape=(None, *sizes))
                (made[mask.name],) = emit.step(MaskOfPadded(), [made[name]], [mask])
        return made

    def window_pad(self, step: Step) -> Pad | None:
        column = step.reads[0].schema
        is_flat = column.shape[1:2] == (None,) and None not in column.shape[2:]
        is_plain = column.dtype is not None and column.dtype.kind != "O"
        is_widened = column.dtype != step.makes[0].dtype
        return self.pad_for(column) if is_flat and is_plain and not is_widened else None

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        described = step.reads[0].schema
        return [self._pad(columns[0], described, self.sizes(described))]

    def kept_items(self, step: Step, lengths: HostArray) -> HostArray:
        return np.minimum(lengths, self.sizes(step.reads[0].schema)[0])

    def _default_names(self, selector: BoundSelector) -> list[str]:
        return list(selector.chosen)

    def _lists(self, selector: BoundSelector) -> list[ColumnSchema]:
        """By the schema, an array whose width varies from batch to batch is ragged too."""
        selected = [selector.schema[name] for name in self._names(selector)]
        if self._only_ragged:
            return [each for each in selected if each.is_ragged]
        named = {name for name, how in selector.chosen.items() if how == "name"}
        named.update(self._columns.names if self._columns else ())
        ragged = [each for each in selected if each.is_ragged]
        # A list whose items have been given lists of their own is in step with those.
        outer = {each.facts.fixed_sizes for each in ragged}
        return [
            each
            for each in selected
            if each.is_ragged
            or (each.name in named and is_sequence(each) and each.shape[1:] not in outer)
            if not (ragged and each.facts.is_padded and not each.is_ragged)
        ]

    def sizes(self, column: ColumnSchema) -> tuple[int, ...]:
        """Those of the first axes after the rows, once they are padded."""
        fixed = () if self._only_ragged else column.facts.fixed_sizes
        return fixed + (self.padding_size,) * max(1, column.shape[1:].count(None) - len(fixed))

    def _fill(self, column: ColumnSchema) -> Any:
        is_chosen = self.padding_value is not None and column.facts.ignored is None
        return self.padding_value if is_chosen else padding_of(column)

    def pad_for(self, column: ColumnSchema) -> Pad:
        # Where the events' axis is fixed, what is cut is each event's own list.
        is_inner = bool(column.facts.fixed_sizes) and self.keep is None
        last = not is_inner and keeps_last(column, self.keep)
        return Pad(self.padding_size, self._fill(column), self.side == "left", last)

    def _pad(self, column: Column, described: ColumnSchema, sizes: tuple[int, ...]) -> ScalarColumn:
        size, fill, left, last = self.pad_for(described)
        if _must_widen(described, fill):
            column = nest(
                convert(leaf(column), np.dtype(np.int64), exact=True), all_offsets(column)
            )
        if (backend := backend_of(column)).on_host:
            values = host_values(column)
            column = nest(fit_for(values, fill) if fill else values, all_offsets(column))
        if described.facts.is_padded and not described.is_ragged:
            column = backend.move(without_padding(column))
        lists = backend.as_lists(column, len(sizes))
        if self._only_ragged or not (fixed := described.facts.fixed_sizes):
            return backend.pad(lists, size, fill, left=left, last=last)
        inner = nest(leaf(lists), all_offsets(lists)[len(fixed) :])
        padded = backend.pad(inner, size, fill, left=left, last=last)
        outer = (len(column), *fixed)
        return leaf(map_arrays(padded, lambda each: arrays.reshape(each, outer + each.shape[1:])))

    def _check(self, column: ColumnSchema) -> None:
        if None in column.shape[column.shape.count(None) :]:
            raise ValueError(f"Only the first axes of a column can be padded, got {column}.")
        value = self.padding_value
        if column.dtype is not None and value and not holds(column.dtype, value):
            raise ValueError(
                f"padding_value={value!r} does not fit column {column.name!r}, which is "
                f"{column.dtype}. Choose another value, or leave it out with columns=."
            )


def _must_widen(column: ColumnSchema, fill: Any) -> bool:
    """Labels that are booleans or unsigned have no room for -100."""
    return fill == IGNORED and column.dtype is not None and column.dtype.kind in "bu"


class MaskOfPadded(Instruction):
    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        valid = columns[0].valid
        with backend_of(*columns).active() as xp:
            if inner_axes := tuple(range(len(step.makes[0].schema.shape), valid.ndim)):
                return [ScalarColumn.unchecked(xp.any(valid, axis=inner_axes))]
            return [owned(ScalarColumn.unchecked(valid))]
