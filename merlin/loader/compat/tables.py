"""Lends columns to Merlin's operators as a `TensorTable`, and takes their results back."""

from typing import Any

import numpy as np

from merlin.loader.columns import Column, ListColumn, ScalarColumn
from merlin.table import NumpyColumn, TensorTable


class LentColumns:
    """Operators get copies, because Merlin lets them write into their input."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self._columns = columns
        self._copies = {name: _copy(name, column) for name, column in columns.items()}
        self._names = {id(lent): name for name, lent in self._copies.items()}

    def table(self) -> Any:
        return TensorTable(self._copies, _unsafe=True)

    def take_back(self, table: Any) -> dict[str, Column]:
        """An unchanged column is the original again, which knows its nulls and padding."""
        columns: dict[str, Column] = {}
        for name, result in table.items():
            source = self._columns.get(self._names.get(id(result), name))
            if source is not None and _is_unchanged(source, result):
                columns[name] = source
            elif result.offsets is None:
                columns[name] = ScalarColumn(result.values)
            else:
                columns[name] = ListColumn(result.values, result.offsets)
        return columns


def _copy(name: str, column: Column) -> Any:
    if isinstance(column.values, Column):
        raise TypeError(
            f"Column {name!r} holds lists of lists, which merlin-core's operators cannot take. "
            "Select the other columns for this operator, in a graph."
        )
    offsets = None if column.offsets is None else column.offsets.copy()
    return NumpyColumn(column.values.copy(), offsets, _unsafe=True)


def _is_unchanged(source: Column, result: Any) -> bool:
    return (
        source.dtype == result.values.dtype
        and np.array_equal(source.offsets, result.offsets)
        and np.array_equal(source.values, result.values, equal_nan=source.dtype.kind == "f")
    )
