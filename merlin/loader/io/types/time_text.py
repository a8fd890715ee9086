"""Times that are written in a form other than ISO's."""

import datetime
import re

import pyarrow as pa
import pyarrow.compute as pc

FORMATS = (
    'like {"t": "%m/%d/%Y %H:%M"}, with the codes %Y %y %m %b %B %d %a %A %H %I %p %M %S.%f %z'
)
_FRACTION = r"^(?P<before>.*\d\d)[.,](?P<digits>\d{1,6})(?P<after>(?:[^\d.,][^.]*)?)$"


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
