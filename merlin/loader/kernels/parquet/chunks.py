"""Walks through the pages of one column chunk: checks and decompresses each, and hands it on."""

import numpy as np

from merlin.loader.kernels.compiler import copy, inline, subroutine, variable
from merlin.loader.kernels.machine import (
    Record,
    call,
)
from merlin.loader.kernels.parquet import DECLINED
from merlin.loader.kernels.parquet.codecs import crc32, snappy
from merlin.loader.kernels.parquet.format import (
    BOOLEAN,
    DATA_PAGE,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    PAGE,
    PAGE_RULES,
    PLAIN,
    PLAIN_DICTIONARY,
    SNAPPY,
    TEXT,
    UNCOMPRESSED,
)
from merlin.loader.kernels.parquet.pages import decode_page
from merlin.loader.kernels.parquet.text import add_entries
from merlin.loader.kernels.parquet.thrift import MISSING, read_struct

_PAGE_BYTES = PAGE.itemsize


@subroutine
def decode_chunk(
    at: int, chunk: Record, column: Record, rows: int, page: Record, work: Record
) -> bool:
    """Append the chunk whose bytes are at `at` to `column`, which must then have `rows` rows."""
    rules = np.int64(PAGE_RULES.ctypes.data).item()
    end, left = at + chunk["stored_size"], chunk["levels"]
    free, room = work["pages"], chunk["size"]
    work["first_row"], work["entries"] = column["rows"], column["entries"]
    work["dictionary"] = column["dictionary"] if column["entries"] else 0
    if not _open_dictionary(column["dictionary_bytes"], column, work):
        return False
    while left:
        body = read_struct(at, end, rules, work["header"], variable(_PAGE_BYTES), variable(1))
        size, stored_size = page["size"], page["stored_size"]
        if body == DECLINED or not (0 <= stored_size <= end - body and 0 <= size <= room):
            return False
        at = body + stored_size
        if page["checksum"] != MISSING and crc32(body, at) != page["checksum"] & 0xFFFFFFFF:
            return False

        codec, level_bytes = chunk["codec"], 0
        if page["type"] == DATA_PAGE_V2:  # Its levels are never compressed.
            repetitions, definitions = page["repetition_bytes"], page["definition_bytes"]
            if min(repetitions, definitions, page["nulls"], page["rows"]) < 0:
                return False
            level_bytes = repetitions + definitions
            if level_bytes > min(size, stored_size):
                return False
            codec = UNCOMPRESSED if page["is_compressed"] == 0 else codec
            page["levels"], page["encoding"] = page["v2_levels"], page["v2_encoding"]
        data = decompress(codec, body + level_bytes, at, free, size - level_bytes, work)
        if data == DECLINED:
            return False

        if page["type"] == DICTIONARY_PAGE:
            is_first = left == chunk["levels"] and not work["dictionary"]
            is_plain = page["dictionary_encoding"] in (PLAIN, PLAIN_DICTIONARY)
            fits = 0 <= page["entries"] <= size // column["stored_width"]
            if not (is_first and is_plain and fits) or column["type"] == BOOLEAN:
                return False
            work["dictionary"], work["entries"] = data, page["entries"]
            free, room = free + size, room - size
            if not _open_dictionary(size, column, work):
                return False
            if column["dictionary"] and size == column["dictionary_bytes"]:
                copy(column["dictionary"], data, size)
                column["entries"] = page["entries"]
        elif page["type"] == DATA_PAGE or page["type"] == DATA_PAGE_V2:
            if page["levels"] == 0:
                continue
            if not 0 < page["levels"] <= left:
                return False
            if not decode_page(body, data, data + size - level_bytes, page, column, rows, work):
                return False
            left -= page["levels"]
        else:
            return False
    return bool(column["rows"] == rows)


@inline
def _open_dictionary(size: int, column: Record, work: Record) -> bool:
    """One of strings is looked up for the numbers of its entries."""
    if column["type"] != TEXT:
        return True
    at, numbers = work["dictionary"], work["text_numbers"]
    work["dictionary"] = numbers if at else 0
    return add_entries(at, at + size, work["entries"], variable(0), numbers, work)


@inline
def decompress(codec: int, at: int, end: int, out: int, size: int, work: Record) -> int:
    """Where the `size` bytes are that `at:end` stands for."""
    if codec == UNCOMPRESSED or at == end:
        return at if end - at == size else DECLINED
    if codec == SNAPPY:
        return snappy(at, end, out, size)
    written = call(work["zstd_decompress"], (work["zstd_context"], out, size, at, end - at))
    return out if written == size else DECLINED
