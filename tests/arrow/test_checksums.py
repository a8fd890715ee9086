"""Loader states hold these checksums, so each type's bytes are spelled out here."""

import datetime as dt
import math
import struct
import zlib
from decimal import Decimal

import pyarrow as pa
import pytest

from merlin.loader.arrow.checksums import checksum

DAY = dt.datetime(1970, 1, 2)
CASES = {
    "integers": (pa.array([1, None, -2], pa.int8()), struct.pack("<2q", 1, -2)),
    "booleans": (pa.array([True, False]), struct.pack("<2q", 1, 0)),
    "floats": (pa.array([0.5, math.nan, None], pa.float32()), struct.pack("<d", 0.5)),
    "text": (pa.array(["é", None, ""]), "é\0\0".encode()),
    "categories": (pa.array(["b", "a", "b"]).dictionary_encode(), b"b\0a\0b\0"),
    "decimals": (pa.array([Decimal("1.50")]), b"1.50\0"),
    "seconds": (pa.array([DAY], pa.timestamp("s")), struct.pack("<q", 86_400)),
    "nanoseconds": (pa.array([DAY], pa.timestamp("ns")), struct.pack("<q", 86_400)),
    "dates": (pa.array([DAY.date()]), struct.pack("<q", 1)),
    "lists": (pa.array([[1], None, [2, 3]]), struct.pack("<3q", 1, 2, 3)),
}


@pytest.mark.parametrize(("values", "stored"), CASES.values(), ids=CASES)
def test_a_checksum_is_of_the_name_and_the_plain_values(values, stored):
    assert checksum(pa.table({"name": values})) == zlib.crc32(b"name" + stored)
