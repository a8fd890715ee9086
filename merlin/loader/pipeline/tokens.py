"""What `max_tokens` means in a graph: how many items each row has, and what fills a batch up."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.arguments import check_integer
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import backend_of
from merlin.loader.columns.convert import blank, holds
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.lengths import ListLengths
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.schemas import padding_of
from merlin.loader.program import Program, Step, Value
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.schema import UnknownColumnError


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
        self.tokens = check_integer("max_tokens", tokens, 1, 2**31 - 1)
        read, self._steps = _trace(program, self.column)
        self._lengths = ListLengths(contents, read)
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
        counts = self._lengths.of(group, start, stop)
        for step in self._steps:
            counts = step.instruction.kept_items(step, counts.astype(np.int64, copy=False))
        return counts.astype(np.uint32, copy=False)

    def check(self, batch: Batch, sizes: Sequence[int]) -> None:
        """A user's operator may have added items. `batch` is several, of so many rows."""
        if self._steps and (offsets := batch[self.column].offsets) is not None:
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
        return 1

    def filled(self, batch: Batch, outputs: Schema) -> Batch:
        """Every ragged column with exactly `tokens` items. The new ones are in the filler rows."""
        columns = dict(batch.by_name)
        for described in filter(_is_ragged, outputs):
            if (lists := batch[described.name]).offsets is not None:
                columns[described.name] = self._filled(lists, described, batch.filler_rows)
        return batch.with_columns(columns)

    def _filled(self, lists: Column, described: ColumnSchema, rows: int) -> Column:
        backend, real = backend_of(lists), len(lists) - rows
        items = int(lists.offsets[real])
        self._check_items(described.name, items)
        missing, depth = self.tokens - items, len(all_offsets(lists))
        shape = (missing if depth == 1 else 0, *leaf(lists).stored.shape[1:])
        values, fill = blank(shape, lists.dtype), padding_of(described)
        if fill and isinstance(values, np.ndarray) and holds(lists.dtype, fill):
            values[:] = fill
        # Even shares keep the longest sequence short, which attention pays for.
        levels = [np.arange(rows + 1) * missing // rows]
        levels += (np.zeros(1 if at else missing + 1, np.int64) for at in range(depth - 1))
        filler = nest(ScalarColumn.unchecked(values, np.zeros(shape, bool)), levels)
        return backend.concatenate([lists[:real], filler])

    def _check_items(self, name: str, items: int) -> None:
        if items <= self.tokens:
            return
        remedy = "Give max_tokens the longest list, or put the others through Padding."
        if name == self.column:
            remedy = "An operator has made its lists longer: have the data hold those items."
        raise ValueError(
            f"A batch has {items:,} items in {name!r}, and max_tokens allows {self.tokens:,}. "
            f"{remedy}"
        )


def _trace(program: Program, name: str) -> tuple[ColumnSchema, list[Step]]:
    """The input whose lists become the column `name`, and the steps on the way."""
    if (value := program.outputs.get(name) or program.inputs.get(name)) is None:
        raise UnknownColumnError(name, program.outputs)
    steps: list[Step] = []
    while _is_list(value) and value in program.makers:
        steps.insert(0, step := program.steps[program.makers[value]])
        lists = list(filter(_is_list, step.operands))
        if not lists:
            break
        value = next((each for each in lists if each.name == value.name), lists[0])
    for each in filter(_is_list, program.inputs.values()):
        if each == value:
            return each.schema, steps
    raise TypeError(
        f"max_tokens counts the items of a list that the data set has, but {name!r} is neither "
        "one nor made from one. Name such a column."
    )


def _is_ragged(column: ColumnSchema) -> bool:
    return column.shape[1:2] == (None,)


def _is_list(value: Value) -> bool:
    return len(value.schema.shape) > 1
