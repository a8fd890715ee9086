"""The instructions of expressions that go between a row and the items of its list."""

from dataclasses import dataclass

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST, Backend, backend_of
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest, spread
from merlin.loader.program.elementwise import cast, in_real_rows, like
from merlin.loader.program.values import Instruction, Nulls, Step, Traits


class Spread(Instruction):
    """Each row's single value, at every place of the second operand's lists."""

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        backend, (single, lists) = _together(*columns)
        levels, shape = all_offsets(lists), leaf(lists).stored.shape
        with backend.active() as xp:
            owners = backend.device.arange(len(lists))
            for offsets in levels:
                owners = _repeated(backend, owners, offsets)
            items = backend.take(single, xp.reshape(spread(owners, shape), (-1,)))
            return [nest(map_arrays(items, lambda each: arrays.reshape(each, shape)), levels)]


class CountItems(Instruction):
    """The length of each row's list, as int64."""

    @property
    def traits(self) -> Traits:
        return Traits(nulls=Nulls.FILLED)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        backend, (column,) = _together(*columns)
        offsets = backend.as_lists(column, 1).offsets
        with backend.active():
            return [_for_rows(step, rows, backend, offsets[1:] - offsets[:-1])]


@dataclass(frozen=True, eq=False)
class SumItems(Instruction):
    """The sum of the valid items of each row's list, which are int64, uint64 or float64."""

    may_overflow: bool = False

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        backend, (column,) = _together(*columns)
        lists = backend.as_lists(column, 1)
        with backend.active() as xp, np.errstate(all="ignore"):
            items, offsets = lists.stored, lists.offsets
            if lists.valid is not None:
                items = xp.where(lists.valid, items, like(items, 0))
            sums = backend.sum_lists(items, offsets)
            if self.may_overflow:
                # A sum that has wrapped is off by twice this or more, and floats round far less.
                error = backend.sum_lists(cast(items, np.float64), offsets) - cast(sums, np.float64)
                if bool(xp.any(xp.abs(error) > 2.0**63)):
                    (made,) = step.makes
                    raise ValueError(f"{made.name} overflows {made.dtype}. Cast to floats first.")
            return [_for_rows(step, rows, backend, sums)]


class PreviousItems(Instruction):
    """For each item of a list of numbers, the one before it. For the first that is a null."""

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        backend, (column,) = _together(*columns)
        lists, shape = backend.as_lists(column, 1), leaf(column).stored.shape
        with backend.active() as xp:
            places = backend.device.arange(len(leaf(lists)))
            valid = places != _repeated(backend, lists.offsets[:-1], lists.offsets)
            before = backend.take(leaf(lists), places - cast(valid, np.int64))
            valid = valid if before.valid is None else valid & before.valid
            items = ScalarColumn.unchecked(*(xp.reshape(a, shape) for a in (before.stored, valid)))
        return [nest(items, all_offsets(column))]


def _together(*columns: Column) -> tuple[Backend, list[Column]]:
    """Text is always on the host."""
    backend = HOST if any(column.dtype == object for column in columns) else backend_of(*columns)
    return backend, [one.cpu() if backend.on_host else backend.move(one) for one in columns]


def _repeated(backend: Backend, values: Array, offsets: Array) -> Array:
    """Each list's own value, for each of its items."""
    if backend.on_host:
        return np.repeat(values, np.diff(offsets))
    places, xp = backend.device.arange(int(offsets[-1])), backend.xp
    return xp.take(values, xp.searchsorted(offsets, places, side="right") - 1)


def _for_rows(step: Step, rows: Batch, backend: Backend, values: Array) -> Column:
    valid = None if step.reads[0].per_batch else in_real_rows(rows, backend, None, values.shape)
    return ScalarColumn.unchecked(values, valid)
