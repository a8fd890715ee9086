"""Moves bundles to where the caller wants them, on the worker threads.

This is only for a loader whose data, table or tensors are on a device. All others hand their
bundles over as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple, Protocol

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.arrays.device import device_copy, device_of, is_device_array, unmanaged
from merlin.loader.columns import Column, backends
from merlin.loader.columns.leaves import all_offsets, leaf
from merlin.loader.pipeline.batch_format import Bundle, ColumnTensors, TensorFactory, Transferred


class StepArrays(NamedTuple):
    """One array of the column `name` for each step, end to end. `sizes` are their lengths."""

    name: str
    array: Array
    sizes: list[int]

    def split(self) -> Iterator[Array]:
        for start, stop in pairwise(accumulate(self.sizes, initial=0)):
            yield arrays.rows(self.array, start, stop)


class StepTensors(NamedTuple):
    """What a transfer made of a list of `StepArrays`."""

    tensors: Sequence[Sequence[Any]]  # For each of them, a tensor for each step.
    await_arrival: Callable[[], None] = lambda: None  # See `Transferred`.


class DeviceTransfer(Protocol):
    """How one framework's tensors get to their device."""

    def send(self, inputs: list[StepArrays]) -> StepTensors:
        """Make tensors that own their memory, of NumPy and device arrays."""


@dataclass(frozen=True)
class StepByStepTransfer:
    """Converts each step's arrays. `wait` blocks until the framework has read them, if need be."""

    tensors: TensorFactory
    wait: Callable[[], None] | None = None

    def send(self, inputs: list[StepArrays]) -> StepTensors:
        parts = [list(map(_aligned, each.split())) for each in inputs]
        borrows = synchronize(inputs)
        tensors = [
            [self.tensors.converter(each.name, part)(part) for part in steps]
            for each, steps in zip(inputs, parts, strict=True)
        ]
        if borrows and self.wait:
            self.wait()  # Until then `parts` keeps their memory from being used again.
        return StepTensors(tensors)


def synchronize(inputs: list[StepArrays]) -> bool:
    """Wait until any stream may read the device arrays in `inputs`. Say whether there are any."""
    devices = {device_of(each.array) for each in inputs if is_device_array(each.array)}
    for device in devices:
        device.finish()
    return bool(devices)


def unchanged(bundle: Bundle) -> Bundle:
    return bundle


def to_host(bundle: Bundle) -> Bundle:
    columns = {name: backends.to_host(column) for name, column in bundle.batch.items()}
    return bundle._replace(batch=bundle.batch.with_columns(columns))


def to_device(transfer: DeviceTransfer, bundle: Bundle) -> Bundle:
    """Strings, and vectors from a table that is being trained, are left to the hand-over."""
    sizes = bundle.sizes
    packed = {
        name: _pack(name, column, sizes)
        for name, column in bundle.batch.items()
        if isinstance(data := leaf(column).stored, np.ndarray) or is_device_array(data)
    }
    sent = transfer.send([each for inputs in packed.values() for each in inputs])
    received, columns = iter(sent.tensors), {}
    for name in packed:
        column = bundle.batch[name]
        levels = [next(received) for _ in all_offsets(column)]
        values = next(received)
        valid = next(received) if levels and leaf(column).valid is not None else repeat(None)
        columns[name] = ColumnTensors(values, valid, levels)
    return bundle._replace(transferred=Transferred(columns, sent.await_arrival))


def _pack(name: str, column: Column, sizes: list[int]) -> list[StepArrays]:
    """Each level's offsets, then the values, then their validity if the column is of lists."""
    levels, inner = [], leaf(column)
    for offsets in all_offsets(column):
        level, sizes = _rebased(name, offsets, sizes)
        levels.append(level)
    flags = [inner.valid] if levels and inner.valid is not None else []
    return levels + [StepArrays(name, _lendable(array), sizes) for array in [inner.stored, *flags]]


def _rebased(name: str, offsets: Array, sizes: list[int]) -> tuple[StepArrays, list[int]]:
    """Every step's offsets, each from 0, and the number of values that each step has."""
    starts, counts = np.cumsum([0, *sizes]), [size + 1 for size in sizes]
    bounds = arrays.to_numpy(arrays.take(offsets, starts))
    steps = np.repeat(np.arange(len(sizes)), counts)
    picked = arrays.take(offsets, np.arange(len(steps)) - steps)
    rebased = arrays.subtract(picked, bounds[steps])
    return StepArrays(name, rebased, counts), np.diff(bounds).tolist()


def _lendable(array: Array) -> Array:
    """An empty array has no address, which not every taker of DLPack expects."""
    if not array.size:
        return arrays.to_numpy(array)
    return unmanaged(array) if is_device_array(array) else array


def _aligned(array: Array) -> Array:
    """TensorFlow and JAX take only aligned memory, which a slice is not."""
    return _lendable(device_copy(array)) if is_device_array(array) else array
