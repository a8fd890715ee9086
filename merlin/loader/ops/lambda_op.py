"""A user's function of each column's values."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.backends import HOST
from merlin.loader.columns.convert import convert
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.graph import BoundSelector, Columns, OperatorTraits
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.base import ColumnOperator
from merlin.loader.ops.schemas import with_new_values
from merlin.loader.program import Emit, Step, Value
from merlin.loader.schema.column_schema import value_dtype


class _Mapper(ColumnOperator, builtin=True):
    """Apart from `LambdaOp`, which runs a user's code and so must not bear the mark of trust."""

    needs_columns = True
    unshown = ("dtype", "columns")

    def __init__(
        self,
        f: Callable[[HostArray], Any],
        *,
        dtype: DTypeLike | None = None,
        columns: Columns | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function of an array, got {f!r}.")
        super().__init__(columns, f=f, dtype=dtype)
        self._function, self._dtype = f, None if dtype is None else value_dtype(dtype)

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        made = dict(columns)
        for x in self._selected(selector, columns):
            mapped = with_new_values(x.schema, None).with_dtype(self._dtype)
            (made[x.name],) = emit.step(self, [x], [mapped])
        return made

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        column = columns[0].cpu()
        return [nest(self._map(leaf(column), step.reads[0].name), all_offsets(column))]

    def _map(self, values: ScalarColumn, name: str) -> ScalarColumn:
        returned = self._function(values.values)
        result = as_column(returned).cpu() if hasattr(returned, "__len__") else None
        if result is None or result.shape != values.shape:
            raise ValueError(
                f"The function must return one value for each that it is given: the shape "
                f"{values.shape} for column {name!r}, not {returned!r}."
            )
        valid = values.valid
        if result.valid is not None:
            valid = HOST.valid_values(values) & valid_values(result)
        mapped = ScalarColumn.unchecked(result.stored, valid)
        return mapped if self._dtype is None else convert(mapped, self._dtype, exact=False)


class LambdaOp(_Mapper):
    """Maps each column's values with a function. Lists keep their lengths, and nulls stay null.

    A workflow that has one cannot be saved, since its format holds no code. For that, write an
    `Operator` with a `config()` method.

    Args:
        f: takes a read-only NumPy array of a column's values, with all lists end to end, and
            returns a value for each.
        dtype: the type to convert the results to; by default that which `f` returns.
        columns: the names or tags of the columns to work on; by default all that are selected.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["rating"] >> ops.LambdaOp(lambda ratings: ratings > 3, dtype="int8")
        >>> graph.transform({"rating": [5, 2]})["rating"].to_list()
        [1, 0]
    """

    @property
    def traits(self) -> OperatorTraits:
        return replace(super().traits, by_column=type(self) is LambdaOp)
