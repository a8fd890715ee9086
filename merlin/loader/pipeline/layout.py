"""Turns runs into the `(features, targets)` of each step, on the caller's thread.

At small batches, wrapping tensors is the whole cost of loading. So every choice is made once for
a run, and a step only advances some built-in iterators.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, NamedTuple, Protocol

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.arrays.deferred import Deferred
from merlin.loader.columns import Batch, Column, ListColumn, ScalarColumn
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.flat import flat_names
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest, owned
from merlin.loader.columns.parts import slice_batch
from merlin.loader.schema import Schema

MASK = "__mask__"


class Steps(NamedTuple):
    """Stands in a column for an array that is already a tensor for each step."""

    tensors: Sequence[Any]


class Delivered(NamedTuple):
    """Columns of `Steps`, and what the caller's thread must call before it uses each step."""

    columns: dict[str, Column]
    claim: Callable[[], None]


class Run(NamedTuple):
    """The batches of consecutive `steps`, of equal size, as one."""

    batch: Batch
    steps: range
    rows_per_step: int  # Not counting the rows that `pad_last` added.
    seed: tuple[int, ...]
    delivered: Delivered | None = None  # See `delivery`.

    def copy_of(self, step: int) -> "Run":
        batch, index = self.batch, self.steps.index(step)
        if len(self.steps) > 1:
            size = self.rows_per_step
            batch = slice_batch(batch, index * size, (index + 1) * size)
        columns = {name: owned(column) for name, column in batch.items()}
        copy = Batch._of(columns, batch.num_rows, extras=dict(batch.extras))
        return self._replace(batch=copy, steps=range(step, step + 1), delivered=None)


class Tensors(Protocol):
    """How one framework's tensors are made."""

    def converter(self, name: str, array: Array) -> Callable[[Array], Any]:
        """The function that makes a tensor of `array` or of a slice of it.

        `array` is from the column `name`: a NumPy array, `Strings`, or a table's framework array.
        """

    def ragged(self, column: ListColumn) -> Any:
        """The framework's own ragged type, from a column that already holds tensors."""


class NumpyTensors:
    def converter(self, name: str, array: Array) -> Callable[[Array], Any]:
        return arrays.to_numpy

    def ragged(self, column: ListColumn) -> Any:
        return column


@dataclass(frozen=True)
class Layout:
    """`lists` is how features hold lists, or None for features that are a `Batch`."""

    targets: tuple[str, ...]
    tensors: Tensors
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

    def steps(self, run: Run) -> Iterator[tuple[Any, Any]]:
        return self._claimed(run, run.delivered) if run.delivered else self._steps(run)

    def _claimed(self, run: Run, delivered: Delivered) -> Iterator[tuple[Any, Any]]:
        batch = run.batch._with(run.batch._columns | delivered.columns)
        steps = self._steps(run._replace(batch=batch))
        for _ in run.steps:
            delivered.claim()
            yield next(steps)

    def _steps(self, run: Run) -> Iterator[tuple[Any, Any]]:
        size = run.batch.num_rows // len(run.steps)
        slices = [slice(index * size, (index + 1) * size) for index in range(len(run.steps))]
        features: dict[str, Iterator[Any]] = {}
        targets: dict[str, Iterator[Any]] = {}
        for name, column in run.batch.items():
            if name in self.targets:
                targets[name] = self._whole(name, column, slices)
            elif self.lists is None:
                features[name] = _host_columns(column, slices)
            elif self.lists == "flat" and isinstance(column, ListColumn):
                values, _, levels = self._lists(name, column, slices)
                features.update(zip(flat_names(name, len(levels)), [values, *levels], strict=True))
            else:
                features[name] = self._whole(name, column, slices)
        labels = _dicts(targets) if len(targets) > 1 else next(iter(targets.values()), repeat(None))
        if self.lists is None:
            return zip(_batches(run, size, _dicts(features)), labels, strict=False)
        features.update((name, repeat(extra)) for name, extra in run.batch.extras.items())
        return zip(_dicts(features), labels, strict=False)

    def _whole(self, name: str, column: Column, slices: list[slice]) -> Iterator[Any]:
        """One object for each step: a tensor, a list column, or the framework's ragged type."""
        data = column._data
        if not isinstance(column, ListColumn):
            if isinstance(data, np.ndarray):  # Iterating makes views faster than slicing does.
                steps = data.reshape(len(slices), slices[0].stop, *data.shape[1:])
                return map(self.tensors.converter(name, data), steps)
            return self._cut(name, data, slices)
        values, valid, levels = self._lists(name, column, slices)
        columns = map(_list_column, values, valid, *levels)
        return map(self.tensors.ragged, columns) if self.lists == "native" else columns

    def _lists(
        self, name: str, column: Column, slices: list[slice]
    ) -> tuple[Iterator[Any], Iterator[Any], list[Iterator[Any]]]:
        """For each step: the innermost values, their validity, and each level's offsets."""
        levels: list[Iterator[Any]] = []
        for offsets in all_offsets(column):
            if isinstance(offsets, Steps):
                levels.append(iter(offsets.tensors))
                continue
            rebased = [offsets[rows.start : rows.stop + 1] - offsets[rows.start] for rows in slices]
            levels.append(map(self.tensors.converter(name, offsets), rebased))
            bounds = offsets[[0, *(rows.stop for rows in slices)]].tolist()
            slices = [slice(start, stop) for start, stop in pairwise(bounds)]
        inner = leaf(column)
        valid = repeat(None) if inner.valid is None else self._cut(name, inner.valid, slices)
        return self._cut(name, inner._data, slices), valid, levels

    def _cut(self, name: str, array: Array, slices: list[slice]) -> Iterator[Any]:
        if isinstance(array, Steps):
            return iter(array.tensors)
        if isinstance(array, Deferred):
            return (self.tensors.converter(name, late := each.resolve())(late) for each in [array])
        parts = map(array.__getitem__, slices) if len(slices) > 1 else [array]
        return map(self.tensors.converter(name, array), parts)


def _dicts(entries: dict[str, Iterator[Any]]) -> Iterator[dict[str, Any]]:
    rows = zip(*entries.values(), strict=False) if entries else repeat(())
    return map(dict, map(zip, repeat(list(entries)), rows))


def _list_column(values: Any, valid: Any, *levels: Any) -> Any:
    return nest(ScalarColumn._of(values, valid), list(levels))


def _host_columns(column: Column, slices: list[slice]) -> Iterator[Column]:
    data = leaf(column)._data
    if not arrays.on_host(data):
        column = map_arrays(column, lambda array: _to_host(array) if array is data else array)
    for rows in slices:
        yield column._slice(rows.start, rows.stop)


def _to_host(array: Array) -> Array:
    return arrays.to_numpy(array.resolve() if isinstance(array, Deferred) else array)


def _batches(run: Run, size: int, columns: Iterator[dict[str, Any]]) -> Iterator[Batch]:
    for step in run.steps:
        # The last word keeps the caller's draws apart from the operators'.
        yield Batch._of(next(columns), size, Randomness((*run.seed, step, 1)), run.batch.extras)
