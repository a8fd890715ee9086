"""Text that stands for dates and times in ISO 8601, as the names of folders often do."""

import datetime
import re

import pyarrow as pa
import pyarrow.compute as pc

_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}.*)?")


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
