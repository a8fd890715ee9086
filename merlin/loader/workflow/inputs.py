"""How the data set that a workflow was fitted on read each column, applied to other data."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from types import NoneType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.convert import holds, integer_range
from merlin.loader.columns.leaves import leaf, owned
from merlin.loader.errors import UsageWarning
from merlin.loader.io.dataset import Dataset, contents_of
from merlin.loader.io.decoder import decode
from merlin.loader.io.specs import ColumnSpec
from merlin.loader.io.text import CellRules
from merlin.loader.io.types.cast import cast
from merlin.loader.io.types.fields import Field, is_list, is_text
from merlin.loader.io.types.nested import map_values
from merlin.loader.schema import ColumnSchema, Schema


class Input:
    """One column: as it was declared and as it was stored, what its nulls held, and its cells."""

    def __init__(
        self, column: ColumnSchema, stored: Field, fill: Any, cells: CellRules | None
    ) -> None:
        self.name, self.column, self.stored, self.cells = column.name, column, stored, cells
        self.decoder = decoder = ColumnSpec.of(column, stored, fill)
        self.row_axes = len(decoder.shape) - 1
        self._quick_types = _quick_types(decoder, cells)
        self._is_text = decoder.dtype == object
        if int in self._quick_types:
            largest = float(np.finfo(decoder.dtype).max) if float in self._quick_types else None
            self._range = (-largest, largest) if largest else integer_range(decoder.dtype)

    @classmethod
    def of(cls, dataset: Dataset, column: ColumnSchema) -> Self:
        [decoder] = contents_of(dataset).readable([column])
        field = decoder.stored
        is_vague = field.conflict or pa.types.is_null(field.arrow_type)
        kind = decoder.kind if is_vague else field.arrow_type
        stored = Field(kind, decoder.shape, field.path or (column.name,))
        return cls(column, stored, decoder.fill, decoder.cells)

    def from_python(self, values: list[Any]) -> ScalarColumn | None:
        """A short cut for plain numbers and strings, or None. Arrow takes ten times as long."""
        types, decoder = set(map(type, values)), self.decoder
        if not (types and types <= self._quick_types):
            return None
        if self._is_text:
            if self.cells and "" in values:
                return None
            return leaf(from_arrow(pa.array(values, decoder.kind), decoder.fill))
        valid = None
        if NoneType in types:
            valid = np.array([value is not None for value in values])
            values = [0 if value is None else value for value in values]
        low, high = self._range
        if not (low <= min(values) and max(values) <= high):
            return None
        data = np.array(values, decoder.dtype)
        if valid is not None and (decoder.fill is not None or decoder.dtype.kind == "f"):
            data[~valid] = np.nan if decoder.fill is None else decoder.fill
        return ScalarColumn.unchecked(data, valid)

    def from_arrow(self, array: pa.Array) -> Column:
        """A column of a request, as the data set would have given it."""
        cells, axes = self.cells, axes_of(array.type)
        if cells and is_text(array.type) and (cells.list_sep or not self.row_axes):
            array = cells.convert(array, self.stored.arrow_type, self.name)
        elif axes > self.row_axes or (axes < self.row_axes and not _holds_only_nulls(array.type)):
            raise ValueError(
                f"Its rows must have the shape {self.decoder.shape[1:]}, where None is any length, "
                f"but they are {array.type}."
            )
        return owned(decode(self.decoder, map_values(array, self._as_stored)))

    def _as_stored(self, values: pa.Array) -> pa.Array:
        """Do to values what storing them would have done. The decoder does the rest."""
        kind, stored, cells = values.type, self.stored.arrow_type, self.cells
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if cells and is_text(kind) and not self.row_axes:
            return values
        if cells and is_text(kind):
            return cells.parse(values.cast(pa.string()), stored, self.name)
        if cells and is_number and cells.null_values:
            values = pc.if_else(cells.blanked(values.cast(pa.string())).is_valid(), values, None)
        if pa.types.is_temporal(kind):
            if not pa.types.is_temporal(stored):
                raise ValueError(f"It held {stored} in training, but got times.")
            if kind.id == stored.id:  # A clock is finer than most stored times.
                options = pc.CastOptions(stored, allow_time_truncate=True)
                return values.cast(options=options)
        elif is_number and pa.types.is_floating(stored):
            wide = values if pa.types.is_floating(kind) else values.cast(pa.float64(), safe=False)
            return cast(wide, stored)
        elif pa.types.is_floating(kind) and kind != pa.float16():
            largest = pc.max(pc.abs(values)).as_py() or 0
            if pa.types.is_integer(stored) and largest >= 2 ** (53 if kind == pa.float64() else 24):
                raise ValueError(
                    f"It held integers in training, but got floats as large as {largest}, which "
                    "may have been rounded. Send integers; in pandas, as the type 'Int64'."
                )
            return pc.if_else(pc.is_nan(values), None, values)  # As pandas writes a null.
        return values

    def field_in(self, dataset: Dataset) -> Field:
        """How to read this column from a later data set. Raises if it would give other values."""
        contents, name = contents_of(dataset), self.name
        field, ours = contents.fields[name], self.stored.arrow_type
        theirs, cells, rules = field.arrow_type, self.cells, contents.opened[name].cells
        if pa.types.is_null(theirs) or field.problem:
            return field
        remedy = None
        if len(field.shape) != len(self.decoder.shape):
            remedy = "Give its rows the same number of axes."
        elif cells and (rules or is_text(theirs)) and cells.is_hex != bool(rules and rules.is_hex):
            remedy = f"Give both data sets dtypes={{{name!r}: 'hex'}}, or neither."
        elif cells and rules and not set(cells.null_values) <= set(rules.null_values):
            remedy = f"Read it with null_values={list(cells.null_values)} too."
        elif is_text(ours) and not (is_text(theirs) or pa.types.is_integer(theirs)):
            # Only integers are printed as they were written: "12e3" and "1.50" are not.
            remedy = f"Read it with dtypes={{{name!r}: str}}."
        elif pa.types.is_temporal(theirs) and not pa.types.is_temporal(ours):
            remedy = "Store it with the same type."
        if remedy:
            raise ValueError(
                f"Column {name!r} was {self.stored.column_type()} when the workflow was fitted, "
                f"and this data set's {field.column_type()} would give other values. {remedy}"
            )
        return (
            replace(field, arrow_type=ours, conflict=None) if pa.types.is_temporal(ours) else field
        )


def read_as(inputs: Iterable[Input], dataset: Dataset) -> Dataset:
    """`dataset`, with the types, units and `fill_null` of `inputs` for those that it has."""
    contents, schema = contents_of(dataset), Schema(dataset.schema)
    specs = {}
    for each in inputs:
        if each.name not in schema:
            continue
        schema[each.name], own = each.column, contents.opened[each.name]
        spec = specs[each.name] = ColumnSpec.as_stored(
            each.name, each.field_in(dataset), each.decoder.fill, own.cells
        )
        if own.fill is not None and own.declared(each.column).fill not in (None, spec.fill):
            warnings.warn(
                f"The data set's fill_null is not used: column {each.name!r} gets "
                f"{each.decoder.fill!r}, as it did when the workflow was fitted.",
                UsageWarning,
                stacklevel=2,
            )
    return Dataset(contents.read_as(specs, schema))


def _quick_types(decoder: ColumnSpec, cells: CellRules | None) -> set[type]:
    """The Python types whose values need no conversion. Exact ones, since a bool is an int too."""
    kind, fill = decoder.kind, decoder.fill
    is_plain = decoder.shape in ((None,), (None, None)) and decoder.stored.arrow_type == kind
    if (
        not is_plain
        or (cells and cells.null_values)
        or not (fill is None or holds(decoder.dtype, fill))
    ):
        return set()
    if kind == pa.large_string():
        return set() if cells and cells.list_sep else {str, NoneType}
    if pa.types.is_floating(kind):
        return {int, float, NoneType}
    return {int, NoneType} if pa.types.is_integer(kind) else set()


def axes_of(kind: pa.DataType) -> int:
    return 1 + axes_of(kind.value_type) if is_list(kind) else 0


def _holds_only_nulls(kind: pa.DataType) -> bool:
    return _holds_only_nulls(kind.value_type) if is_list(kind) else bool(pa.types.is_null(kind))
