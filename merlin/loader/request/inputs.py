"""What is remembered of how training read a column."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from types import NoneType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.fields import Field, numpy_dtype, time_type, time_unit
from merlin.loader.columns.convert import holds, integer_range
from merlin.loader.dataset.contents import Contents
from merlin.loader.schema import ColumnSchema
from merlin.loader.sources.specs import ColumnSpec
from merlin.loader.sources.text import CellRules

READ_AS = "read_as"
"""The property of an input schema that holds what the rest of it does not say of `Input.record`."""

OTHER_UNIT = 100
"""Units differ a thousandfold, and no two times of one data set by this much."""


@dataclass(frozen=True, eq=False)
class Input:
    """One column of a request, or of a later data set.

    Attributes:
        column: As the graph was bound to it.
        spec: How it is read. That of a history has its length.
        nan_is_null: Whether training's data came from pandas, which writes a null as NaN.
        times: For timestamps and dates, the least and greatest magnitude among the first rows.
    """

    column: ColumnSchema
    spec: ColumnSpec
    nan_is_null: bool = False
    times: tuple[int, int] | None = None

    @classmethod
    def of(cls, contents: Contents, column: ColumnSchema) -> Self:
        [spec] = contents.readable([column])
        field = spec.stored
        is_vague = field.conflict or pa.types.is_null(field.arrow_type)
        kind = spec.kind if is_vague else field.arrow_type
        record = {
            "type": str(kind),
            "shape": spec.shape,
            "path": field.path or (column.name,),
            "cells": spec.cells and asdict(spec.cells),
            "nan_is_null": contents.nan_is_null and pa.types.is_floating(kind),
        }
        return cls.recorded(column, record, spec.fill)

    @classmethod
    def recorded(cls, column: ColumnSchema, record: Mapping[str, Any], fill: Any = None) -> Self:
        """The inverse of `record`. What that leaves out is taken from the column's schema."""
        kind = named_type(record["type"]) if "type" in record else _declared_type(column)
        shape, path = record.get("shape", column.shape), record.get("path", [column.name])
        if cells := record.get("cells"):
            cells = CellRules(**cells | {"null_values": tuple(cells["null_values"])})
        spec = ColumnSpec.of(column, Field(kind, tuple(shape), tuple(path)), fill, cells)
        history, times = column.facts.history, record.get("times")
        zone = record.get("zone", getattr(kind, "tz", None))
        history = None if column.facts.is_padded else history  # Its size is fixed already.
        spec = replace(spec, zone=zone, length=history.length if history else None)
        return cls(column, spec, record.get("nan_is_null", False), times and tuple(times))

    @classmethod
    def stated(cls, column: ColumnSchema) -> Self:
        """The inverse of `statement`."""
        others = {key: value for key, value in column.properties.items() if key != READ_AS}
        return cls.recorded(replace(column, properties=others), column.properties.get(READ_AS, {}))

    @property
    def record(self) -> dict[str, Any]:
        """All but the column and its fill, as JSON. Users' files hold these names."""
        stored, cells = self.spec.stored, self.spec.cells
        return {
            "type": str(stored.arrow_type),
            "shape": list(stored.shape),
            "path": list(stored.path),
            "cells": cells and asdict(cells) | {"null_values": list(cells.null_values)},
            "zone": self.spec.zone,
            "nan_is_null": self.nan_is_null,
            "times": self.times and list(self.times),
        }

    @property
    def statement(self) -> ColumnSchema:
        """The column, with all that a graph needs to read a request as training's data was."""
        implied = self.recorded(self.column, {}).record
        extra = {key: value for key, value in self.record.items() if value != implied[key]}
        return self.column.with_properties({READ_AS: extra}) if extra else self.column

    @cached_property
    def name(self) -> str:
        return self.column.name

    @cached_property
    def row_axes(self) -> int:
        return len(self.spec.shape) - 1

    @property
    def holds_moments(self) -> bool:
        kind = self.spec.kind
        return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))

    @cached_property
    def quick_types(self) -> set[type]:
        """The Python types that need no conversion. Exact ones, since a bool is an int too."""
        spec, cells = self.spec, self.spec.cells
        is_plain = spec.shape in ((None,), (None, None)) and spec.stored.arrow_type == spec.kind
        can_fill = spec.fill is None or holds(spec.dtype, spec.fill)
        if not (is_plain and can_fill) or (cells and cells.null_values):
            return set()
        if spec.kind == pa.large_string():
            return set() if cells and cells.list_sep else {str, NoneType}
        if pa.types.is_floating(spec.kind):
            return {int, float, NoneType}
        return {int, NoneType} if pa.types.is_integer(spec.kind) else set()

    @cached_property
    def number_range(self) -> tuple[float, float] | None:
        """None where NumPy itself refuses a Python number that does not fit."""
        if self.spec.dtype in (np.int64, np.float64):
            return None
        if self.spec.dtype.kind != "f":
            return integer_range(self.spec.dtype)
        largest = float(np.finfo(self.spec.dtype).max)
        return -largest, largest

    def check_unit(self, integers: pa.Array) -> None:
        """Refuse integers that stand for times, if they plainly count another unit."""
        if self.times and (found := magnitudes(integers)):
            least, greatest = self.times
            if found[0] * OTHER_UNIT < least or found[1] > greatest * OTHER_UNIT:
                odd = found[0] if found[0] * OTHER_UNIT < least else found[1]
                raise ValueError(
                    f"Its times count {time_unit(self.spec.stored.arrow_type)!r} since 1970, and "
                    f"were near {greatest} in training, but one is {odd}. Give them in that unit, "
                    "or as datetimes."
                )


def magnitudes(integers: pa.Array) -> tuple[int, int] | None:
    """The least and the greatest, other than 0, which is the same in every unit."""
    sizes = pc.abs(integers.filter(pc.not_equal(integers, pa.scalar(0, integers.type))))
    return (pc.min(sizes).as_py(), pc.max(sizes).as_py()) if len(sizes) else None


def named_type(name: str) -> pa.DataType:
    """The inverse of `str` for the types of innermost values."""
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", name):
        return pa.timestamp(*zoned.groups())
    if decimal := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", name):
        return getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
    return pa.type_for_alias(name)


def _declared_type(column: ColumnSchema) -> pa.DataType:
    if (times := time_type(column)) and column.dtype == numpy_dtype(times):
        return times
    return pa.large_string() if column.dtype == object else pa.from_numpy_dtype(column.dtype)
