"""What a lookup needs from any kind of table, and the bags of rows that it asks one to pool."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.columns import Column
from merlin.loader.columns.backends import Backend, backend_of
from merlin.loader.columns.leaves import leaf, valid_values
from merlin.loader.kernels.lookup import ABSENT
from merlin.loader.kernels.memory import HostArray


@dataclass(frozen=True)
class Bags:
    """Lists of rows to pool. Bag `b` is `rows[offsets[b]:offsets[b + 1]]`.

    The arrays are on the table's backend. The methods are for those on the host.
    """

    rows: Array  # (n,) int64, as for `Table.gather`.
    offsets: Array  # (prod(shape) + 1,) int64.
    shape: tuple[int, ...]  # How the bags are arranged in the result.
    weights: Array | None  # (n,) numbers, 0 where a row is absent. None means all ones.
    divisors: Array | None  # One for each bag, infinite where the result must be zeros.

    def only(self, kept: HostArray) -> "Bags":
        """The rows where `kept` is true, in one line of bags that have no divisors."""
        shape = (len(self.offsets) - 1,)
        if kept.all():
            return Bags(self.rows, self.offsets, shape, self.weights, None)
        places = np.flatnonzero(kept)
        weights = None if self.weights is None else self.weights[places]
        return Bags(self.rows[places], np.searchsorted(places, self.offsets), shape, weights, None)

    def owners(self) -> HostArray:
        """The bag of each row."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def weights_as(self, dtype: np.dtype[Any]) -> HostArray:
        return (
            np.ones(len(self.rows), dtype) if self.weights is None else self.weights.astype(dtype)
        )


@runtime_checkable
class Table(Protocol):
    """Vectors by row. Results are new arrays, in the table's own library or in NumPy."""

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and the size of a vector."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of what `gather` returns. `pool` returns `pooled_dtype` of it."""

    @property
    def backend(self) -> Backend:
        """Where it wants its rows, and where later operators get the vectors."""

    @property
    def live(self) -> bool:
        """Whether it may be trained. If so it is read at the hand-over, on the caller's thread."""

    def gather(self, rows: Array, unknown: HostArray) -> Array:
        """`(*rows.shape, dim)`: each int64 row's vector, zeros for `ABSENT` and `unknown` for
        `UNKNOWN`. Rows are below `shape[0]`, and `unknown` is a `(dim,)` array of `dtype`."""

    def pool(self, bags: Bags, unknown: HostArray) -> Array:
        """`(*bags.shape, dim)`: each bag's sum of weighted vectors, over its divisor."""


def describe(shape: Sequence[int], dtype: str) -> tuple[tuple[int, int], np.dtype[Any]]:
    """A table's `shape` and `dtype`, from those of an array of any library."""
    if len(shape) != 2 or not re.fullmatch(r"bool|u?int(8|16|32|64)|b?float(16|32|64)", dtype):
        raise ValueError(
            "An embedding table is a 2-D array of numbers, one row for each id; got "
            f"{dtype} of shape {tuple(shape)}."
        )
    # NumPy has no bfloat16, and float32 holds it exactly.
    return (shape[0], shape[1]), np.dtype("float32" if dtype == "bfloat16" else dtype)


def pooled_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(dtype, np.float32)


def as_bags(
    backend: Backend, rows: Array, levels: list[Array], weights: Array | None, combiner: str
) -> Bags:
    """Bags along the last axis of the ids, be it ragged or dense. A scalar is a bag of one."""
    with backend.active() as xp:
        if rows.ndim == 1 and levels:
            offsets, axes = levels[-1], [levels[-1].shape[0] - 1]
        else:
            *axes, size = rows.shape if rows.ndim > 1 else (rows.size, 1)
            offsets = backend.device.arange(math.prod(axes) + 1) * size
            rows = xp.reshape(rows, (rows.size,))
            weights = None if weights is None else xp.reshape(weights, rows.shape)
        divisors = _divisors(backend, combiner, rows, offsets, weights)
    return Bags(rows, offsets, tuple(axes), weights, divisors)


def weights_of(rows: Column, column: Column, name: str) -> Array:
    """The weight of each of `rows`, from `column`: 0 where either is not valid."""
    backend = backend_of(rows)
    column = backend.move(column)
    if not backend.same_lists(rows, column):
        raise ValueError(
            f"The lists in column {name!r} and the lists of ids differ in length. "
            "Each id needs one weight."
        )
    with backend.active() as xp:
        counted, valid = leaf(rows).numbers != ABSENT, valid_values(column)
        zero = backend.device.scalar(0, column.dtype)
        return xp.where(counted if valid is None else counted & valid, leaf(column).values, zero)


def _divisors(
    backend: Backend, combiner: str, rows: Array, offsets: Array, weights: Array | None
) -> Array | None:
    """What each bag's weighted sum is divided by. Absent rows do not count."""
    if combiner == "sum":
        return None
    xp, cast = backend.xp, backend.device.cast
    if weights is None and not (rows.size and backend.device.least(rows) == ABSENT):
        totals = cast(offsets[1:] - offsets[:-1], np.float64)
    else:
        terms = cast(rows != ABSENT if weights is None else weights, np.float64)
        totals = backend.sum_lists(terms * terms if combiner == "sqrtn" else terms, offsets)
    totals = backend.fill(totals, totals == 0.0, math.inf)
    return xp.sqrt(totals) if combiner == "sqrtn" else totals
