"""Lookups for any library that can read rows and add them up."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.joining import concatenate, reshape
from merlin.loader.tables.numpy import NumpyTable
from merlin.loader.tables.table import Bags, pooled_dtype


class Vectors(Protocol):
    """The two things that an adapter does. It only ever sees rows that exist."""

    def read(self, rows: HostArray) -> Array:
        """`(len(rows), dim)`."""

    def add(self, bags: Bags) -> Array:
        """Each bag's weighted sum as one row, in float32 or wider. Ignores the divisors."""


@dataclass(frozen=True, eq=False)
class DeviceTable:
    """Keeps absent and unknown ids away from `vectors`, so that no row gets their gradient."""

    vectors: Vectors
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    live: bool

    def gather(self, rows: HostArray, unknown: HostArray) -> Array:
        flat = rows.ravel()
        if flat.min(initial=0) >= 0:
            return reshape(self.vectors.read(flat), (*rows.shape, self.shape[1]))
        found = flat >= 0
        spare = np.stack([np.zeros_like(unknown), unknown])
        choices = concatenate([spare, self.vectors.read(flat[found])])
        places = np.where(found, np.cumsum(found) + 1, flat == UNKNOWN)
        return arrays.take(choices, places.reshape(rows.shape))

    def pool(self, bags: Bags, unknown: HostArray) -> Array:
        dim, dtype = self.shape[1], pooled_dtype(self.dtype)
        sums = self.vectors.add(bags.only(bags.rows >= 0))
        if unknown.any() and (missing := bags.rows == UNKNOWN).any():
            fills = NumpyTable(np.empty((0, dim), dtype)).pool(bags.only(missing), unknown)
            sums = sums + arrays.like(sums, fills)
        if bags.divisors is not None:
            sums = sums / arrays.like(sums, bags.divisors.astype(dtype)[:, None])
        return reshape(sums, (*bags.shape, dim))


def padded(values: HostArray, fill: int = 0) -> HostArray:
    """`values` filled to a power of two, so that a compiler meets few shapes."""
    return np.pad(values, (0, padded_size(len(values)) - len(values)), constant_values=fill)


def padded_size(size: int) -> int:
    return max(256, 1 << (size - 1).bit_length())
