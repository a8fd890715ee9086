"""What a backend does, and the parts that are the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.arrays.device import Device
from merlin.loader.columns.column import Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values


@dataclass(frozen=True)
class Backend(ABC):
    """The loops for columns on one `device`: compiled kernels on the host, else the array API.

    Methods make the device active themselves, and take and give arrays that are on it. Code that
    uses `xp` or `device` directly does so inside `with backend.active()`.
    """

    device: Device
    on_host: ClassVar[bool]

    @property
    def xp(self) -> Any:
        """The array library: NumPy on the host."""
        return self.device.xp

    def active(self) -> AbstractContextManager[Any]:
        return self.device.active()

    @abstractmethod
    def move(self, column: Column) -> Column:
        """`column` with its arrays here. Strings are always on the host."""

    @abstractmethod
    def adopt(self, column: Column) -> Column:
        """`move` for a user's column, which may hold tensors, and offsets not yet checked."""

    @abstractmethod
    def take(self, column: Column, rows: Array) -> Column:
        """A copy of the rows at these int64 positions, which are trusted."""

    @abstractmethod
    def concatenate(self, columns: Sequence[Column]) -> Column:
        """The rows of columns of one type, one after another."""

    @abstractmethod
    def pad(
        self, column: Column, size: int, fill: Any = 0, *, left: bool = False, last: bool = False
    ) -> ScalarColumn:
        """Every ragged axis padded or cut to `size`. The padding is not valid.

        `left` puts the padding first, and `last` keeps the end of a longer list.
        """

    @abstractmethod
    def fill(self, array: Array, mask: Array, value: float) -> Array:
        """The new `array` with `value` where `mask`, over its leading axes, is true."""

    @abstractmethod
    def sum_lists(self, values: Array, offsets: Array) -> Array:
        """The sum of each list of floats."""

    def valid_values(self, column: Column) -> Array:
        """Whether each innermost value is valid, even where all are. Do not write to it."""
        if (valid := valid_values(column)) is not None:
            return valid
        with self.active():
            return ~self.device.zeros(leaf(column).stored.shape, np.bool_)

    def as_lists(self, column: Column, depth: int) -> Column:
        """`column` with `depth` ragged levels, made of its first dense axes if it has fewer."""
        items, levels = leaf(column), all_offsets(column)
        while len(levels) < depth:
            rows, size, *rest = items.stored.shape
            shape, valid = (rows * size, *rest), valid_values(items)
            with self.active():
                levels.append(self.device.arange(rows + 1) * size)
            items = ScalarColumn.unchecked(
                arrays.reshape(items.stored, shape),
                None if valid is None else arrays.reshape(valid, shape),
            )
        return nest(items, levels)

    def same_lists(self, one: Column, other: Column) -> bool:
        """Whether two columns have a value at just the same places."""
        left, right = all_offsets(one), all_offsets(other)
        if len(left) != len(right) or leaf(one).shape != leaf(other).shape:
            return False
        with self.active() as xp:
            pairs = zip(left, right, strict=True)
            return all(a is b or (a.shape == b.shape and bool(xp.all(a == b))) for a, b in pairs)
