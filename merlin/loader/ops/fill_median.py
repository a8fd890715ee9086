"""Nulls to their column's median."""

from typing import NamedTuple, Self

from numpy.typing import DTypeLike

from merlin.loader.columns.convert import DType, integer_range
from merlin.loader.graph import Columns
from merlin.loader.ops.base import OutDType, ValueOperator
from merlin.loader.ops.fill_missing import FillMissing
from merlin.loader.ops.schemas import check_numbers, check_out_dtype, with_new_values
from merlin.loader.ops.summaries import Histogram, NumberLearner
from merlin.loader.program import Emit, Value
from merlin.loader.schema import ColumnSchema


class _Filling(NamedTuple):
    median: float
    dtype: DType | None

    def as_type(self, dtype: DType | None) -> float:
        if dtype is None or dtype.kind == "f":
            return self.median
        return min(round(self.median), integer_range(dtype)[1])  # 2**63 - 1 was rounded up.


class FillMedian(FillMissing, NumberLearner[Histogram], builtin=True):
    """`FillMissing` with each column's median, which a `Workflow` learns.

    The median is exact for up to 131,072 distinct values; the manual's page on operators gives the
    error beyond that. A column of integers keeps its type, and so gets the median rounded.

    Args:
        out_dtype: a type of floats to convert to before filling, or a dict of them by column.
        columns: the names or tags of the columns to work on; by default all that are selected.
        medians: the medians by column. Fitting sets them.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> prices = Dataset({"price": [1.0, None, 2.0, 90.0]})
        >>> workflow = Workflow(["price"] >> ops.FillMedian()).fit(prices)
        >>> workflow.transform({"price": [None, 7.0]})["price"].to_list()
        [2.0, 7.0]
    """

    unshown = ("medians", "out_dtype", "columns")
    _summary = Histogram

    def __init__(
        self,
        *,
        out_dtype: OutDType = None,
        columns: Columns | None = None,
        medians: dict[str, float] | None = None,
    ) -> None:
        self._learns = medians is None
        ValueOperator.__init__(self, columns, medians=medians, out_dtype=out_dtype)

    def fitted(self, learned: dict[str, float]) -> Self:
        return self.with_arguments(medians=learned)

    def _learn(self, summary: Histogram, name: str) -> float:
        return float(summary.quantiles(2)[0])

    def _prepare(self, medians: float | None, out_dtype: DTypeLike | None) -> _Filling:  # type: ignore[override]
        return _Filling(float(medians or 0), check_out_dtype(out_dtype, "f", "floats"))

    def _output_schema(self, column: ColumnSchema, filling: _Filling) -> ColumnSchema:
        check_numbers(column)
        if filling.dtype is not None:
            column = with_new_values(column, filling.dtype)
        return super()._output_schema(column, filling.as_type(column.dtype))

    def _lower(self, filling: _Filling, emit: Emit, x: Value) -> Value:
        if filling.dtype is not None:
            x = self._converted(x, filling.dtype, emit, "Choose a wider out_dtype.")
        return super()._lower(filling.as_type(x.dtype), emit, x)
