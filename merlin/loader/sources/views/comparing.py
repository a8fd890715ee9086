"""Compares a column with Python's values exactly, where Arrow would round them or fail."""

import datetime
import decimal
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.fields import numpy_dtype
from merlin.loader.columns.convert import holds
from merlin.loader.expressions.literals import on_clocks_of
from merlin.loader.program.logic import COMPARISONS


def compare(array: pa.Array | pa.ChunkedArray, operator: str, value: Any) -> pa.Array:
    if pa.types.is_integer(array.type) and isinstance(value, int | float):
        # Arrow would bring both to a common type, and fail on the ids that do not fit it.
        if math.isfinite(value) and operator not in ("==", "!="):
            value = math.ceil(value) if operator in ("<", ">=") else math.floor(value)
        if not holds(numpy_dtype(array.type), value):
            passes = pc.call_function(COMPARISONS[operator], [0.0, float(value)]).as_py()
            return pc.and_(array.is_valid(), passes)
        value = pa.scalar(int(value), array.type)
    return pc.call_function(COMPARISONS[operator], [array, value])


def members_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    adapted = [adapt(value, kind) for value in values]
    if pa.types.is_integer(kind):
        numbers = [one for one in adapted if isinstance(one, int | float)]
        others = [one for one in adapted if not isinstance(one, int | float)]
        adapted = [int(one) for one in numbers if holds(numpy_dtype(kind), one)] + others
    elif pa.types.is_floating(kind) and 0 in adapted:
        adapted += [0.0, -0.0]  # Arrow looks members up by their bits.
    plain = [one.as_py() if isinstance(one, pa.Scalar) else one for one in adapted]
    members = pa.array(plain, kind)
    if pa.types.is_temporal(kind):
        return members.filter(pa.array(map(_is_uncut, members.to_pylist(), plain), pa.bool_()))
    return members


def _is_uncut(held: Any, given: Any) -> bool:
    """Arrow cuts a time that is finer than the column's unit, though no row equals it."""
    if isinstance(given, datetime.datetime) and not isinstance(held, datetime.datetime):
        held = datetime.datetime.combine(held, datetime.time(), given.tzinfo)
    return given is None or bool(held <= given <= held)  # Unlike ==, it refuses mixed time zones.


def adapt(value: Any, kind: pa.DataType) -> Any:
    """Times may be given as text or as the integers that batches hold, and the reverse."""
    if isinstance(value, decimal.Decimal):
        return int(value) if value == int(value) else float(value)
    if pa.types.is_floating(kind) and isinstance(value, int | float):
        with np.errstate(over="ignore"):  # So that 0.1 equals the float32 that stands for it.
            return float(np.float32(value)) if kind == pa.float32() else float(value)
    if not pa.types.is_temporal(kind):
        return value
    if isinstance(value, int):
        return pa.scalar(value, kind)
    if isinstance(value, str):
        parse = datetime.date if pa.types.is_date(kind) else datetime.datetime
        try:
            value = parse.fromisoformat(value)
        except ValueError as error:
            raise TypeError(error) from None
    return on_clocks_of(value, kind)
