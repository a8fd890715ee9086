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
from merlin.loader.io.cast import cast, declared_kind
from merlin.loader.io.fields import Field, held_shape, numpy_dtype
from merlin.loader.io.shapes import reshape
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.column_schema import Shape


@dataclass(frozen=True)
class Decoder:
    """Equal decoders give equal columns, so they also serve as keys of the cache."""

    name: str
    stored: Field
    kind: pa.DataType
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
        if len(shape) != len(field.shape) and not pa.types.is_null(field.kind):
            raise ValueError(
                f"The schema declares the shape {shape} for column {name!r}, but the data has "
                f"the shape {field.shape}. Declare as many axes as the data has."
            )
        kind = declared_kind(name, field, field.dtype if column.dtype is None else column.dtype)
        decoder = cls(name, field, kind, shape)
        if isinstance(fill_null, Mapping):
            decoder = replace(decoder, fill=fill_null.get(name))
            decoder._check_fill()
        elif isinstance(fill_null, str | bytes) == (decoder.dtype == object):
            decoder = replace(decoder, fill=fill_null)  # It need fit only where there are nulls.
        return decoder

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.kind)

    @property
    def dense_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(size or 1 for size in self.shape)

    def describe(self, column: ColumnSchema) -> ColumnSchema:
        return replace(column, dtype=self.dtype, shape=held_shape(self.shape))

    def empty(self) -> Column:
        return self(pa.nulls(0))

    def __call__(self, array: pa.Array | pa.ChunkedArray) -> Column:
        if len(self.shape) == 1:
            return from_arrow(array, self.fill, self._convert)
        column = from_arrow(self._deepen(array), self.fill, self._convert)
        return column if column.shape[1:] == self.shape[1:] else reshape(column, self.shape)

    def view(self, array: pa.ChunkedArray) -> Column | None:
        """A short cut for numbers that need no work. Time spent here is time with the GIL."""
        if not self._is_number or array.num_chunks != 1 or array.null_count:
            return None
        chunk, dtype = array.chunk(0), self.dtype
        if chunk.type.id != self.kind.id:
            return None
        start = chunk.offset * dtype.itemsize
        return ScalarColumn._of(np.frombuffer(chunk.buffers()[1], dtype, len(chunk), start))

    @cached_property
    def _is_number(self) -> bool:
        is_number = pa.types.is_integer(self.kind) or pa.types.is_floating(self.kind)
        return bool(is_number) and len(self.shape) == 1

    def _convert(self, values: pa.Array) -> pa.Array:
        if self.fill is not None and values.null_count:
            self._check_fill()
        if values.type in (pa.string(), pa.large_string()):
            _check_text(values)
        if values.type == self.kind and not pa.types.is_decimal(self.kind):
            return values
        if pa.types.is_temporal(self.stored.kind) and not self.stored.conflict:
            values = cast(values, self.stored.kind)  # First to the unit of the whole data set.
        return cast(values, self.kind)

    def _deepen(self, array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """A file with only nulls or empty lists in a column does not know how deep it is."""
        kind, depth = array.type, 1
        while kind.num_fields:
            kind, depth = kind.value_type, depth + 1
        if depth == len(self.shape):
            return array
        shape = self.shape if depth == 1 else (None,) * len(self.shape)
        full = Field(self.kind, shape).arrow_type()
        return pa.nulls(len(array), full) if depth == 1 else array.cast(full)

    def _check_fill(self) -> None:
        if self.fill is not None and not _holds(self.dtype, self.fill):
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


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    if dtype.kind == "O" or not isinstance(value, int | float | np.number | np.bool_):
        return dtype.kind == "O" and isinstance(value, str | bytes)
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(float(value)) <= float(np.finfo(dtype).max)
    low: int
    high: int
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return math.isfinite(value) and int(value) == value and low <= int(value) <= high
