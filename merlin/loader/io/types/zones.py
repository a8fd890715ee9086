"""Between moments and what the clocks of a time zone show."""

import re

import pyarrow as pa
import pyarrow.compute as pc


def in_zone(times: pa.Array, zone: str) -> pa.Array:
    """The moments at which the clocks of `zone` show `times`: dates, or times without a zone."""
    times = times.cast(pa.timestamp(getattr(times.type, "unit", "s")))
    if (offset := _fixed_offset(zone)) is not None:
        return pc.subtract(times, offset).cast(pa.timestamp(times.type.unit, zone))
    try:
        return pc.assume_timezone(times, zone)
    except pa.ArrowInvalid as error:  # The clocks were changed, and showed it twice or never.
        raise ValueError(f"{error}. Give the times a zone.") from None


def on_clocks(moments: pa.Array, zone: str) -> pa.Array:
    """What the clocks of `zone` show at `moments`, which are in UTC."""
    if (offset := _fixed_offset(zone)) is not None:
        return pc.add(moments, offset)
    return pc.local_timestamp(moments.cast(pa.timestamp(moments.type.unit, zone)))


def _fixed_offset(zone: str) -> pa.Scalar | None:
    """Older releases of Arrow store a zone such as "+02:00", but cannot compute with it."""
    if not (found := re.fullmatch(r"([-+])(\d\d):?(\d\d)", "+00:00" if zone == "UTC" else zone)):
        return None
    seconds = 3600 * int(found[2]) + 60 * int(found[3])
    return pa.scalar(-seconds if found[1] == "-" else seconds, pa.duration("s"))
