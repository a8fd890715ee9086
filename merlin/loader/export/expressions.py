"""The instructions of expressions that are no arithmetic on arrays: members, and rows' lists."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from merlin.loader.export import array_api as xp
from merlin.loader.export.columns import (
    Column,
    as_declared,
    as_lists,
    both,
    lengths_of,
    spread,
    sum_lists,
)
from merlin.loader.export.lookup import count_reached, look_up
from merlin.loader.export.shaping import arange, length, take, take_from
from merlin.loader.export.tensor import FLOAT64, TEXT, Tensor, astype, where
from merlin.loader.export.translation import Translation, translate
from merlin.loader.program import Step
from merlin.loader.program.lists import CountItems, PreviousItems, Spread, SumItems
from merlin.loader.program.logic import IsIn


@translate.register
def _is_in(instruction: IsIn, step: Step, graph: Translation, x: Column) -> list[Column]:
    members = instruction.members

    def is_member(values: Tensor) -> Tensor:
        if values.dtype == TEXT:
            return look_up(values, pa.array(members), np.ones(len(members)), 0, len(members)) == 1
        return take_from(members, count_reached(members, values) - 1) == values

    return [replace(x, values=is_member(x.values), unmasked=None)]


@translate.register
def _spread(_: Spread, step: Step, graph: Translation, *columns: Column) -> list[Column]:
    single, lists = graph.together(columns)
    return [single.moved(lambda by_row: spread(by_row, lists), lists.levels)]


@translate.register
def _count(_: CountItems, step: Step, graph: Translation, x: Column) -> list[Column]:
    return [Column(lengths_of(as_lists(x, 1).levels[0]), None, (), x.sources)]


@translate.register
def _sum(instruction: SumItems, step: Step, graph: Translation, x: Column) -> list[Column]:
    lists = as_lists(x, 1)
    items = lists.holding(lists.operand, lists.valid, 0).values
    sums = Column(sum_lists(items, lists.levels[0]), None, (), x.sources)
    if instruction.may_overflow:
        error = sum_lists(astype(items, FLOAT64), lists.levels[0]) - astype(sums.values, FLOAT64)
        message = f"{{}} overflows {items.dtype}. Cast to floats first."
        graph.refuse(xp.abs(error) > 2.0**63, sums, step.makes[0].name, message)
    return [sums]


@translate.register
def _previous(_: PreviousItems, step: Step, graph: Translation, x: Column) -> list[Column]:
    lists = as_lists(x, 1)
    places = arange(length(lists.values))
    is_later = places != spread(lists.levels[0], lists)
    before = lists.moved(lambda each: take(each, where(is_later, places - 1, places)), lists.levels)
    before = before.holding(before.values, both(before.valid, is_later))
    return [as_declared(before, step.makes[0].schema.shape)]
