"""Parts of lists, and training examples made from them."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from merlin.loader.arguments import check_integer
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import HOST
from merlin.loader.columns.reshape import cut_lists, reshape
from merlin.loader.graph import BoundSelector, Columns, ColumnSelector, Traits
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import ColumnOperator, schema_of
from merlin.loader.ops.schemas import check_free, check_name, is_sequence
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.facts import History
from merlin.loader.schema.shapes import Shape

_LONGEST = 2**62


class ListOperator(ColumnOperator):
    """Works on the selected lists, ragged or of one length, and passes other columns through."""

    cuts: ClassVar[bool] = True
    """Whether it cuts lists. The targets of the same events are then cut at the same places."""

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        assert isinstance(col_selector, BoundSelector)
        return {each.name: [each.name] for each in self._lists(col_selector.schema, col_selector)}

    def _lists(self, schema: Schema, selector: ColumnSelector) -> list[ColumnSchema]:
        """The selected ones first."""
        selected = schema.select_by_name(self._names(selector))
        lists = list(filter(is_sequence, selected))
        is_settled = not isinstance(selector, BoundSelector) or selector.is_partial
        if is_settled or self._is_literal or not self.cuts:
            return lists
        events = {each.facts.events for each in lists} - {""}
        targets = (schema - selected).select_by_tag(Tags.TARGET)
        return lists + [each for each in targets if each.facts.events in events]

    def _check_targets(self, lists: list[ColumnSchema], selector: ColumnSelector) -> None:
        if self._is_literal or self._columns or not isinstance(selector, BoundSelector):
            return
        passed_over = selector.schema.select_by_name(selector.chosen) - Schema(lists)
        unknown = [each for each in passed_over if is_sequence(each) and not each.facts.events]
        if self.cuts and unknown and not all(each.facts.events for each in lists):
            names = [each.name for each in lists]
            raise ValueError(
                f"Should the target {unknown[0].name!r} be cut at the same places as {names}? Say "
                f"so with columns={[*names, unknown[0].name]}, or leave it whole with "
                f"columns={names}."
            )

    def _checked(
        self, schema: Schema, selector: ColumnSelector, *, may_be_padded: bool = False
    ) -> list[ColumnSchema]:
        if not (lists := self._lists(schema, selector)):
            raise ValueError(f"None of the columns {self._names(selector)} holds lists.")
        for column in lists:
            if column.facts.is_padded and not may_be_padded:
                raise ValueError(
                    f"Column {column.name!r} is padded, so its lists have lost their lengths. Put "
                    f"{type(self).__name__} before Padding."
                )
        self._check_targets(lists, selector)
        return lists

    def _read(self, selector: ColumnSelector, batch: Batch) -> dict[ColumnSchema, Column]:
        """The selected lists, each as a ragged column on the host."""
        lists = self._lists(schema_of(selector, batch), selector)
        return {each: HOST.as_lists(batch[each.name].cpu(), 1) for each in lists}


class ListSlice(ListOperator, builtin=True):
    """Gives `items[start:end]` of each list, as Python slices it.

    Args:
        start: the first place to keep, from the end if it is negative. If it is positive and there
            is no `end`, it is the end instead, as in NVTabular: `ListSlice(5)` keeps five items.
        end: the place to stop before, from the end if it is negative.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["seen"] >> ops.ListSlice(-2)
        >>> graph.transform({"seen": [[7, 8, 9], [5]]})["seen"].to_list()
        [[8, 9], [5]]
    """

    def __init__(
        self, start: int, end: int | None = None, *, columns: Columns | None = None
    ) -> None:
        super().__init__(columns, start=start, end=end)
        start = check_integer("start", start, -_LONGEST, 2 * _LONGEST)
        if end is None:
            start, end = (0, start) if start > 0 else (start, _LONGEST)
        self._ends = start, check_integer("end", end, -_LONGEST, 2 * _LONGEST)

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        lists = self._checked(input_schema, col_selector)
        start, end = self._ends
        cut = (_cut_schema(each, start, end, f"[{start}:{end}]", start < 0) for each in lists)
        return input_schema + Schema(cut)

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        columns = dict(batch.by_name)
        for described, lists in self._read(col_selector, batch).items():
            columns[described.name] = _slice(lists, described, *self._ends)
        return batch.with_columns(columns)


class RandomCrop(ListOperator, builtin=True):
    """Keeps a random run of `length` items of each list, the same in all the selected lists.

    Shorter lists stay whole. When a workflow serves a request, it keeps the last `length` items.

    Args:
        length: how many consecutive items to keep.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["seen"] >> ops.RandomCrop(2)
        >>> graph.transform({"seen": [[7, 8, 9]]})["seen"].to_list()[0] in ([7, 8], [8, 9])
        True
    """

    traits = Traits(rowwise=False)  # Each batch has a generator of its own.
    training_only = True

    def __init__(self, length: int, *, columns: Columns | None = None) -> None:
        super().__init__(columns, length=length)
        self._length = check_integer("length", length, 1, _LONGEST)

    def for_serving(self) -> ListSlice:
        return ListSlice(-self._length, columns=self.config()["columns"])

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        lists = self._checked(input_schema, col_selector)
        # Another crop of the same events draws other places.
        cut = f"[any {self._length} of {lists[0].name}]"
        return input_schema + Schema(_cut_schema(each, 0, self._length, cut) for each in lists)

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        if not (selected := self._read(col_selector, batch)):
            return batch
        lengths = common_lengths(selected)
        kept = np.minimum(lengths, self._length)
        starts = batch.rng.integers(lengths - kept + 1)
        columns = dict(batch.by_name)
        for described, lists in selected.items():
            shape = _sliced_shape(described, 0, self._length)
            columns[described.name] = reshape(_cut(lists, starts, starts + kept), shape)
        return batch.with_columns(columns)


class TargetMaker(ListOperator):
    """Adds the target `name`, made from the first of the selected lists."""

    training_only = True
    name: str

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        assert isinstance(col_selector, BoundSelector)
        lists, selected = super().lineage(col_selector), self._names(col_selector)
        # Each comes from all, so that the first list stays the first.
        names = [name for name in lists if name in selected]
        targets = {name: [*names, name] for name in lists if name not in selected}
        return dict.fromkeys([*names, self.name], names) | targets


class NextItem(TargetMaker, builtin=True):
    """Makes examples for predicting each item of a list from those before it.

    The selected lists lose their last item, and the target is the first of them without its first
    item. When a workflow serves a request, the lists stay whole.

    Args:
        name: the name of the target.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> result = (["seen"] >> ops.NextItem("next")).transform({"seen": [[7, 8, 9], [5]]})
        >>> result["seen"].to_list(), result["next"].to_list()
        ([[7, 8], []], [[8, 9], []])
    """

    def __init__(self, name: str, *, columns: Columns | None = None) -> None:
        super().__init__(columns, name=name)
        self.name = check_name(name)

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        check_free(self.name, input_schema)
        checked = self._checked(input_schema, col_selector)
        lists = [_cut_schema(each, 0, -1, "[0:-1]") for each in checked]
        return input_schema + Schema([*lists, lists[0].with_name(self.name).with_tags(Tags.TARGET)])

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        selected, columns = self._read(col_selector, batch), dict(batch.by_name)
        common_lengths(selected)
        for described, lists in selected.items():
            columns[described.name] = _slice(lists, described, 0, -1)
        described, first = next(iter(selected.items()))
        return batch.with_columns(columns | {self.name: _slice(first, described, 1, _LONGEST)})


def common_lengths(selected: dict[ColumnSchema, Column]) -> HostArray:
    (first, lists), *others = selected.items()
    lengths: HostArray = np.diff(lists.offsets)
    for other, each in others:
        if (differs := np.diff(each.offsets) != lengths).any():
            row = int(differs.argmax())
            raise ValueError(
                f"Lists that are selected together must have the same lengths, but a row has "
                f"{lengths[row]} items in {first.name!r} and {np.diff(each.offsets)[row]} in "
                f"{other.name!r}. Select only those that describe the same events."
            )
    return lengths


def _sliced_shape(column: ColumnSchema, start: int, end: int) -> Shape:
    rows, size, *rest = column.shape
    return (rows, size if size is None else len(range(size)[start:end]), *rest)


def _cut_schema(
    column: ColumnSchema, start: int, end: int, cut: str, implies_time: bool = True
) -> ColumnSchema:
    """Lists that have had the same `cut` are still in step."""
    history = column.facts.history or (History() if implies_time else None)
    if history and history.events:
        history = replace(history, events=history.events + cut)
    sizes = column.facts.fixed_sizes
    sizes = (len(range(sizes[0])[start:end]), *sizes[1:]) if sizes else ()
    properties = {key: each for key, each in column.properties.items() if key != "value_count"}
    column = replace(column, shape=_sliced_shape(column, start, end), properties=properties)
    return column.with_facts(history=history, fixed_sizes=sizes)


def _slice(lists: Column, described: ColumnSchema, start: int, end: int) -> Column:
    lengths = np.diff(lists.offsets)
    starts, stops = (
        np.maximum(lengths + place, 0) if place < 0 else np.minimum(lengths, min(place, _LONGEST))
        for place in (start, end)
    )
    cut = _cut(lists, starts, np.maximum(starts, stops))
    return reshape(cut, _sliced_shape(described, start, end))


def _cut(lists: Column, starts: HostArray, stops: HostArray) -> Column:
    """`starts` and `stops` count from each list's own first item."""
    return cut_lists(lists, lists.offsets[:-1] + starts, lists.offsets[:-1] + stops)
