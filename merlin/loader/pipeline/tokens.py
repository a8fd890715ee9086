"""What `max_tokens` means in a graph: how many items each row has, and what fills a batch up."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_integer
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.convert import blank, holds
from merlin.loader.columns.filler import Filling
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.lengths import ListLengths
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.schemas import padding_of
from merlin.loader.program import Program, Step, Value
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.schema import UnknownColumnError

_MOST_TOKENS = 2**31 - 1


class TokenBudget:
    """At most `tokens` items of the list `column` in a batch.

    Attributes:
        total: The items of all rows.
        checksum: Of every row's count, which decides the batches.
    """

    def __init__(
        self, max_tokens: Any, contents: Contents, program: Program, shuffle: bool
    ) -> None:
        if not isinstance(max_tokens, Mapping) or len(max_tokens) != 1:
            raise TypeError(
                "max_tokens must name one column of lists and its budget, as in "
                f"{{'item': 16384}}; got {max_tokens!r}."
            )
        if shuffle and contents.source.redraws:
            raise ValueError(
                "max_tokens needs the same rows in every epoch, to know the number of steps. Take "
                "the sample without redraw=True."
            )
        ((self.column, tokens),) = max_tokens.items()
        self.tokens = check_integer("max_tokens", tokens, 1, _MOST_TOKENS)
        self._contents, self._items = contents, _Items(contents, program, self.column)
        if not self._items.lengths:
            raise TypeError(
                f"max_tokens counts the items of a list that the data set has, but {self.column!r} "
                "is neither one nor made from one. Name such a column."
            )
        self.total = self.checksum = 0
        for group, rows in enumerate(contents.source.group_rows):
            counts = self.counts(group, 0, rows)
            self.total += int(counts.sum())
            self.checksum = zlib.crc32(counts.astype("<u4", copy=False).data, self.checksum)
            if (longest := counts.max(initial=0)) > self.tokens:
                raise ValueError(
                    f"A row of {contents.source.locate(group)} has {longest:,} items in "
                    f"{self.column!r}, and max_tokens allows a batch {self.tokens:,}. Raise that, "
                    "or cut the lists with ListSlice or RandomCrop in transforms."
                )

    def counts(self, group: int, start: int, stop: int) -> HostArray:
        """The items, as uint32, that some stored rows have once the graph has cut them."""
        return self._items.counts(group, start, stop)

    def check(self, batch: Batch, sizes: Sequence[int]) -> None:
        """A user's operator may have added items. `batch` is several, of so many rows."""
        if self._items.steps and (offsets := batch[self.column].offsets) is not None:
            bounds = arrays.to_numpy(arrays.take(offsets, np.cumsum([0, *sizes])))
            self._check_items(self.column, np.diff(bounds).max())

    def spare_rows(self, program: Program, batch_size: int) -> int:
        """Those that `pad_last` needs in every batch, for the items that it adds."""
        if not any(map(_is_ragged, program.output_schema)):
            return 0
        if batch_size < 2 or program.defers:
            raise ValueError(
                "With max_tokens, pad_last fills the lists of a spare row once the graph has run. "
                "So it needs a batch_size of at least 2, and no table that is being trained in "
                "transforms: look that up in the model."
            )
        counted = program.output_schema.get(self.column)
        events = counted and _is_ragged(counted) and counted.facts.events
        for column in filter(_is_ragged, program.output_schema):
            if column.name != self.column and not (events and events == column.facts.events):
                self._check_room(column.name, program, batch_size - 1)
        return 1

    def filled(self, batch: Batch, outputs: Schema, filling: Filling) -> Batch:
        """Every ragged column with `tokens` items in each batch. Filler rows get the new ones."""
        columns = dict(batch.by_name)
        for described in filter(_is_ragged, outputs):
            if (lists := batch[described.name]).offsets is not None:
                self._check_items(described.name, (items := filling.items(lists)).max())
                missing = self.tokens - items
                padding = _padding(lists, described, int(missing.max()))
                columns[described.name] = filling.with_items(lists, padding, missing)
        return batch.with_columns(columns)

    def _check_room(self, name: str, program: Program, rows: int) -> None:
        """Refuse another ragged column, unless it has room in any batch of so many rows.

        A row has at most some share of its counted items, and an excess. So a batch has at most
        that share of the budget, and the greatest excesses.
        """
        other, shares = _Items(self._contents, program, name), np.array([0, 0.5, 1])
        excesses = np.zeros((len(shares), 0))
        rows = min(rows, 2 * self.tokens + 1)  # So many excesses of half an item are too much.
        for group, count in enumerate(self._contents.source.group_rows):
            own = other.counts(group, 0, count) - shares[:, None] * self.counts(group, 0, count)
            excesses = np.append(excesses, np.maximum(own, 0), axis=1)
            if excesses.shape[1] > rows:
                excesses = np.partition(excesses, -rows)[:, -rows:]
        if (most := int((shares * self.tokens + excesses.sum(1)).min())) > self.tokens:
            items = f"{most:,}" if other.lengths else "any number of"
            raise ValueError(
                f"pad_last gives every ragged column the {self.tokens:,} items of max_tokens, but "
                f"a batch may have {items} items in {name!r}. Put {name!r} through Padding, cut it "
                "with ListSlice, or use a smaller batch_size."
            )

    def _check_items(self, name: str, items: int) -> None:
        if items > self.tokens:
            raise ValueError(
                f"A batch has {items:,} items in {name!r}, and max_tokens allows {self.tokens:,}. "
                "An operator has made its lists longer: have the data hold those items."
            )


class _Items:
    """How many items each row has in the column `name`.

    Attributes:
        lengths: Of the stored lists that become the column, if there are such.
        steps: Those on the way from them.
    """

    def __init__(self, contents: Contents, program: Program, name: str) -> None:
        if (value := program.outputs.get(name) or program.inputs.get(name)) is None:
            raise UnknownColumnError(name, program.outputs)
        self.steps: list[Step] = []
        while _is_list(value) and value in program.makers:
            self.steps.insert(0, step := program.steps[program.makers[value]])
            if not (lists := list(filter(_is_list, step.operands))):
                break
            value = next((each for each in lists if each.name == value.name), lists[0])
        read = (each for each in program.inputs.values() if each == value and _is_list(each))
        self.lengths = next((ListLengths(contents, each.schema) for each in read), None)

    def counts(self, group: int, start: int, stop: int) -> HostArray:
        """Lists of unknown lengths count with the most that the steps may keep."""
        unknown = np.broadcast_to(_MOST_TOKENS, stop - start)
        counts = self.lengths.of(group, start, stop) if self.lengths else unknown
        for step in self.steps:
            counts = step.instruction.kept_items(step, counts.astype(np.int64, copy=False))
        return counts.astype(np.uint32, copy=False)


def _padding(lists: Column, described: ColumnSchema, count: int) -> Column:
    """So many items for `lists`. If its items are lists, they are empty."""
    depth = len(all_offsets(lists)) - 1
    shape = (0 if depth else count, *leaf(lists).stored.shape[1:])
    values, fill = blank(shape, lists.dtype), padding_of(described)
    if fill and isinstance(values, np.ndarray) and holds(lists.dtype, fill):
        values[:] = fill
    levels = [np.zeros(1 if at else count + 1, np.int64) for at in range(depth)]
    return nest(ScalarColumn.unchecked(values, np.zeros(shape, bool)), levels)


def _is_ragged(column: ColumnSchema) -> bool:
    return column.shape[1:2] == (None,)


def _is_list(value: Value) -> bool:
    return len(value.schema.shape) > 1
