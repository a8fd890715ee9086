"""The one record of how a column is stored, and of what it becomes in a batch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.cast import declared_kind
from merlin.loader.arrow.fields import Field, is_text, numpy_dtype, with_times_of
from merlin.loader.columns.convert import holds
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.schema import UnknownColumnError
from merlin.loader.schema.shapes import Shape, held_shape
from merlin.loader.sources.text.cells import CellRules


@dataclass(frozen=True)
class ColumnSpec:
    """How to read one column. Equal specs give equal columns, so they also key the memory cache.

    Attributes:
        name: The column's name.
        stored: The column as its source holds it.
        kind: The Arrow type to which its innermost values are brought.
        shape: Its shape in a batch.
        fill: What its nulls hold, if the user chose a value.
        cells: How its cells were read, if the source is text.
        fill_is_named: Whether `fill` was given for this column by name, and not for all at once.
        is_declared: Whether a schema or `dtypes=` chose `kind`, and not the data.
        zone: The zone whose clocks its dates, and its times without a zone, are read by.
        length: The most items that a list keeps, which are its last.
    """

    name: str
    stored: Field
    kind: pa.DataType
    shape: Shape
    fill: Any = None
    cells: CellRules | None = None
    fill_is_named: bool = field(default=False, compare=False)
    is_declared: bool = field(default=False, compare=False)
    zone: str | None = None
    length: int | None = None

    @classmethod
    def as_stored(
        cls, name: str, stored: Field, fill_null: Any = None, cells: CellRules | None = None
    ) -> Self:
        """A column of which nothing is declared yet. It need not be readable.

        `fill_null` is one value for all columns, or a dict by name.
        """
        is_named = isinstance(fill_null, Mapping)
        fill = fill_null.get(name) if is_named else fill_null
        return cls(name, stored, stored.arrow_type, stored.shape, fill, cells, is_named)

    @classmethod
    def of(
        cls,
        column: ColumnSchema,
        stored: Field,
        fill_null: Any = None,
        cells: CellRules | None = None,
    ) -> Self:
        return cls.as_stored(column.name, stored, fill_null, cells).declared(column)

    def declared(self, column: ColumnSchema) -> Self:
        """Check a declaration against the data, and apply it. What it leaves open stays."""
        name, stored = self.name, self.stored
        is_declared = self.is_declared or column.dtype is not None
        if stored.problem:
            raise ValueError(_unreadable(name, stored.problem))
        if stored.conflict and not is_declared:
            raise ValueError(
                f"Column {name!r} has no type that holds all its values: {stored.conflict}. "
                f"Choose one with dtypes={{{name!r}: ...}}, or leave it out with columns=."
            )
        shape = column.shape if column.is_list else self.shape
        if len(shape) != len(stored.shape) and not pa.types.is_null(stored.arrow_type):
            raise ValueError(
                f"The schema declares the shape {shape} for column {name!r}, but the data has "
                f"the shape {stored.shape}. Declare as many axes as the data has."
            )
        kind = declared_kind(name, stored, self.dtype if column.dtype is None else column.dtype)
        # One value for all columns fills those of its own sort: text, or numbers.
        suits = self.fill_is_named or isinstance(self.fill, str | bytes) == is_text(kind)
        fill = self.fill if suits else None
        facts = column.facts  # A workflow's output keeps its codes and padding under its nulls.
        is_own = not (facts.is_fill_general or self.fill_is_named)
        if facts.fill is not None and (fill is None or is_own):
            fill = facts.fill
        return replace(self, kind=kind, shape=shape, fill=fill, is_declared=is_declared)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.kind)

    @cached_property
    def is_number(self) -> bool:
        """Whether a row holds a single integer or float."""
        is_number = pa.types.is_integer(self.kind) or pa.types.is_floating(self.kind)
        return bool(is_number) and len(self.shape) == 1

    @property
    def dense_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(size or 1 for size in self.shape)

    @property
    def final(self) -> Field:
        """The field once its values are converted. One that holds only nulls may stay untyped."""
        stored = self.stored
        is_blank = pa.types.is_null(stored.arrow_type) and self.dtype == stored.dtype
        if not self.is_declared or (is_blank and not stored.conflict):
            return stored
        return replace(stored, arrow_type=self.kind, conflict=None)

    def describe(self, column: ColumnSchema) -> ColumnSchema:
        """`column` with the type, shape, and unit and zone of time that it has in a batch."""
        shape = held_shape(self.shape)
        if column.dtype is None or column.dtype != self.dtype or column.shape != shape:
            column = replace(column, dtype=self.dtype, shape=shape)
        return with_times_of(column, self.kind)

    def check_fill(self) -> None:
        if self.fill is not None and not holds(self.dtype, self.fill):
            kind = "strings" if self.dtype == object else self.dtype
            raise ValueError(
                f"Column {self.name!r} holds {kind}, so fill_null cannot be {self.fill!r}. "
                f"Give it a value of its own with fill_null={{{self.name!r}: ...}}."
            )


def known_field(fields: Mapping[str, Field], name: str) -> Field:
    if name not in fields:
        raise UnknownColumnError(name, fields)
    return fields[name]


def complete_field(fields: Mapping[str, Field], name: str) -> Field:
    """The field of a column that every file must have."""
    found = known_field(fields, name)
    if found.absence:
        raise ValueError(_unreadable(name, found.absence))
    return found


def _unreadable(name: str, cause: str) -> str:
    return f"Column {name!r} cannot be read: {cause}. Choose the other columns with columns=."


def comparable_kinds(fields: Mapping[str, Field], names: Iterable[str]) -> dict[str, pa.DataType]:
    """The types in which filters see these columns."""
    kinds = {}
    for name in names:
        field = complete_field(fields, name)
        kind = ColumnSpec.of(ColumnSchema(name), field).kind
        kind = field.arrow_type if pa.types.is_null(field.arrow_type) else kind
        kind = pa.from_numpy_dtype(field.dtype) if pa.types.is_decimal(kind) else kind
        kinds[name] = Field(kind, (None,) * len(field.shape)).column_type()
    return kinds
