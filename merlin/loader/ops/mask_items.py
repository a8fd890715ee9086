"""Items of lists, hidden for a model to predict."""

from collections.abc import Mapping

import numpy as np

from merlin.loader.arguments import check_number
from merlin.loader.columns import Batch, Column, ListColumn, ScalarColumn
from merlin.loader.columns.backends import HOST
from merlin.loader.columns.convert import convert, fit_for
from merlin.loader.columns.leaves import all_offsets, leaf, nest, spread
from merlin.loader.columns.reshape import reshape
from merlin.loader.graph import BoundSelector, Columns
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.lists import ListOperator, common_lengths, ragged
from merlin.loader.ops.schemas import (
    IGNORED,
    check_free,
    check_holds,
    check_name,
    check_numbers,
    derived,
)
from merlin.loader.program import Emit, Nulls, Step, Value
from merlin.loader.program.values import by_name
from merlin.loader.schema import ColumnSchema, Tags


class MaskItems(ListOperator, builtin=True):
    """Hides random items of lists, at least one a row, for a model such as BERT4Rec to predict.

    All the selected lists are hidden at the same places. Nulls and padding are never chosen. When
    a workflow serves a request, nothing is hidden.

    Args:
        probability: the chance that an item is hidden.
        value: the number that takes a hidden item's place, or a dict of them by column.
        name: the name of the int64 target. It has the hidden items of the first selected list,
            and -100 elsewhere, even where `Padding` later pads it.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> result = (["seen"] >> ops.MaskItems(0.2, 99, "hidden")).transform({"seen": [[7], []]})
        >>> result["seen"].to_list(), result["hidden"].to_list()
        ([[99], []], [[7], []])
    """

    rowwise = False  # Each batch has a generator of its own.
    training_only, nulls = True, Nulls.DRAWN
    combines, cuts = True, False

    def __init__(
        self,
        probability: float,
        value: float | Mapping[str, float],
        name: str,
        *,
        columns: Columns | None = None,
    ) -> None:
        super().__init__(columns, probability=probability, value=value, name=name)
        self._probability = check_number("probability", probability, 0, 1)
        self.name = check_name(name)
        self._value = dict(value) if isinstance(value, Mapping) else value
        for each in value.values() if isinstance(value, Mapping) else [value]:
            if not isinstance(each, int | float | np.number):
                raise TypeError(f"value must be a number, such as an unused code; got {each!r}.")

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        check_free(self.name, columns)
        lists = self._checked(selector, columns, may_be_padded=True)
        first = lists[0].schema
        if len(first.shape) > 2 or (first.dtype is not None and first.dtype.kind not in "iu"):
            raise TypeError(
                f"The target is made from the first list, which must hold integers; got {first}. "
                "Select the items first, and put Categorify before MaskItems."
            )
        target = derived(first, self.name, np.int64).with_tags(Tags.TARGET)
        target = target.with_facts(ignored=IGNORED, fill=IGNORED)
        made = emit.step(self, lists, [*(self._masked(x.schema) for x in lists), target])
        return {**columns, **by_name(*made)}

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        lists = list(map(ragged, columns))
        lengths, items, offsets = (
            common_lengths(step.reads, lists),
            leaf(lists[0]),
            lists[0].offsets,
        )
        hidden = self._choose(rows.rng, lengths, offsets, HOST.valid_values(items))
        made = [
            self._hide(each, hidden, x.schema) for x, each in zip(step.reads, lists, strict=True)
        ]
        labels = convert(items, np.dtype(np.int64), exact=True).numbers
        made.append(ListColumn.unchecked(np.where(hidden, labels, IGNORED), items.valid, offsets))
        return [reshape(each, x.schema.shape) for x, each in zip(step.makes, made, strict=True)]

    def _choose(
        self, rng: np.random.Generator, lengths: HostArray, offsets: HostArray, valid: HostArray
    ) -> HostArray:
        draws = np.where(valid, rng.random(len(valid)), 2)
        # A row's least draw is among those below the probability, unless there are none.
        least = np.minimum.reduceat(draws, offsets[:-1][lengths > 0])
        is_least = draws == np.repeat(least, lengths[lengths > 0])
        hidden: HostArray = valid & ((draws < self._probability) | is_least)
        return hidden

    def _hide(self, lists: Column, hidden: HostArray, described: ColumnSchema) -> Column:
        value = self._value_for(described.name)
        items = fit_for(leaf(lists), value)
        for offsets in all_offsets(lists)[1:]:
            hidden = np.repeat(hidden, np.diff(offsets))
        data, valid = items.numbers.copy(), items.valid
        data[hidden] = value
        if valid is not None:  # Whether a hidden item was null must not show either.
            valid = valid | spread(hidden, valid.shape)
        return nest(ScalarColumn.unchecked(data, valid), all_offsets(lists))

    def _masked(self, column: ColumnSchema) -> ColumnSchema:
        check_numbers(column)
        value = self._value_for(column.name)
        check_holds(column, value)
        if (domain := column.int_domain) is None or None in domain[:2]:
            return column
        wider = domain._replace(min=min(domain.min, int(value)), max=max(domain.max, int(value)))
        return column.with_properties({"domain": wider._asdict()})

    def _value_for(self, name: str) -> float:
        if not isinstance(self._value, dict):
            return self._value
        if name not in self._value:
            raise ValueError(
                f"value has no entry for column {name!r}, only for {list(self._value)}."
            )
        return self._value[name]
