"""Times that are written as text, in ISO 8601 or a `strptime` format, and their zones."""

import datetime
import re

import pyarrow as pa
import pyarrow.compute as pc

_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}.*)?")
FORMATS = (
    'like {"t": "%m/%d/%Y %H:%M"}, with the codes %Y %y %m %b %B %d %a %A %H %I %p %M %S.%f %z'
)
_FRACTION = r"^(?P<before>.*\d\d)[.,](?P<digits>\d{1,6})(?P<after>(?:[^\d.,][^.]*)?)$"


def is_iso_time(value: object) -> bool:
    """Whether this is the text of a whole date, with or without a time of day."""
    try:
        is_like = isinstance(value, str) and _ISO.fullmatch(value)
        return bool(is_like and datetime.datetime.fromisoformat(str(value)))
    except ValueError:
        return False


def are_iso_times(values: pa.Array) -> bool:
    is_string = values.type == pa.large_string()
    return is_string and all(map(is_iso_time, values.drop_null().unique().to_pylist()))


def parse_times(texts: pa.Array | pa.ChunkedArray, has_zone: bool) -> pa.Array | pa.ChunkedArray:
    """Instants if `has_zone`. Otherwise times on a clock, which for text in UTC is that one."""
    texts = pc.replace_substring_regex(texts.cast(pa.large_string()), r"(\.[0-9]{6})000", r"\1")
    if not has_zone:
        texts = pc.replace_substring_regex(texts, r"(Z|\+00(:?00)?)$", "")
    is_finer = pc.any(pc.match_substring_regex(texts, r"\.[0-9]{7}")).as_py()
    try:
        return texts.cast(pa.timestamp("ns" if is_finer else "us", "UTC" if has_zone else None))
    except pa.ArrowInvalid as error:
        example = re.search(r"'.*?'", str(error))
        raise ValueError(
            f"{example[0] if example else 'its text'} is not an ISO date or time "
            f"{'with' if has_zone else 'without'} a zone"
        ) from None


def is_time_format(format: object) -> bool:
    """Other codes are read differently by C and by Python. %Z, for one, would be passed over."""
    pattern = r"(?=.*%)(?:[^%]|%S[.,]%f|%[YymbBdaAHIpMSz%])+"
    return isinstance(format, str) and re.fullmatch(pattern, format) is not None


def time_type(format: str) -> pa.DataType:
    return pa.timestamp("us", "UTC" if re.search(r"%z|(UTC|GMT|Z)$", format) else None)


def times_in_format(cells: pa.Array, format: str) -> pa.Array:
    """The times, and null for each cell that is not one in `format`."""
    micros = None
    if "%f" in format:  # Arrow reads whole seconds. Writers leave out a fraction of zero.
        digits = pc.struct_field(pc.extract_regex(cells, _FRACTION), "digits").fill_null("")
        micros = pc.ascii_rpad(digits, 6, "0").cast(pa.int64()).cast(pa.duration("us"))
        cells = pc.replace_substring_regex(cells, _FRACTION, r"\1\3")
        format = re.sub(".%f", "", format)
    times = pc.strptime(cells, format, "us", error_is_null=True).cast(time_type(format))
    # Arrow takes 30 February for a day in March, and 110 for the year 0110.
    is_early = pc.less_equal(pc.day(pc.add(times, datetime.timedelta(days=1))), 5)
    may_overflow = pc.and_(is_early, pc.match_substring_regex(cells, "29|3[01]"))
    doubtful = pc.unique(cells.filter(pc.or_(may_overflow, pc.less(pc.year(times), 1000))))
    if impossible := [cell for cell in doubtful.to_pylist() if not _exists(cell, format)]:
        times = pc.if_else(pc.is_in(cells, pa.array(impossible)), None, times)
    return times if micros is None else pc.add(times, micros)


def spells_time(integers: pa.Array, format: str) -> bool:
    """Whether the integers are times as a `format` such as %Y%m%d writes them."""
    example = datetime.datetime(2000, 1, 1).strftime(format)
    lengths = pc.binary_length(integers.cast(pa.string()))
    return example.isdigit() and bool(pc.all(pc.equal(lengths, len(example))).as_py())


def _exists(cell: str, format: str) -> bool:
    try:
        datetime.datetime.strptime(cell, format)
    except ValueError:
        return False
    return True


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
