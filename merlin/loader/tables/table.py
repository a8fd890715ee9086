"""What `EmbeddingOperator` needs from any kind of table."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.kernels.lookup import ABSENT
from merlin.loader.kernels.memory import HostArray

COMBINERS = ("sum", "mean", "sqrtn")


@dataclass(frozen=True)
class Bags:
    """Lists of rows to pool, on the host. Bag `b` is `rows[offsets[b]:offsets[b + 1]]`."""

    rows: HostArray  # (n,) int64, as for `Table.gather`.
    offsets: HostArray  # (prod(shape) + 1,) int64.
    shape: tuple[int, ...]  # How the bags are arranged in the result.
    weights: HostArray | None  # (n,) floats, 0 where a row is absent. None means all ones.
    divisors: HostArray | None  # One for each bag, infinite where the result must be zeros.


@runtime_checkable
class Table(Protocol):
    """Vectors by row. Results are new arrays, in the table's own library and on its device."""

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
