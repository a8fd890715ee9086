"""Turns one stored column into what the schema promises."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.conform import reshape
from merlin.loader.columns.convert import holds
from merlin.loader.io.types.cast import cast, declared_kind
from merlin.loader.io.types.fields import Field, is_text, numpy_dtype, time_unit
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.column_schema import TIME_UNIT
from merlin.loader.schema.shapes import Shape, held_shape


@dataclass(frozen=True)
class Decoder:
    """Equal decoders give equal columns, so they also serve as keys of the cache."""

    name: str
    stored: Field
    arrow_type: pa.DataType
    shape: Shape
    fill: Any = None

    @classmethod
    def of(cls, column: ColumnSchema, field: Field, fill_null: Any = None) -> Self:
        """Check a declaration against the data; whatever it leaves open is the data's."""
        name = column.name
        if field.problem:
            raise ValueError(unreadable(name, field.problem))
        if field.conflict and column.dtype is None:
            raise ValueError(
                f"Column {name!r} has no type that holds all its values: {field.conflict}. "
                f"Choose one with dtypes={{{name!r}: ...}}, or leave it out with columns=."
            )
        shape = column.shape if column.is_list else field.shape
        if len(shape) != len(field.shape) and not pa.types.is_null(field.arrow_type):
            raise ValueError(
                f"The schema declares the shape {shape} for column {name!r}, but the data has "
                f"the shape {field.shape}. Declare as many axes as the data has."
            )
        kind = declared_kind(name, field, field.dtype if column.dtype is None else column.dtype)
        decoder = cls(name, field, kind, shape)
        if isinstance(fill_null, Mapping):
            decoder = replace(decoder, fill=fill_null.get(name))
            decoder._check_fill()
        elif fill_null is not None and isinstance(fill_null, str | bytes) == is_text(kind):
            decoder = replace(decoder, fill=fill_null)  # It need fit only where there are nulls.
        return decoder

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.arrow_type)

    @property
    def dense_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(size or 1 for size in self.shape)

    def describe(self, column: ColumnSchema) -> ColumnSchema:
        shape = held_shape(self.shape)
        if column.dtype is None or column.dtype != self.dtype or column.shape != shape:
            column = replace(column, dtype=self.dtype, shape=shape)
        unit = time_unit(self.arrow_type)
        return column.with_properties({TIME_UNIT: unit}) if unit else column

    def empty(self) -> Column:
        if self._is_number:
            return ScalarColumn.unchecked(np.empty(0, self.dtype))
        return self(pa.nulls(0))

    def __call__(self, array: pa.Array | pa.ChunkedArray) -> Column:
        if len(self.shape) == 1:
            return from_arrow(array, self.fill, self._convert)
        return reshape(from_arrow(self._deepen(array), self.fill, self._convert), self.shape)

    def view(self, array: pa.ChunkedArray) -> Column | None:
        """A short cut for numbers that need no work. Time spent here is time with the GIL."""
        if not self._is_number or array.num_chunks != 1 or array.null_count:
            return None
        chunk, dtype = array.chunk(0), self.dtype
        if chunk.type.id != self.arrow_type.id:
            return None
        start = chunk.offset * dtype.itemsize
        return ScalarColumn.unchecked(np.frombuffer(chunk.buffers()[1], dtype, len(chunk), start))

    @cached_property
    def _is_number(self) -> bool:
        is_number = pa.types.is_integer(self.arrow_type) or pa.types.is_floating(self.arrow_type)
        return bool(is_number) and len(self.shape) == 1

    def _convert(self, values: pa.Array) -> pa.Array:
        if self.fill is not None and values.null_count:
            self._check_fill()
        if values.type in (pa.string(), pa.large_string()):
            _check_text(values)
        if values.type == self.arrow_type and not pa.types.is_decimal(self.arrow_type):
            return values
        if pa.types.is_temporal(self.stored.arrow_type) and not self.stored.conflict:
            values = cast(values, self.stored.arrow_type)  # First to the unit of all files.
        return cast(values, self.arrow_type)

    def _deepen(self, array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """A file with only nulls or empty lists in a column does not know how deep it is."""
        kind, depth = array.type, 1
        while kind.num_fields:
            kind, depth = kind.value_type, depth + 1
        if depth == len(self.shape):
            return array
        shape = self.shape if depth == 1 else (None,) * len(self.shape)
        full = Field(self.arrow_type, shape).column_type()
        return pa.nulls(len(array), full) if depth == 1 else array.cast(full)

    def _check_fill(self) -> None:
        if self.fill is not None and not holds(self.dtype, self.fill):
            kind = "strings" if self.dtype == object else self.dtype
            raise ValueError(
                f"Column {self.name!r} holds {kind}, so fill_null cannot be {self.fill!r}. "
                f"Give it a value of its own with fill_null={{{self.name!r}: ...}}."
            )


def unreadable(name: str, cause: str) -> str:
    return f"Column {name!r} cannot be read: {cause}. Choose the other columns with columns=."


def _check_text(values: pa.Array) -> None:
    """Arrow's readers trust a file that calls its bytes text."""
    try:
        values.validate(full=True)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"The stored text is not UTF-8 ({error}). Write the column again as UTF-8 or as "
            "binary, or leave it out with columns=."
        ) from None
