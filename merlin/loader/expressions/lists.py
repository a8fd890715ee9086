"""The functions of each row's list. Padding is no item."""

from dataclasses import replace

import numpy as np

from merlin.loader.expressions import functions
from merlin.loader.expressions.operands import Operand, Writer
from merlin.loader.expressions.types import BOOL, FLOAT64, INT64, Time, Type, promoted
from merlin.loader.program import Value, lists


def length(write: Writer, x: Operand) -> Operand:
    if x.items is not None:
        return _count(write, _of_single_values(write, x.items))
    return Operand(INT64, write.step(lists.CountItems(), INT64, (None,), _lists(write, x)))


def total(write: Writer, x: Operand) -> Operand:
    kind = _numbers(write, x).type
    wide = FLOAT64 if kind.kind in "nf" else Type.of("u8") if kind.dtype == np.uint64 else INT64
    sums = _sum(write, write.to(x, wide), wide != FLOAT64 and kind.dtype.itemsize == 8)
    is_narrow = kind.kind in "biu" and kind.dtype.itemsize < 4
    return sums if is_narrow or kind.is_null else write.to(sums, kind)


def mean(write: Writer, x: Operand) -> Operand:
    kind = _numbers(write, x).type
    count = _count(write, functions.negation(write, functions.is_null(write, x)))
    means = functions.calculate(write, "/", _sum(write, write.to(x, FLOAT64)), count)
    means = write.where(functions.compare(write, ">", count, Operand.written(0)), means)
    return write.to(means, kind) if kind.kind == "f" or kind.time else means


def difference(write: Writer, x: Operand) -> Operand:
    if _of_single_values(write, x).type.kind not in "tf":
        functions.taking(write, "nbiuf", x)
        x = write.to(x, Type(promoted([x.type.dtype, np.dtype(np.int8)])))
    items = _lists(write, _without_padding(write, x))
    before = replace(x, value=write.step(lists.PreviousItems(), x.type, x.shape, items))
    return functions.calculate(write, "-", x, before)


def contains(write: Writer, x: Operand, item: Operand) -> Operand:
    """As in Polars, a null is found among nulls."""
    _of_single_values(write, x)
    if len(item.shape) > 1:
        raise TypeError(f"{write.text} looks for one value in each row, but is given lists.")
    nulls = functions.combine(write, "&", *(functions.is_null(write, each) for each in (x, item)))
    found = functions.fill_null(write, functions.compare(write, "==", x, item), nulls)
    return functions.compare(write, ">", _count(write, found), Operand.written(0))


def _count(write: Writer, flags: Operand) -> Operand:
    return _sum(write, write.to(write.to(flags, BOOL), INT64))


def _sum(write: Writer, x: Operand, may_overflow: bool = False) -> Operand:
    if write.taken is not None and may_overflow:
        x = write.where(write.taken, x)
    items = _lists(write, _without_padding(write, x))
    return Operand(x.type, write.step(lists.SumItems(may_overflow), x.type, (None,), items))


def _without_padding(write: Writer, x: Operand) -> Operand:
    return x if x.items is None else write.where(x.items, x)


def _lists(write: Writer, x: Operand) -> Value:
    if x.value is None or len(x.shape) < 2:
        raise TypeError(f"{write.text} needs a list in each row, but is given single values.")
    return x.value


def _of_single_values(write: Writer, x: Operand) -> Operand:
    if len(_lists(write, x).schema.shape) > 2:
        raise TypeError(f"{write.text} needs lists of single values, but got the shape {x.shape}.")
    return x


def _numbers(write: Writer, x: Operand) -> Operand:
    if _of_single_values(write, x).type.time is not Time.SPAN:
        functions.taking(write, "nbiuf", x)
    return x
