"""Moves runs to where the caller wants them, on the worker threads.

This is only for a loader whose data, table or tensors are on a device. All others lay out their
runs as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, standard
from merlin.loader.columns import Column, ScalarColumn, on_device
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.pipeline.layout import Delivered, Run, Steps, Tensors


class Parcel(NamedTuple):
    """An array of the column `name`, in which each step has its number of rows in `sizes`."""

    name: str
    array: Array
    sizes: list[int]

    def parts(self) -> Iterator[Array]:
        for start, stop in pairwise(accumulate(self.sizes, initial=0)):
            yield arrays.rows(self.array, start, stop)


Receipt = tuple[Sequence[Sequence[Any]], Callable[[], None]]
"""For each parcel a tensor for each step, and what the caller's thread calls before each step."""


class Courier(Protocol):
    def send(self, parcels: list[Parcel]) -> Receipt:
        """Make tensors that own their memory, of NumPy and device arrays."""


@dataclass(frozen=True)
class OneByOne:
    """Converts each step's arrays. `wait` blocks until the framework has read them, if need be."""

    tensors: Tensors
    wait: Callable[[], None] | None = None

    def send(self, parcels: list[Parcel]) -> Receipt:
        parts = [list(map(_aligned, parcel.parts())) for parcel in parcels]
        lent = finish(parcels)
        tensors = [
            [self.tensors.converter(parcel.name, part)(part) for part in steps]
            for parcel, steps in zip(parcels, parts, strict=True)
        ]
        if lent and self.wait:
            self.wait()  # Until then `parts` keeps their memory from being used again.
        return tensors, lambda: None


def finish(parcels: list[Parcel]) -> bool:
    """Wait until any stream may read the parcels' device arrays, and say whether there are any."""
    devices = {standard.device_of(each.array) for each in parcels if standard.owns(each.array)}
    for device in devices:
        device.finish()
    return bool(devices)


def unchanged(run: Run) -> Run:
    return run


def to_host(run: Run) -> Run:
    columns = {name: on_device.to_host(column) for name, column in run.batch.items()}
    return run._replace(batch=run.batch._with(columns))


def send(courier: Courier, run: Run) -> Run:
    """Strings, and vectors from a table that is being trained, are left to the hand-over."""
    sizes = [run.batch.num_rows // len(run.steps)] * len(run.steps)
    packed = {
        name: _pack(name, column, sizes)
        for name, column in run.batch.items()
        if isinstance(data := leaf(column)._data, np.ndarray) or standard.owns(data)
    }
    tensors, claim = courier.send([parcel for each in packed.values() for parcel in each])
    received, columns = map(Steps, tensors), {}
    for name in packed:
        column = run.batch[name]
        levels = [next(received) for _ in all_offsets(column)]
        values = next(received)
        valid = next(received) if levels and leaf(column)._valid is not None else None
        columns[name] = nest(ScalarColumn._of(values, valid), levels)
    return run._replace(delivered=Delivered(columns, claim))


def _pack(name: str, column: Column, sizes: list[int]) -> list[Parcel]:
    """Each level's offsets, then the values, then their validity if the column is of lists."""
    parcels, inner = [], leaf(column)
    for offsets in all_offsets(column):
        parcel, sizes = _rebased(name, offsets, sizes)
        parcels.append(parcel)
    flags = [inner._valid] if parcels and inner._valid is not None else []
    return parcels + [Parcel(name, _lendable(array), sizes) for array in [inner._data, *flags]]


def _rebased(name: str, offsets: Array, sizes: list[int]) -> tuple[Parcel, list[int]]:
    """Every step's offsets, each from 0, and the number of values that each step has."""
    starts, counts = np.cumsum([0, *sizes]), [size + 1 for size in sizes]
    bounds = arrays.to_numpy(arrays.take(offsets, starts))
    steps = np.repeat(np.arange(len(sizes)), counts)
    picked = arrays.take(offsets, np.arange(len(steps)) - steps)
    rebased = arrays.subtract(picked, bounds[steps])
    return Parcel(name, rebased, counts), np.diff(bounds).tolist()


def _lendable(array: Array) -> Array:
    """An empty array has no address, which not every taker of DLPack expects."""
    return array if array.size else arrays.to_numpy(array)


def _aligned(array: Array) -> Array:
    """TensorFlow and JAX take only aligned memory, which a slice is not."""
    return _lendable(standard.copy(array)) if standard.owns(array) else array
