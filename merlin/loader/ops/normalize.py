"""Values to standard scores, or to shares of their range."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader import arrays
from merlin.loader.columns.convert import DType
from merlin.loader.graph import Columns
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import (
    OutDType,
    ValueOperator,
)
from merlin.loader.ops.schemas import check_numbers, check_out_dtype, float_type, with_new_values
from merlin.loader.ops.summaries import Moments, NumberLearner
from merlin.loader.program import Emit, Value
from merlin.loader.program.numbers import Divide, Subtract
from merlin.loader.schema import ColumnSchema, Tags


class _Scale(NamedTuple):
    mean: HostArray
    std: HostArray
    dtype: DType | None


class Normalize(ValueOperator[_Scale], NumberLearner[Moments], builtin=True):
    """Gives `(x - mean) / std`, as float32 unless the column is float64.

    Without `mean` and `std`, a `Workflow` learns the mean and the sample standard deviation. For a
    column that is constant but for rounding it takes `std` to be 1, so that the result is 0.

    Args:
        mean: a number, or an array with an entry for each place in a dense column's rows; or a dict
            or pandas series of those by column.
        std: the standard deviation, above 0, in the same forms.
        out_dtype: another type of floats for the result, or a dict of them by column.
        columns: the names or tags of the columns to work on; by default all that are selected.
        zero_nulls: whether an integer's null stays 0 as a float, in place of NaN.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> graph = ["age"] >> ops.Normalize(mean=30, std=10)
        >>> graph.transform({"age": [20, 45]})["age"].to_list()
        [-1.0, 1.5]
        >>> workflow = Workflow(["age"] >> ops.Normalize()).fit(Dataset({"age": [20, 30, 40]}))
        >>> workflow.transform({"age": [20, 45]})["age"].to_list()
        [-1.0, 1.5]
    """

    unshown = ("out_dtype", "columns", "zero_nulls")
    _summary = Moments

    def __init__(
        self,
        mean: Any = None,
        std: Any = None,
        *,
        out_dtype: OutDType = None,
        columns: Columns | None = None,
        zero_nulls: bool = False,
    ) -> None:
        if (mean is None) != (std is None):
            raise ValueError(
                "mean and std must be given together, or left for a Workflow to learn."
            )
        self._learns = mean is None
        super().__init__(
            columns,
            mean=_by_name(mean),
            std=_by_name(std),
            out_dtype=out_dtype,
            zero_nulls=zero_nulls,
        )

    def fitted(self, learned: dict[str, dict[str, Any]]) -> Self:
        mean, std = ({name: each[key] for name, each in learned.items()} for key in ("mean", "std"))
        return self._for_columns(learned, mean=mean, std=std)

    def _learn(self, summary: Moments, name: str) -> dict[str, Any]:
        return _learned_scale(summary, summary.mean, summary.std)

    def _prepare(self, mean: Any, std: Any, out_dtype: DTypeLike | None) -> _Scale:
        mean, std = (0, 1) if self._learns else (mean, std)
        dtype = check_out_dtype(out_dtype, "f", "floats")
        scale = _Scale(_finite("mean", mean), _finite("std", std), dtype)
        if (scale.std <= 0).any():
            raise ValueError(f"std must be above 0, got {std!r}. For a constant column, pass 1.")
        return scale

    def _output_schema(self, column: ColumnSchema, scale: _Scale) -> ColumnSchema:
        check_numbers(column)
        for moment in scale.mean, scale.std:
            if moment.ndim and moment.shape != column.shape[-moment.ndim :]:
                raise ValueError(
                    f"A mean or std of shape {moment.shape} does not match the last axes of "
                    f"column {column.name!r}, of shape {column.shape}. For several columns, give "
                    "a dict by name."
                )
        dtype = float_type(column.dtype) if scale.dtype is None else scale.dtype
        return with_new_values(column, dtype).with_tags(Tags.CONTINUOUS)

    def _lower(self, scale: _Scale, emit: Emit, x: Value) -> Value:
        (dtype, exact), remedy = _types(x.dtype, scale), "Check mean and std."
        with np.errstate(over="ignore"):
            mean, std = scale.mean.astype(exact), scale.std.astype(exact)
        if not (np.isfinite(mean).all() and np.isfinite(std).all() and std.all()):
            raise ValueError(f"The scores of column {x.name!r} are too large for {dtype}. {remedy}")
        remedy = f"Its scores are too large for {dtype}. {remedy}"
        centred = emit(Subtract(remedy=remedy), self._converted(x, exact, emit), mean)
        scores = emit(Divide(remedy=remedy), centred, std)
        return self._converted(scores, dtype, emit, remedy)


class NormalizeMinMax(NumberLearner[Moments], builtin=True):
    """Gives `(x - least) / (greatest - least)`, with the two that a `Workflow` learns.

    A constant column gives 0. Later values may lie outside 0 to 1, unless `Clip` follows.

    Args:
        out_dtype: the type of floats of the result, or a dict of them by column. By default it is
            float32 unless the column is float64.
        columns: the names or tags of the columns to work on; by default all that are selected.
        zero_nulls: whether an integer's null stays 0 as a float, in place of NaN.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> workflow = Workflow(["age"] >> ops.NormalizeMinMax()).fit(Dataset({"age": [20, 60]}))
        >>> workflow.transform({"age": [20, 30, 60]})["age"].to_list()
        [0.0, 0.25, 1.0]
    """

    unshown = ("out_dtype", "columns", "zero_nulls")
    _summary = Moments

    def __init__(
        self,
        *,
        out_dtype: OutDType = None,
        columns: Columns | None = None,
        zero_nulls: bool = False,
    ) -> None:
        super().__init__(columns, out_dtype=out_dtype, zero_nulls=zero_nulls)
        self._scaling = Normalize(out_dtype=out_dtype, columns=columns, zero_nulls=zero_nulls)
        self._columns = self._scaling._columns

    def fitted(self, learned: dict[str, dict[str, Any]]) -> Normalize:
        return self._scaling.fitted(learned)

    def _learn(self, summary: Moments, name: str) -> dict[str, Any]:
        least = np.where(summary.size, summary.least, 0)
        return _learned_scale(summary, least, summary.most - least)


def _learned_scale(summary: Moments, mean: HostArray, std: HostArray) -> dict[str, Any]:
    return {
        "mean": mean.tolist(),
        "std": np.where(summary.is_constant | (std <= 0), 1, std).tolist(),
    }


def _types(given: DType, scale: _Scale) -> tuple[DType, DType]:
    """The type of the scores, and that of the arithmetic."""
    usual = float_type(given)
    dtype = usual if scale.dtype is None else scale.dtype
    # Integers such as timestamps have more digits than float32 until they are centred.
    return dtype, np.promote_types(dtype, usual if given.kind == "f" else np.float64)


def _by_name(value: Any) -> Any:
    """A series such as `frame.mean()` is a dict: its order need not be that of the columns."""
    entries = value.to_dict() if hasattr(value, "to_dict") else None
    return entries if entries and all(isinstance(key, str) for key in entries) else value


def _finite(name: str, value: Any) -> HostArray:
    array = arrays.to_numpy(value)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite number or an array of them, got {value!r}.")
    return array.astype(np.float64)
