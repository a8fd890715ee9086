"""Parts of lists, and training examples made from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from merlin.loader.arguments import check_integer
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST
from merlin.loader.columns.reshape import cut_lists, reshape
from merlin.loader.graph import BoundSelector, Columns
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import ColumnOperator
from merlin.loader.ops.schemas import check_free, check_name, is_sequence
from merlin.loader.program import Emit, Instruction, Nulls, Step, Traits, Value
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.facts import History
from merlin.loader.schema.shapes import Shape

_LONGEST = 2**62


class ListOperator(ColumnOperator):
    """Works on the selected lists, ragged or of one length, and passes other columns through."""

    cuts: ClassVar[bool] = True
    """Whether it cuts lists. The targets of the same events are then cut at the same places."""

    def _lists(self, selector: BoundSelector) -> list[ColumnSchema]:
        """The selected ones first."""
        schema = selector.schema
        selected = schema.select_by_name(self._names(selector))
        lists = list(filter(is_sequence, selected))
        if self._is_literal or not self.cuts:
            return lists
        events = {each.facts.events for each in lists} - {""}
        targets = (schema - selected).select_by_tag(Tags.TARGET)
        return lists + [each for each in targets if each.facts.events in events]

    def _check_targets(self, lists: list[ColumnSchema], selector: BoundSelector) -> None:
        if self._is_literal or self._columns:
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
        self, selector: BoundSelector, columns: Mapping[str, Value], *, may_be_padded: bool = False
    ) -> list[Value]:
        if not (lists := self._lists(selector)):
            raise ValueError(f"None of the columns {self._names(selector)} holds lists.")
        for column in lists:
            if column.facts.is_padded and not may_be_padded:
                raise ValueError(
                    f"Column {column.name!r} is padded, so its lists have lost their lengths. Put "
                    f"{type(self).__name__} before Padding."
                )
        self._check_targets(lists, selector)
        return [columns[column.name] for column in lists]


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

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        (start, end), made = self._ends, dict(columns)
        for x in self._checked(selector, columns):
            cut = _cut_schema(x.schema, start, end, f"[{start}:{end}]", start < 0)
            (made[x.name],) = emit.step(SliceLists(start, end), [x], [cut])
        return made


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

    rowwise = False  # Each batch has a generator of its own.
    training_only = True

    def __init__(self, length: int, *, columns: Columns | None = None) -> None:
        super().__init__(columns, length=length)
        self._length = check_integer("length", length, 1, _LONGEST)

    def for_serving(self) -> ListSlice:
        return ListSlice(-self._length, columns=self.config()["columns"])

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        lists, made = self._checked(selector, columns), dict(columns)
        (starts,) = emit.step(self, [_lengths(lists, emit)], [ColumnSchema("starts")])
        # Another crop of the same events draws other places.
        cut = f"[any {self._length} of {lists[0].name}]"
        for x in lists:
            cropped = _cut_schema(x.schema, 0, self._length, cut)
            (made[x.name],) = emit.step(_Crop(self._length), [x, starts], [cropped])
        return made

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        spare = np.maximum(columns[0].values - self._length, 0)
        return [ScalarColumn.unchecked(rows.rng.integers(spare + 1))]


class NextItem(ListOperator, builtin=True):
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

    training_only = True

    def __init__(self, name: str, *, columns: Columns | None = None) -> None:
        super().__init__(columns, name=name)
        self.name = check_name(name)

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        check_free(self.name, columns)
        lists, made = self._checked(selector, columns), dict(columns)
        lengths = [_lengths(lists, emit)] if len(lists) > 1 else []
        for x in lists:
            cut = _cut_schema(x.schema, 0, -1, "[0:-1]")
            (made[x.name],) = emit.step(SliceLists(0, -1), [x], [cut], after=lengths)
        target = made[lists[0].name].schema.with_name(self.name).with_tags(Tags.TARGET)
        later = SliceLists(1, _LONGEST, Nulls.DRAWN)
        (made[self.name],) = emit.step(later, lists[:1], [target], after=lengths)
        return made


@dataclass(frozen=True, eq=False)
class SliceLists(Instruction):
    start: int
    end: int
    nulls: Nulls = Nulls.KEPT

    @property
    def traits(self) -> Traits:
        return Traits(nulls=self.nulls)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        lists = ragged(columns[0])
        return [_cut(lists, *self._ends(np.diff(lists.offsets)), step.makes[0])]

    def kept_items(self, step: Step, lengths: HostArray) -> HostArray:
        starts, stops = self._ends(lengths)
        return stops - starts

    def _ends(self, lengths: HostArray) -> tuple[HostArray, HostArray]:
        starts, stops = (
            np.maximum(lengths + at, 0) if at < 0 else np.minimum(lengths, min(at, _LONGEST))
            for at in (self.start, self.end)
        )
        return starts, np.maximum(starts, stops)


@dataclass(frozen=True, eq=False)
class _Crop(Instruction):
    length: int

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        lists, starts = ragged(columns[0]), columns[1].values
        stops = starts + np.minimum(np.diff(lists.offsets), self.length)
        return [_cut(lists, starts, stops, step.makes[0])]

    def kept_items(self, step: Step, lengths: HostArray) -> HostArray:
        return np.minimum(lengths, self.length)


class CommonLengths(Instruction):
    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        if not columns:  # A request has none of the lists, so nothing will read this.
            return [ScalarColumn.unchecked(np.zeros(rows.num_rows, np.int64))]
        return [ScalarColumn.unchecked(common_lengths(step.operands, list(map(ragged, columns))))]


def _lengths(lists: Sequence[Value], emit: Emit) -> Value:
    """Those that all the lists have, or all that a request has."""
    return emit.step(CommonLengths(), [], [ColumnSchema("lengths")], optional=lists)[0]


def ragged(column: Column) -> Column:
    """On the host, with offsets even if its lists have one length."""
    return HOST.as_lists(column.cpu(), 1)


def common_lengths(values: Sequence[Value], columns: Sequence[Column]) -> HostArray:
    (first, lists), *others = zip(values, columns, strict=True)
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


def _cut(lists: Column, starts: HostArray, stops: HostArray, result: Value) -> Column:
    """`starts` and `stops` count from each list's own first item."""
    firsts = lists.offsets[:-1]
    return reshape(cut_lists(lists, firsts + starts, firsts + stops), result.schema.shape)
