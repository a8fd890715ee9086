"""Columns of tensors, and what is done with their lists."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, overload

from merlin.loader.export.array_api import maximum, minimum
from merlin.loader.export.shaping import (
    Size,
    add_up,
    any_beyond,
    arange,
    between,
    concat,
    cumulative_sum,
    expand,
    fixed,
    integers,
    length,
    reduced,
    reshape,
    sizes_of,
    take,
    tile,
    with_axes,
)
from merlin.loader.export.tensor import Tensor, constant, where
from merlin.loader.kernels.pad import Pad
from merlin.loader.schema.shapes import Shape, held_shape


@dataclass(frozen=True, eq=False)
class Column:
    """A column has the rows of the inputs that it is made from, which may be a single one.

    Attributes:
        values: The innermost values, with what nulls and padding hold.
        valid: It has the axes of `values`, and broadcasts to them.
        levels: The offsets of its lists, outermost first.
        sources: The names of those inputs.
        unmasked: Equal to `values` where they are valid, and reached with fewer nodes.
    """

    values: Tensor
    valid: Tensor | None
    levels: tuple[Tensor, ...]
    sources: frozenset[str]
    unmasked: Tensor | None = None

    @property
    def operand(self) -> Tensor:
        return self.values if self.unmasked is None else self.unmasked

    @property
    def all_valid(self) -> Tensor:
        """`valid` in the whole shape of the values, even where all are."""
        return expand(constant(True) if self.valid is None else self.valid, *sizes_of(self.values))

    @property
    def rows(self) -> Tensor:
        return length(self.levels[0]) - 1 if self.levels else length(self.values)

    def holding(self, values: Tensor, valid: Tensor | None, blank: Any = None) -> Self:
        """Other values in the same lists, with `blank` where they are not valid."""
        valid = None if valid is None else with_axes(valid, values.ndim)
        if valid is None or blank is None:
            return replace(self, values=values, valid=valid, unmasked=None)
        return replace(self, values=where(valid, values, blank), valid=valid, unmasked=values)

    def moved(self, move: Callable[[Tensor], Tensor], levels: tuple[Tensor, ...]) -> Self:
        valid = None if self.valid is None else move(self.all_valid)
        unmasked = None if self.unmasked is None else move(self.unmasked)
        return type(self)(move(self.values), valid, levels, self.sources, unmasked)


@overload
def both(first: Tensor | None, second: Tensor) -> Tensor: ...
@overload
def both(first: Tensor | None, second: Tensor | None) -> Tensor | None: ...
def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Where two masks are true. None is true everywhere."""
    return first if second is None else second if first is None else first & second


def lengths_of(offsets: Tensor) -> Tensor:
    return between(offsets, 1) - between(offsets, 0, -1)


def offsets_of(lengths: Tensor) -> Tensor:
    return cumulative_sum(concat([integers(0), lengths]))


def owners(offsets: Tensor) -> Tensor:
    """The list of each item."""
    ends, total = between(offsets, 1), between(offsets, -1)
    marks = add_up(expand(constant(1), length(ends)), ends, total + 1)
    return between(cumulative_sum(marks), 0, -1)


def sum_lists(items: Tensor, offsets: Tensor) -> Tensor:
    return add_up(items, owners(offsets), length(offsets) - 1)


def spread(by_row: Tensor, column: Column) -> Tensor:
    """Each row's value for all that row's innermost values."""
    for offsets in column.levels:
        by_row = take(by_row, owners(offsets))
    if (ndim := column.values.ndim) == 1:
        return by_row
    return expand(with_axes(by_row, ndim), *sizes_of(column.values))


def repeated(column: Column, rows: Tensor) -> Column:
    """With `rows` rows, if it has just one."""
    if not column.levels:
        sizes: tuple[Size, ...] = (rows, *fixed(column.values.shape[1:]))
        unmasked = None if column.unmasked is None else expand(column.unmasked, *sizes)
        return replace(column, values=expand(column.values, *sizes), unmasked=unmasked)
    times = where(length(column.levels[0]) == 2, rows, 1)
    levels = tuple(offsets_of(tile(lengths_of(each), times)) for each in column.levels)
    return column.moved(lambda each: tile(each, times), levels)


def as_lists(column: Column, depth: int) -> Column:
    """With `depth` ragged levels, made of its first dense axes if it has fewer."""
    while len(column.levels) < depth:
        rows, (size, *rest) = length(column.values), fixed(column.values.shape[1:])
        levels = (*column.levels, arange(rows + 1) * size)
        column = _reshaped(column, (rows * size, *rest), levels)
    return column


def as_declared(column: Column, shape: Shape) -> Column:
    """Dense where `shape` has sizes, which its lists are known to have."""
    ragged = held_shape(shape).count(None) - 1
    if len(column.levels) <= ragged:
        return as_lists(column, ragged)
    rows = length(column.levels[ragged]) - 1
    return _reshaped(column, (rows, *fixed(shape[ragged + 1 :])), column.levels[:ragged])


def take_rows(column: Column, rows: Tensor) -> Column:
    if not column.levels:
        return column.moved(lambda each: take(each, rows), ())
    starts = take(column.levels[0], rows)
    return _spans(column, starts, take(column.levels[0], rows + 1) - starts)


def cut(lists: Column, starts: Tensor, stops: Tensor) -> Column:
    """`starts` and `stops` count from each list's own first item."""
    return _spans(lists, between(lists.levels[0], 0, -1) + starts, stops - starts)


def sliced(lists: Column, start: int, end: int) -> Column:
    lengths = lengths_of(lists.levels[0])
    starts, stops = (
        maximum(lengths + at, 0) if at < 0 else minimum(lengths, min(at, 2**62))
        for at in (start, end)
    )
    return cut(lists, starts, maximum(starts, stops))


def valid_spans(column: Column) -> tuple[Tensor, Tensor]:
    """Where the valid items of each row of a dense column begin and end, or else 0 and 0."""
    (size,) = fixed(column.values.shape[1:2])
    places, items = arange(size), any_beyond(column.all_valid, 2)
    stops = reduced("Max", where(items, places + 1, 0), 1)
    return minimum(reduced("Min", where(items, places, size), 1), stops), stops


def padded(lists: Column, pad: Pad, outer: int = 0) -> Column:
    """Every ragged level but the `outer` first ones, padded or cut to one size."""
    values, valid = lists.values, lists.valid if lists.valid is None else lists.all_valid
    for offsets in reversed(lists.levels[outer:]):
        counts = with_axes(minimum(lengths_of(offsets), pad.size), 2)
        starts = with_axes(between(offsets, 1) if pad.last else between(offsets, 0, -1), 2)
        places = arange(pad.size) - (pad.size - counts) if pad.left else arange(pad.size)
        inside = (places >= 0) & (places < counts)
        rows = where(inside, (starts - counts if pad.last else starts) + places, -1)
        valid = with_axes(inside, values.ndim + 1) if valid is None else _or(valid, rows, False)
        values = _or(values, rows, pad.fill)
        valid = expand(valid, *sizes_of(values))
    return Column(values, valid, lists.levels[:outer], lists.sources)


def _or(items: Tensor, rows: Tensor, other: Any) -> Tensor:
    """`items[rows]`, where the row -1 holds `other`."""
    last = expand(constant(other, items.dtype), 1, *fixed(items.shape[1:]))
    return take(concat([items, last]), rows)


def _reshaped(column: Column, sizes: tuple[Size, ...], levels: tuple[Tensor, ...]) -> Column:
    return column.moved(lambda each: reshape(each, *sizes), levels)


def _spans(lists: Column, starts: Tensor, lengths: Tensor) -> Column:
    """A list for each run of the items of `lists`."""
    offsets = offsets_of(lengths)
    shifts = take(starts - between(offsets, 0, -1), owners(offsets))
    items = take_rows(replace(lists, levels=lists.levels[1:]), shifts + arange(length(shifts)))
    return replace(items, levels=(offsets, *items.levels))
