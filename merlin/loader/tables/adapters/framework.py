"""Lookups for any framework that can read rows and add them up, on whichever device.

A list of row shards is read in the same way, and is never put together.
"""

import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Tensor
from merlin.loader.arrays.libraries import TENSORFLOW, TORCH
from merlin.loader.columns.backends import HOST
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.adapters.numpy import NumpyTable
from merlin.loader.tables.table import Bags, Table, pooled_dtype


class Vectors(Protocol):
    """The two things that an adapter does. It only ever sees rows that exist."""

    def read(self, rows: HostArray) -> Array:
        """`(len(rows), dim)`."""

    def add(self, bags: Bags) -> Array:
        """Each bag's weighted sum as one row, in float32 or wider. Ignores the divisors."""


@dataclass(frozen=True, eq=False)
class FrameworkTable:
    """Keeps absent and unknown ids away from `vectors`, so that no row gets their gradient."""

    vectors: Vectors
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    live: bool

    backend = HOST

    def gather(self, rows: HostArray, unknown: HostArray) -> Array:
        flat = rows.ravel()
        if flat.min(initial=0) >= 0:
            return arrays.reshape(self.vectors.read(flat), (*rows.shape, self.shape[1]))
        found = flat >= 0
        spare = np.stack([np.zeros_like(unknown), unknown])
        choices = _concatenate([spare, self.vectors.read(flat[found])])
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
        return arrays.reshape(sums, (*bags.shape, dim))


def join_shards(shards: Sequence[Table]) -> Table:
    if not all(shard.backend.on_host for shard in shards):
        raise TypeError("A CuPy table cannot be in shards. Join them with cupy.concatenate.")
    if len({(shard.shape[1], shard.dtype) for shard in shards}) != 1:
        found = ", ".join(f"{shard.dtype} {shard.shape}" for shard in shards)
        raise ValueError(f"Row shards must have one type and one width, got {found or 'no shard'}.")
    if len(shards) == 1:
        return shards[0]
    shape = sum(shard.shape[0] for shard in shards), shards[0].shape[1]
    live = any(shard.live for shard in shards)
    return FrameworkTable(_Shards(shards), shape, shards[0].dtype, live)


class _Shards:
    def __init__(self, shards: Sequence[Table]) -> None:
        self._shards = shards
        self._unused = np.zeros(shards[0].shape[1], shards[0].dtype)  # No row is unknown here.

    def read(self, rows: HostArray) -> Array:
        parts, places, count = [], np.empty_like(rows), 0
        for shard, first, owned in self._owners(rows):
            local = rows[owned] - first
            parts.append(shard.gather(local, self._unused))
            places[owned] = np.arange(count, count + len(local))
            count += len(local)
        return arrays.take(_concatenate(parts), places)

    def add(self, bags: Bags) -> Array:
        parts = []
        for shard, first, owned in self._owners(bags.rows):
            local = bags.only(owned)
            parts.append(shard.pool(replace(local, rows=local.rows - first), self._unused))
        return reduce(operator.add, _in_one_library(parts))

    def _owners(self, rows: HostArray) -> Iterator[tuple[Table, int, HostArray]]:
        """Each shard, its first row, and which of `rows` it has."""
        first = 0
        for shard in self._shards:
            yield shard, first, (rows >= first) & (rows < first + shard.shape[0])
            first += shard.shape[0]


def _concatenate(parts: Sequence[Array]) -> Array:
    parts = _in_one_library(parts)
    if TORCH.owns(parts[0]):
        return sys.modules["torch"].cat(parts)
    if TENSORFLOW.owns(parts[0]):
        return sys.modules["tensorflow"].concat(parts, 0)
    return np.concatenate(parts)


def _in_one_library(parts: Sequence[Tensor]) -> list[Array]:
    """In PyTorch if any part is, since that one may need its gradient."""
    if (model := next(filter(TORCH.owns, parts), None)) is not None:
        tensors = (
            part if TORCH.owns(part) else TORCH.like(model, arrays.to_numpy(part)) for part in parts
        )
        return [tensor.to(model) for tensor in tensors]
    if any(map(TENSORFLOW.owns, parts)):
        return [sys.modules["tensorflow"].convert_to_tensor(part) for part in parts]
    return list(map(arrays.to_numpy, parts))


def padded(values: HostArray, fill: int = 0) -> HostArray:
    """`values` filled to a power of two, so that a compiler meets few shapes."""
    return np.pad(values, (0, padded_size(len(values)) - len(values)), constant_values=fill)


def padded_size(size: int) -> int:
    return max(256, 1 << (size - 1).bit_length())
