"""The constants that an expression can hold, and their form in JSON."""

import datetime
import decimal
import math
from typing import Any

import numpy as np
import pyarrow as pa

TIMES = datetime.date, datetime.time, datetime.timedelta
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


def plain_value(value: Any) -> Any:
    """Python's own value for a scalar of NumPy or Arrow."""
    if isinstance(value, np.datetime64 | np.timedelta64) and value.dtype != "M8[D]":
        unit = "ns" if np.datetime_data(value.dtype)[0] == "ns" else "us"
        return pa.scalar(value.astype(f"{value.dtype.char}8[{unit}]")).as_py()
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return value.item() if isinstance(value, np.generic) else value


def literal(value: Any) -> Any:
    """`value` in the one form in which a term holds it."""
    value = plain_value(value)
    if isinstance(value, decimal.Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, TIMES):
        return None if value != value else from_json(to_json(value))  # pandas' NaT is a null.
    if value is None or isinstance(value, bool | bytes):
        return value
    if isinstance(value, str):  # An enum's member stands for its value.
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(
        "A constant in an expression is a number, a boolean, a string, bytes, a date, a time, a "
        f"timedelta or None, got {value!r}."
    )


def nanoseconds(time: datetime.date | datetime.time | datetime.timedelta) -> int:
    """Since 1970 or since midnight. A time without a zone is counted as if it were in UTC."""
    if isinstance(time, datetime.timedelta):
        whole = (time.days * 86400 + time.seconds) * 10**6 + time.microseconds
        return whole * 1000 + int(getattr(time, "nanoseconds", 0))
    if not isinstance(time, datetime.date):
        return nanoseconds(datetime.datetime.combine(_EPOCH, time))
    if not isinstance(time, datetime.datetime):
        return nanoseconds(time - _EPOCH.date())
    clock = datetime.datetime.combine(time.date(), time.time()) - _EPOCH
    offset = time.utcoffset() or datetime.timedelta()
    return nanoseconds(clock - offset) + int(getattr(time, "nanosecond", 0))


def on_clocks_of(value: Any, kind: pa.DataType) -> Any:
    """A date, or a time without a zone, as the moment that it is for a column of this type."""
    if pa.types.is_timestamp(kind) and type(value) is datetime.date:
        value = datetime.datetime.combine(value, datetime.time())
    if getattr(kind, "tz", None) and isinstance(value, datetime.datetime) and not value.tzinfo:
        zone = pa.lib.string_to_tzinfo(kind.tz)
        # Given to `replace`, one of pytz's zones would have its offset of the 19th century.
        value = zone.localize(value) if hasattr(zone, "localize") else value.replace(tzinfo=zone)
    return value


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(to_json, value))
    if isinstance(value, datetime.datetime):
        return {"instant" if value.tzinfo else "datetime": nanoseconds(value)}
    for kind in TIMES:
        if isinstance(value, kind):
            return {kind.__name__: nanoseconds(value)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    is_special = isinstance(value, float) and not math.isfinite(value)
    return {"float": repr(value)} if is_special else value


def from_json(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return tuple(map(from_json, stored)) if isinstance(stored, list) else stored
    ((kind, held),) = stored.items()
    if kind in ("bytes", "float"):
        return bytes.fromhex(held) if kind == "bytes" else float(held)
    if held % 1000:  # Only pandas has such times, and Arrow knows how to ask it.
        zone = "UTC" if kind == "instant" else None
        exact = pa.duration("ns") if kind == "timedelta" else pa.timestamp("ns", zone)
        return pa.scalar(held, exact).as_py()
    span = held // 1000 * _MICROSECOND
    if kind == "timedelta":
        return span
    time = _EPOCH + span
    instant = time.replace(tzinfo=datetime.UTC)
    return {"datetime": time, "instant": instant, "date": time.date(), "time": time.time()}[kind]
