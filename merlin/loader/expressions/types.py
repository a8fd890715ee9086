"""The types of expressions, and the type in which two operands meet. The rules are Polars'."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import numpy_dtype, time_type, time_unit
from merlin.loader.columns.convert import DType, holds
from merlin.loader.expressions.literals import TIMES, nanoseconds
from merlin.loader.schema import ColumnSchema

NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
"""Those in each unit of time."""


class Time(Enum):
    MOMENT = auto()
    SPAN = auto()
    CLOCK = auto()


@dataclass(frozen=True)
class Type:
    """That of the innermost values. Times are integers that count a `unit`."""

    dtype: DType
    time: Time | None = None
    unit: str | None = None
    zone: str | None = None
    is_binary: bool = False
    is_null: bool = False  # There are only nulls, which take any type.

    @classmethod
    def of(cls, dtype: Any) -> Self:
        return cls(np.dtype(dtype))

    @classmethod
    def of_times(cls, time: Time, unit: str, zone: str | None = None) -> Self:
        return cls(np.dtype(np.int64), time, unit, zone if time is Time.MOMENT else None)

    @classmethod
    def of_arrow(cls, kind: pa.DataType) -> "Type":
        if pa.types.is_null(kind):
            return NULL
        if not (unit := time_unit(kind)):
            return cls(numpy_dtype(kind), is_binary=kind == pa.large_binary())
        time = Time.CLOCK if pa.types.is_time(kind) else Time.MOMENT
        time = Time.SPAN if pa.types.is_duration(kind) else time
        return cls(numpy_dtype(kind), time, unit, getattr(kind, "tz", None))

    @classmethod
    def of_column(cls, column: ColumnSchema) -> "Type":
        if column.dtype is None:
            return NULL
        if column.dtype.kind in "iu" and (times := time_type(column)):
            return replace(cls.of_arrow(times), dtype=column.dtype)
        return cls(column.dtype)

    @classmethod
    def of_constant(cls, value: Any) -> "Type":
        """What it is if it meets no column."""
        if value is None:
            return NULL
        if isinstance(value, TIMES):
            is_date, is_fine = type(value) is datetime.date, nanoseconds(value) % 1000
            time = Time.CLOCK if isinstance(value, datetime.time) else Time.MOMENT
            time = Time.SPAN if isinstance(value, datetime.timedelta) else time
            zone = "UTC" if getattr(value, "tzinfo", None) else None
            return cls.of_times(time, "D" if is_date else "ns" if is_fine else "us", zone)
        if isinstance(value, str | bytes):
            return cls(np.dtype(object), is_binary=isinstance(value, bytes))
        if isinstance(value, bool | float):
            return cls.of(type(value))
        fitting = (each for each in map(np.dtype, ("i4", "i8", "u8")) if holds(each, value))
        return cls(next(fitting, np.dtype(np.int64)))

    @property
    def kind(self) -> str:
        """NumPy's letter, or "t" for times and "n" for nulls."""
        return "n" if self.is_null else "t" if self.time else self.dtype.kind

    @property
    def arrow(self) -> pa.DataType:
        if self.kind in "nO":
            text = pa.large_binary() if self.is_binary else pa.large_string()
            return pa.null() if self.is_null else text
        if self.time is None:
            return pa.from_numpy_dtype(self.dtype)
        if self.time is Time.CLOCK:
            return pa.time32(self.unit) if self.unit in ("s", "ms") else pa.time64(self.unit)
        if self.time is Time.SPAN:
            return pa.duration(self.unit)
        return pa.date32() if self.unit == "D" else pa.timestamp(self.unit, self.zone)

    def __str__(self) -> str:
        if self.time is None:
            return {"n": "nulls", "O": "text", "b": "booleans"}.get(self.kind, self.dtype.name)
        names = {Time.SPAN: "durations", Time.CLOCK: "times of day"}
        return "times with a zone" if self.zone else names.get(self.time, "times")


NULL = Type(np.dtype(np.float64), is_null=True)
BOOL, INT64, FLOAT64 = Type.of(bool), Type.of(np.int64), Type.of(np.float64)


def promoted(dtypes: Iterable[DType], constants: Iterable[Any] = ()) -> DType:
    """The narrowest type for numbers of all these types, and for some `constants`.

    Constants take the others' type if it can hold them. Signed integers and uint64 meet in int64.
    """
    dtype = np.dtype(bool)
    for other in dtypes:
        dtype = _promoted(dtype, other)
    for value in constants:
        if dtype.kind == "f":
            break
        if isinstance(value, float) or dtype.kind == "b":
            dtype = _promoted(dtype, Type.of_constant(value).dtype)
        elif not holds(dtype, value):
            signed = np.min_scalar_type(min(value, -1 - value))
            own = np.min_scalar_type(value) if dtype.kind == "u" else signed
            dtype = _promoted(dtype, own if own.kind != "O" else Type.of_constant(value).dtype)
    return dtype


def _promoted(one: DType, other: DType) -> DType:
    common = np.promote_types(one, other)
    return np.dtype(np.int64) if common.kind == "f" not in (one.kind, other.kind) else common
