"""What `EmbeddingOperator` needs from any kind of table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.kernels.lookup import ABSENT
from merlin.loader.kernels.memory import HostArray


@dataclass(frozen=True)
class Bags:
    """Lists of rows to pool, on the host. Bag `b` is `rows[offsets[b]:offsets[b + 1]]`."""

    rows: HostArray  # (n,) int64, as for `Table.gather`.
    offsets: HostArray  # (prod(shape) + 1,) int64.
    shape: tuple[int, ...]  # How the bags are arranged in the result.
    weights: HostArray | None  # (n,) floats, 0 where a row is absent. None means all ones.
    divisors: HostArray | None  # One for each bag, infinite where the result must be zeros.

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
    def live(self) -> bool:
        """Whether it may be trained. If so it is read at the hand-over, on the caller's thread."""

    def gather(self, rows: HostArray, unknown: HostArray) -> Array:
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


def bag_divisors(
    combiner: str, rows: HostArray, offsets: HostArray, weights: HostArray | None
) -> HostArray | None:
    """What each bag's weighted sum is divided by. Absent rows do not count."""
    if combiner == "sum":
        return None
    if weights is None and rows.min(initial=0) != ABSENT:
        totals = np.diff(offsets).astype(np.float64)
    else:
        terms = (rows != ABSENT if weights is None else weights).astype(np.float64)
        terms = np.append(terms**2 if combiner == "sqrtn" else terms, 0)
        totals = np.where(np.diff(offsets), np.add.reduceat(terms, offsets)[:-1], 0)
    totals[totals == 0] = np.inf
    return np.sqrt(totals) if combiner == "sqrtn" else totals
