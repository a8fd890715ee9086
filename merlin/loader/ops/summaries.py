"""Moments and quantiles of columns of numbers, from summaries of their batches."""

from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.convert import DType
from merlin.loader.columns.leaves import valid_values
from merlin.loader.graph import ColumnSelector, LearningOperator
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.moments import moments
from merlin.loader.ops.base import ColumnOperator, host_values, selector_schema
from merlin.loader.ops.schemas import check_numbers
from merlin.loader.schema import ColumnSchema

MAX_BINS = 1 << 17
"""Up to this many distinct values, quantiles are exact. The error beyond it is documented."""
_ROUNDING = 4
"""Floats that differ by no more units in their last place than this are one value."""


class Moments(NamedTuple):
    """Each is a number, or an array with an entry for each place in a dense row."""

    size: HostArray
    mean: HostArray
    squares: HostArray  # The sum of squared distances from the mean.
    least: HostArray
    most: HostArray
    dtype: DType  # The column's.

    @classmethod
    def of(cls, values: ScalarColumn, column: ColumnSchema) -> Self:
        # The items of a list are all one quantity, padded or not.
        depth = max(column.shape.count(None), 2 if column.facts.is_padded else 1)
        places = tuple(size for size in column.shape[depth:] if size is not None)
        data = np.asarray(values.numbers)
        if not data.size:
            places = ()  # One number goes with any places.
        elif 0 < len(places) < data.ndim and data.shape[-len(places)] != places[0]:
            places = places[1:]  # Only training cuts these lists, so their places are not fixed.
        shape, valid = (-1, int(np.prod(places))), valid_values(values)
        found = moments(data.reshape(shape), None if valid is None else valid.reshape(shape))
        if not np.isfinite(found[:3]).all():
            raise ValueError(
                f"Column {column.name!r} has values that are infinite, or too large to square. "
                "Put Clip first."
            )
        size, mean, squares, least, most = found.reshape(5, *places)
        return cls(size, mean, squares, least, most, values.dtype)

    def merge(self, other: "Moments") -> "Moments":
        """Chan's formulas, which never subtract one large sum from another."""
        size, step = self.size + other.size, other.mean - self.mean
        share = other.size / np.maximum(size, 1)
        return Moments(
            size,
            self.mean + step * share,
            self.squares + other.squares + step * self.size * step * share,
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
            self.dtype,
        )

    @property
    def std(self) -> HostArray:
        """The sample standard deviation."""
        variance = np.maximum(self.squares, 0) / np.maximum(self.size - 1, 1)
        return np.asarray(np.sqrt(variance))

    @property
    def is_constant(self) -> HostArray:
        """Whether the values differ only by rounding, which scaling would blow up."""
        unit = float(np.finfo(self.dtype).eps) if self.dtype.kind == "f" else 0
        largest = np.where(self.size, np.maximum(abs(self.least), abs(self.most)), 0)
        return np.asarray(self.most - self.least <= _ROUNDING * unit * largest)


class Histogram(NamedTuple):
    """Counts of the float64 values that agree in all but their last `shift` bits.

    `shift` is the least that leaves at most `MAX_BINS` bins. It is decided by the set of values, so
    neither their order nor their division into batches changes the result.
    """

    least: HostArray  # Of each bin, in ascending order.
    counts: HostArray
    shift: int
    dtype: DType  # The column's.

    @classmethod
    def of(cls, values: ScalarColumn, column: ColumnSchema) -> "Histogram":
        data, valid = np.asarray(values.numbers), valid_values(values)
        data = (data.ravel() if valid is None else data[valid]).astype(np.float64) + 0.0  # No -0.
        least, counts = np.unique(data[~np.isnan(data)], return_counts=True)
        return _binned(least, counts, 0, values.dtype)

    def merge(self, other: "Histogram") -> "Histogram":
        least = np.concatenate([self.least, other.least])
        order = np.argsort(least, kind="stable")  # It merges two sorted runs in linear time.
        counts = np.concatenate([self.counts, other.counts])
        return _binned(least[order], counts[order], max(self.shift, other.shift), self.dtype)

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    def quantiles(self, parts: int) -> HostArray:
        """The values that cut the data into equal parts, interpolated as NumPy and pandas do."""
        if not self.size:
            return np.zeros(parts - 1)
        whole, rest = np.divmod(np.arange(1, parts) * (self.size - 1), parts)
        ranks = [whole, whole + (rest > 0)]
        low, high = self.least[np.searchsorted(np.cumsum(self.counts), ranks, "right")]
        with np.errstate(invalid="ignore", over="ignore"):
            between = low + (high - low) * (rest / parts)
        return np.asarray(np.where(np.isfinite(between), between, low))

    def boundaries(self, parts: int) -> HostArray:
        """The quantiles, but a value that fills a whole part is cut off from those above it."""
        cuts = self.quantiles(parts)
        if not self.size:
            return cuts
        is_filled = cuts == np.concatenate([self.least[:1], cuts[:-1]])
        kind = self.dtype.type if self.dtype.kind == "f" else np.float64
        with np.errstate(over="ignore"):
            above = np.nextafter(cuts.astype(kind), kind(np.inf))
        if self.shift:  # A bin stands for several values, of which any may be the frequent one.
            above = np.append(self.least, np.inf)[np.searchsorted(self.least, cuts, "right")]
        return np.maximum.accumulate(np.where(is_filled, above, cuts))


def _binned(values: HostArray, counts: HostArray, shift: int, dtype: DType) -> Histogram:
    """The histogram of sorted `values`. Neighbouring floats share their leading bits."""
    bits = values.view(np.uint64)
    changes = bits[1:] ^ bits[:-1]
    if len(changes) >= MAX_BINS:
        largest_ignored = np.partition(changes, -MAX_BINS)[-MAX_BINS]
        shift = max(shift, int(largest_ignored).bit_length())
    starts = np.flatnonzero(np.concatenate([[len(values) > 0], changes >= np.uint64(1 << shift)]))
    return Histogram(values[starts], np.add.reduceat(counts, starts), shift, dtype)


Summary = TypeVar("Summary", Moments, Histogram)
Summaries = tuple[int, dict[str, Summary]]
"""The number of rows, and each column's summary."""


class NumberLearner(ColumnOperator, LearningOperator, Generic[Summary]):
    """Learns some numbers for each column. A subclass gives `_summary`, `_learn` and `fitted`."""

    needs_columns = True
    _summary: type[Summary]
    _learns = True  # False once it is given its numbers.

    @property
    def needs_fit(self) -> bool:
        return self._learns

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> Summaries[Summary]:
        summaries: dict[str, Summary] = {}
        for column in selector_schema(col_selector, batch).select_by_name(col_selector.names):
            check_numbers(column)
            summaries[column.name] = self._summary.of(host_values(batch[column.name]), column)
        return batch.num_rows, summaries

    def merge(self, first: Summaries[Summary], second: Summaries[Summary]) -> Summaries[Summary]:
        merged = {name: each.merge(second[1][name]) for name, each in first[1].items()}
        return first[0] + second[0], merged

    def finish(self, summary: Summaries[Summary]) -> dict[str, Any]:
        rows, summaries = summary
        for name, each in summaries.items():
            if rows and not np.all(each.size):
                empty = np.argwhere(np.equal(each.size, 0))[0].tolist()
                raise ValueError(
                    f"{type(self).__name__} found only nulls in column {name!r}"
                    f"{f' at the place {empty}' if empty else ''}, and has nothing to learn from. "
                    "Fit on rows that have values, put FillMissing first, or leave the column out."
                )
        return {name: self._learn(each, name) for name, each in summaries.items()}

    def _learn(self, summary: Summary, name: str) -> Any:
        """What is learned for the column `name`, as plain numbers and lists."""
        raise NotImplementedError
