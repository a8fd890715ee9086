"""Turns bundles into the `(features, targets)` of each step, on the caller's thread.

At small batches, wrapping tensors is the whole cost of loading. So every choice is made once for
a bundle, and a step only advances some built-in iterators.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat, starmap, tee
from typing import Any, NamedTuple, Protocol

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.arrays.deferred import Deferred, resolved
from merlin.loader.columns import Batch, Column, ListColumn, ScalarColumn, marks
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.flat import flat_names
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest, owned
from merlin.loader.columns.rows import slice_batch
from merlin.loader.schema import ColumnSchema, Schema


class ColumnTensors(NamedTuple):
    """One column of a bundle as tensors. Each iterable has an item for each step."""

    values: Iterable[Any]  # The innermost ones.
    valid: Iterable[Any]  # Items are None if all values are valid. Only lists hand this over.
    offsets: Sequence[Iterable[Any]]  # For each level of lists, outermost first.


class Transferred(NamedTuple):
    """The columns that a worker has sent to their device."""

    columns: dict[str, ColumnTensors]
    await_arrival: Callable[[], None]  # The caller's thread calls this before each step.


class Bundle(NamedTuple):
    """The batches of consecutive `steps`, as one."""

    batch: Batch
    steps: range
    real_rows: list[int]  # Of each step, not counting those that `pad_last` added.
    seed: tuple[int, ...]
    extras: Sequence[dict[str, Any]]  # Those of each step.
    transferred: Transferred | None = None
    finished: Iterable[Any] = ()  # The steps themselves, if a worker has made them already.

    @property
    def sizes(self) -> list[int]:
        """The rows of each step, with any filler."""
        rows, steps = self.batch.num_rows, len(self.steps)
        return self.real_rows if sum(self.real_rows) == rows else [rows // steps] * steps

    @property
    def is_even(self) -> bool:
        return len(set(self.sizes)) == 1

    def rows_of(self, step: int) -> int:
        """Not counting filler."""
        return self.real_rows[step - self.steps.start]

    def copy_of(self, step: int) -> "Bundle":
        batch, index = self.batch, self.steps.index(step)
        if len(self.steps) > 1:
            start = sum(self.sizes[:index])
            batch = slice_batch(batch, start, start + self.sizes[index])
        columns = {name: owned(column) for name, column in batch.items()}
        copy, extras = Batch.unchecked(columns, batch.num_rows), [dict(self.extras[index])]
        return Bundle(copy, range(step, step + 1), [self.rows_of(step)], self.seed, extras)


class TensorFactory(Protocol):
    """How one framework's tensors are made.

    One whose tensors share the memory of NumPy's arrays may say so with `makes_views`.
    """

    def converter(self, name: str, array: Array) -> Callable[[Array], Any]:
        """The function that makes a tensor of `array` or of a slice of it.

        `array` is from the column `name`: a NumPy array, `Strings`, or a table's framework array.
        """

    def ragged(self, column: ListColumn) -> Any:
        """The framework's own ragged type, from a column that already holds tensors."""


class NumpyTensors:
    makes_views = True

    def converter(self, name: str, array: Array) -> Callable[[Array], Any]:
        return arrays.to_numpy

    def ragged(self, column: ListColumn) -> Any:
        return column


@dataclass(frozen=True)
class BatchFormat:
    """`lists` is how features hold lists, or None for features that are a `Batch`."""

    targets: tuple[str, ...]
    tensors: TensorFactory
    lists: str | None

    def check(self, schema: Schema) -> None:
        """Raise if two columns would have the same key among the features."""
        for column in schema if self.lists == "flat" else ():
            for key in flat_names(column.name, column.shape[1:].count(None)):
                if key != column.name and key in schema:
                    raise ValueError(
                        f"Column {key!r} collides with a part of the list column {column.name!r}. "
                        "Rename it, or use lists='columns'."
                    )

    def loses_valid(self, column: ColumnSchema) -> bool:
        """Whether the column is handed over with nothing that marks its nulls."""
        is_marked = self.lists is None or (self.lists == "columns" and column.is_ragged)
        return column.name in self.targets or not is_marked

    def steps(self, bundle: Bundle) -> Iterator[Any]:
        if bundle.finished:
            return iter(bundle.finished)
        sent = bundle.transferred
        return self._awaited(bundle, sent) if sent else self._steps(bundle, {})

    def _awaited(self, bundle: Bundle, transferred: Transferred) -> Iterator[tuple[Any, Any]]:
        steps = self._steps(bundle, transferred.columns)
        for _ in bundle.steps:
            transferred.await_arrival()
            yield next(steps)

    def _steps(self, bundle: Bundle, ready: dict[str, ColumnTensors]) -> Iterator[tuple[Any, Any]]:
        slices = list(starmap(slice, pairwise(accumulate(bundle.sizes, initial=0))))
        features: dict[str, Iterable[Any]] = {}
        targets: dict[str, Iterable[Any]] = {}
        sent, even = ready, bundle.is_even
        if self.lists == "native":
            ready = ready | self._native_lists(bundle.batch, slices, ready)
        for name, column in bundle.batch.by_name.items():
            if name in self.targets:
                targets[name] = self._whole(name, column, slices, even, ready.get(name))
            elif self.lists is None:
                features[name] = _host_columns(column, slices)
            elif self.lists == "flat" and isinstance(column, ListColumn):
                values, _, levels = ready.get(name) or self._lists(name, column, slices)
                values = self._marked(column, slices, values, name in sent)
                features.update(zip(flat_names(name, len(levels)), [values, *levels], strict=True))
            else:
                features[name] = self._whole(name, column, slices, even, ready.get(name))
                if column.offsets is None:
                    features[name] = self._marked(column, slices, features[name], name in sent)
        labels = _dicts(targets) if len(targets) > 1 else next(iter(targets.values()), repeat(None))
        if self.lists is None:
            return zip(_batches(bundle, _dicts(features)), labels, strict=False)
        steps = _dicts(features)
        if any(bundle.extras):
            steps = map(operator.or_, steps, bundle.extras)
        return zip(steps, labels, strict=False)

    def _whole(
        self,
        name: str,
        column: Column,
        slices: list[slice],
        even: bool,
        ready: ColumnTensors | None,
    ) -> Iterable[Any]:
        """One object for each step: a tensor, a list column, or the framework's ragged type."""
        data = column.stored
        if not isinstance(column, ListColumn):
            if ready:
                return ready.values
            if even and isinstance(data, np.ndarray):  # Iterating makes views faster than slicing.
                steps = data.reshape(len(slices), slices[0].stop, *data.shape[1:])
                return map(self.tensors.converter(name, data), steps)
            return self._cut(name, data, slices)
        values, valid, levels = ready or self._lists(name, column, slices)
        columns = map(_list_column, values, valid, *levels)
        return map(self.tensors.ragged, columns) if self.lists == "native" else columns

    def _marked(
        self, column: Column, slices: list[slice], steps: Iterable[Any], is_sent: bool
    ) -> Iterable[Any]:
        """The innermost values of each step, marked so that a lookup can leave out absent ids."""
        if not marks.needs_mark(column):
            return steps
        inner, are_views = leaf(column), getattr(self.tensors, "makes_views", False) and not is_sent
        if are_views and marks.mark_memory(inner.stored, inner.valid):
            return steps
        return map(marks.mark_object, repeat(marks.flags_of(column)), slices, steps)

    def _native_lists(
        self, batch: Batch, slices: list[slice], ready: dict[str, ColumnTensors]
    ) -> dict[str, ColumnTensors]:
        """Equal offsets become one tensor. PyTorch combines only nested tensors that share it."""
        lists: dict[str, ColumnTensors] = {}
        shared: dict[bytes, Iterable[Any]] = {}
        for name, column in batch.by_name.items():
            if isinstance(column, ListColumn):
                tensors = ready.get(name) or self._lists(name, column, slices)
                values = self._marked(column, slices, tensors.values, name in ready)
                lengths = np.diff(arrays.to_numpy(column.offsets)).tobytes()
                shared[lengths], outer = tee(shared.get(lengths, tensors.offsets[0]))
                lists[name] = tensors._replace(values=values, offsets=[outer, *tensors.offsets[1:]])
        return lists

    def _lists(self, name: str, column: Column, slices: list[slice]) -> ColumnTensors:
        levels = []
        for offsets in all_offsets(column):
            rebased = [offsets[rows.start : rows.stop + 1] - offsets[rows.start] for rows in slices]
            levels.append(map(self.tensors.converter(name, offsets), rebased))
            bounds = offsets[[0, *(rows.stop for rows in slices)]].tolist()
            slices = [slice(start, stop) for start, stop in pairwise(bounds)]
        inner = leaf(column)
        valid = repeat(None) if inner.valid is None else self._cut(name, inner.valid, slices)
        return ColumnTensors(self._cut(name, inner.stored, slices), valid, levels)

    def _cut(self, name: str, array: Array, slices: list[slice]) -> Iterator[Any]:
        if isinstance(array, Deferred):
            return (self.tensors.converter(name, late := each.resolve())(late) for each in [array])
        parts = map(array.__getitem__, slices) if len(slices) > 1 else [array]
        return map(self.tensors.converter(name, array), parts)


def _dicts(entries: dict[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    rows = zip(*entries.values(), strict=False) if entries else repeat(())
    return map(dict, map(zip, repeat(list(entries)), rows))


def _list_column(values: Any, valid: Any, *levels: Any) -> Any:
    return nest(ScalarColumn.unchecked(values, valid), list(levels))


def _host_columns(column: Column, slices: list[slice]) -> Iterator[Column]:
    data = column.stored
    if isinstance(data, np.ndarray) and column.offsets is None and column.valid is None:
        return map(ScalarColumn.unchecked, map(data.__getitem__, slices))  # Spares the checks.
    return _checked_columns(column, slices)


def _checked_columns(column: Column, slices: list[slice]) -> Iterator[Column]:
    data = leaf(column).stored
    if not arrays.on_host(data):
        on_host = arrays.to_numpy(resolved(data))
        column = map_arrays(column, lambda array: on_host if array is data else array)
    yield from map(column.__getitem__, slices)


def _batches(bundle: Bundle, columns: Iterator[dict[str, Any]]) -> Iterator[Batch]:
    for step, size, extras in zip(bundle.steps, bundle.sizes, bundle.extras, strict=True):
        # The last word keeps the caller's draws apart from the operators'.
        randomness = Randomness((*bundle.seed, step, 1))
        yield Batch.unchecked(next(columns), size, randomness, dict(extras))
