"""Parquet's own numbers, and what the decoder keeps of its page headers and footers."""

import numpy as np

from merlin.loader.kernels.machine import record_type
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet.codecs import zstd
from merlin.loader.kernels.parquet.thrift import (
    BINARY,
    BOOL,
    FORBIDDEN,
    I32,
    I64,
    LIST_OF,
    STRUCT,
    Keep,
    read_records,
    rules_for,
)

TYPES = {"BOOLEAN": 0, "INT32": 1, "INT64": 2, "FLOAT": 4, "DOUBLE": 5}
TYPES |= {"BYTE_ARRAY": 6, "FIXED_LEN_BYTE_ARRAY": 7}
BOOLEAN, TEXT = TYPES["BOOLEAN"], TYPES["BYTE_ARRAY"]
UNCOMPRESSED, SNAPPY, ZSTD = 0, 1, 6
PLAIN, PLAIN_DICTIONARY, RLE, _BIT_PACKED, RLE_DICTIONARY = 0, 2, 3, 4, 8
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3

# Old writers list BIT_PACKED for levels that they do not write.
_ENCODINGS = sum(1 << one for one in (PLAIN, PLAIN_DICTIONARY, RLE, _BIT_PACKED, RLE_DICTIONARY))
# The decoder's buffers are sized by what a footer claims, so there is a limit to what it may claim.
_MAX_CHUNK_BYTES = 2**28
_MAX_CHUNK_LEVELS = 2**26

PAGE = record_type(
    *("type", "size", "stored_size", "checksum"),
    *("entries", "dictionary_encoding"),
    *("levels", "encoding", "definition_encoding", "repetition_encoding"),
    *(
        "v2_levels",
        "nulls",
        "rows",
        "v2_encoding",
        "definition_bytes",
        "repetition_bytes",
        "is_compressed",
    ),
)
"""A page's header. There is one *level* for each value, null, and null or empty list."""

_DICTIONARY_HEADER = {1: Keep(I32, "entries"), 2: Keep(I32, "dictionary_encoding")}
_DATA_HEADER = {
    1: Keep(I32, "levels"),
    2: Keep(I32, "encoding"),
    3: Keep(I32, "definition_encoding"),
    4: Keep(I32, "repetition_encoding"),
}
_DATA_HEADER_V2 = {
    1: Keep(I32, "v2_levels"),
    2: Keep(I32, "nulls"),
    3: Keep(I32, "rows"),
    4: Keep(I32, "v2_encoding"),
    5: Keep(I32, "definition_bytes"),
    6: Keep(I32, "repetition_bytes"),
    7: Keep(BOOL, "is_compressed"),
}
PAGE_RULES = rules_for(
    PAGE,
    {
        1: Keep(I32, "type"),
        2: Keep(I32, "size"),
        3: Keep(I32, "stored_size"),
        4: Keep(I32, "checksum"),
        5: Keep(STRUCT, fields=_DATA_HEADER),
        7: Keep(STRUCT, fields=_DICTIONARY_HEADER),
        8: Keep(STRUCT, fields=_DATA_HEADER_V2),
    },
)

CHUNK = record_type("start", "stored_size", "size", "levels", "codec", "type")
"""One column of one row group. It is all zeros if the decoder cannot read it."""

_STORED_CHUNK = record_type(*CHUNK.names or (), "dictionary_start", "encodings", "following")
_CHUNK_METADATA = {
    1: Keep(I32, "type"),
    2: Keep(LIST_OF + I32, "encodings"),
    4: Keep(I32, "codec"),
    5: Keep(I64, "levels"),
    6: Keep(I64, "size"),
    7: Keep(I64, "stored_size"),
    9: Keep(I64, "start"),
    11: Keep(I64, "dictionary_start"),
}
_ENCRYPTION = {8: Keep(FORBIDDEN)}
_COLUMN_CHUNK = {3: Keep(STRUCT, fields=_CHUNK_METADATA), **_ENCRYPTION}
_ROW_GROUP = {1: Keep(LIST_OF + STRUCT, "following", _COLUMN_CHUNK)}
_FOOTER_RULES = rules_for(
    _STORED_CHUNK, {4: Keep(LIST_OF + STRUCT, fields=_ROW_GROUP), **_ENCRYPTION}
)

# Old writers have only the first two, which later ones repeat for some types.
_EXTREMES = record_type("old_most", "old_least", "most", "least", "following")
_STATISTICS = {
    1: Keep(BINARY, "old_most"),
    2: Keep(BINARY, "old_least"),
    5: Keep(BINARY, "most"),
    6: Keep(BINARY, "least"),
}
_CHUNK_STATISTICS = {3: Keep(STRUCT, fields={12: Keep(STRUCT, fields=_STATISTICS)})}
_GROUP_STATISTICS = {1: Keep(LIST_OF + STRUCT, "following", _CHUNK_STATISTICS)}
_EXTREMES_RULES = rules_for(_EXTREMES, {4: Keep(LIST_OF + STRUCT, fields=_GROUP_STATISTICS)})


def read_extremes(footer: bytes, chunks: int) -> HostArray:
    """Checksums of the least and the greatest value of each of a footer's `chunks`, as stored."""
    found = read_records(footer, _EXTREMES_RULES, _EXTREMES, chunks)
    found = np.empty(0, _EXTREMES) if found is None else found
    new, old = (np.append(found[f"{age}least"], found[f"{age}most"]) for age in ("", "old_"))
    return np.where(new < 0, old, new)


def read_chunks(footer: bytes, groups: int, columns: int, file_size: int) -> HostArray:
    """A `CHUNK` for each row group and column of a footer."""
    chunks = np.zeros((groups, columns), CHUNK)
    stored = read_records(footer, _FOOTER_RULES, _STORED_CHUNK, chunks.size)
    if stored is None:
        return chunks
    stored = stored.reshape(chunks.shape)
    if (stored["following"] != np.arange(columns)[::-1]).any():  # A group lacks some columns.
        return chunks
    start, dictionary, codec = stored["start"], stored["dictionary_start"], stored["codec"]
    np.copyto(start, dictionary, where=(dictionary > 0) & (dictionary < start))
    readable = (codec == UNCOMPRESSED) | (codec == SNAPPY)
    if (codec == ZSTD).any() and zstd().decompress:
        readable |= codec == ZSTD
    readable &= stored["encodings"] & ~_ENCODINGS == 0
    for name, most in {
        "start": file_size - stored["stored_size"],
        "stored_size": _MAX_CHUNK_BYTES,
        "size": _MAX_CHUNK_BYTES,
        "levels": _MAX_CHUNK_LEVELS,
    }.items():
        readable &= (stored[name] > 0) & (stored[name] <= most)
    np.copyto(chunks, stored[list(CHUNK.names or ())], where=readable)
    return chunks
