"""Numbers to the intervals that they lie in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader import arrays
from merlin.loader.arguments import check_integer
from merlin.loader.columns.convert import DType, holds, integer_range
from merlin.loader.graph import Columns
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import OutDType, ValueOperator
from merlin.loader.ops.codes import Buckets
from merlin.loader.ops.schemas import check_numbers, check_out_dtype
from merlin.loader.ops.summaries import MAX_BINS, Histogram, NumberLearner
from merlin.loader.program import Emit, Value
from merlin.loader.program.codes import Bucket
from merlin.loader.schema import ColumnSchema


@dataclass(frozen=True)
class _Boundaries:
    given: HostArray
    out_dtype: DType
    buckets: Buckets
    _typed: dict[DType, HostArray] = field(default_factory=dict)

    def of_type(self, dtype: DType) -> HostArray:
        """Compared in the column's type, 0.7 is not below 0.7 and large integers stay exact."""
        if dtype not in self._typed:  # A graph without a schema is lowered at every call.
            self._typed[dtype] = self._converted(dtype)
        return self._typed[dtype]

    def _converted(self, dtype: DType) -> HostArray:
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return self.given.astype(dtype)
        least, most = integer_range(dtype)
        reached = [max(bound, least) for bound in self.given.tolist() if bound <= most]
        return np.array(list(map(math.ceil, reached)), dtype)


class Bucketize(ValueOperator[_Boundaries], NumberLearner[Histogram], builtin=True):
    """Gives the number of `boundaries` that are at or below each value. NaN becomes a null.

    Args:
        boundaries: numbers in ascending order, or a dict of them by column.
        quantiles: in place of `boundaries`, the number of equally full buckets for a `Workflow` to
            learn, or a dict of that by column. A value that fills whole quantiles has a bucket to
            itself, which may leave others empty. The boundaries are exact for up to 131,072
            distinct values; the manual's page on operators gives the error beyond that.
        out_dtype: the integer type of the result, or a dict of them by column; by default int64.
        columns: the names or tags of the columns to work on; by default all that are selected.
        null_code: what nulls and padding hold; by default the code after the last bucket.
        isolate_ties: False takes the plain quantiles, so that a frequent value shares its bucket
            with those above it.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> graph = ["age"] >> ops.Bucketize([18, 65])
        >>> graph.transform({"age": [9, 18, 70]})["age"].to_list()
        [0, 1, 2]
        >>> users = Dataset({"age": range(80)})
        >>> workflow = Workflow(["age"] >> ops.Bucketize(quantiles=4)).fit(users)
        >>> workflow.transform({"age": [9, 25, 70]})["age"].to_list()
        [0, 1, 3]
    """

    unshown = ("quantiles", "out_dtype", "columns", "null_code", "isolate_ties")
    _summary = Histogram

    def __init__(
        self,
        boundaries: Any = None,
        *,
        quantiles: int | Mapping[str, int] | None = None,
        out_dtype: OutDType = None,
        columns: Columns | None = None,
        null_code: int | Mapping[str, int] | None = None,
        isolate_ties: bool = True,
    ) -> None:
        if (boundaries is None) == (quantiles is None):
            raise TypeError("Give either boundaries, or quantiles= for a Workflow to learn them.")
        self._learns = boundaries is None
        super().__init__(
            columns,
            boundaries=boundaries,
            quantiles=quantiles,
            out_dtype=out_dtype,
            null_code=null_code,
        )
        self._builtin_arguments["isolate_ties"] = self._isolates = isolate_ties

    def fitted(self, learned: dict[str, list[float]]) -> Self:
        return self._for_columns(learned, boundaries=learned, quantiles=None)

    def _learn(self, summary: Histogram, name: str) -> list[float]:
        cuts = summary.boundaries if self._isolates else summary.quantiles
        return list(map(float, cuts(self._setting(name).buckets.size)))

    def _prepare(
        self,
        boundaries: Any,
        quantiles: int | None,
        out_dtype: DTypeLike | None,
        null_code: int | None,
    ) -> _Boundaries:
        if self._learns:
            boundaries = np.zeros(check_integer("quantiles", quantiles, 2, MAX_BINS) - 1)
        given = np.array(arrays.to_numpy(boundaries))
        numbers = given.ndim == 1 and len(given) and given.dtype.kind in "iuf"
        if not numbers or np.isnan(given).any() or (given[1:] < given[:-1]).any():
            raise ValueError(f"boundaries must be numbers in ascending order, got {boundaries!r}.")
        dtype = check_out_dtype(out_dtype, "iu", "integers") or np.dtype(np.int64)
        buckets = Buckets.of(len(given) + 1, null_code)
        if not (holds(dtype, len(given)) and holds(dtype, buckets.null)):
            raise ValueError(
                f"{dtype} cannot number {buckets.size} buckets and hold {buckets.null} for nulls. "
                "Choose a wider type."
            )
        return _Boundaries(given, dtype, buckets)

    def _output_schema(self, column: ColumnSchema, boundaries: _Boundaries) -> ColumnSchema:
        check_numbers(column)
        return boundaries.buckets.describe(column).with_dtype(boundaries.out_dtype)

    def _lower(self, boundaries: _Boundaries, emit: Emit, x: Value) -> Value:
        if x.dtype.kind not in "iuf":  # The array API orders no booleans.
            x = self._converted(x, np.dtype(np.uint8), emit)
        bucket = Bucket(boundaries.out_dtype, blank=boundaries.buckets.null)
        return emit(bucket, x, boundaries.of_type(x.dtype))
