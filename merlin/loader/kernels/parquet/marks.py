"""Finds the pages at which the reading of a chunk can begin, from their headers."""

import ctypes
import os
from contextlib import suppress

import numpy as np

from merlin.loader.kernels.compiler import inline, is_ready, kernel, stand_in, subroutine, variable
from merlin.loader.kernels.machine import Record, call, load8, record_type
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet import DECLINED
from merlin.loader.kernels.parquet.chunks import decompress
from merlin.loader.kernels.parquet.format import (
    CHUNK,
    DATA_PAGE,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    PAGE,
    PAGE_RULES,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
)
from merlin.loader.kernels.parquet.group import IN_MEMORY, read_bytes, workspace
from merlin.loader.kernels.parquet.pages import count_from, section
from merlin.loader.kernels.parquet.records import WORK
from merlin.loader.kernels.parquet.runs import decode_bytes
from merlin.loader.kernels.parquet.thrift import read_struct, struct_as_dict

MARK = record_type("rows", "levels", "bytes", "coded")
"""A page that begins with a row, or a chunk's end: how much of the chunk lies before it.
`coded` counts the pages that need the dictionary."""

_NO_RECORDS = [np.empty(0, kind) for kind in (CHUNK, MARK, PAGE, WORK)]
_MOST_MARKS = 4096
_MOST_IN_PAGE = 2**26  # Of bytes and of levels, for a page that must be opened.
_PAGE_BYTES = PAGE.itemsize
_HEADER_BYTES = 512  # Only the statistics of long strings make a header longer.
_LONG_HEADER_BYTES = 4096


def can_find_marks() -> bool:
    """False while a stand-in finds them. It finds fewer, so they are not worth keeping."""
    numbers, (chunks, marks, page, work) = np.empty(0, np.int64), _NO_RECORDS
    return is_ready(_find_marks, 0, chunks, numbers, 0, marks, numbers, numbers, page, work)


def find_marks(
    descriptor: int, chunks: HostArray, depths: HostArray, rows: int
) -> tuple[list[HostArray], HostArray]:
    """The `MARK`s of each chunk of a row group, whose columns are lists `depths` deep, and the
    size of each one's dictionary once it is decompressed.

    One whose pages cannot be told apart has only its start and its end. The rows of a list are
    counted by decompressing it, so give a chunk that cannot be decompressed a `size` of 0.
    """
    bounded = chunks.copy()  # Buffers are sized by what a footer claims.
    for name in "stored_size", "levels":
        bounded[name] = chunks[name].clip(0, _MOST_IN_PAGE)
    _memory, work = workspace(bounded, 0)
    marks, ends = np.empty(len(chunks) * (_MOST_MARKS + 1), MARK), np.empty(len(chunks), np.int64)
    sizes = np.zeros(len(chunks), np.int64)
    _find_marks(descriptor, chunks, depths, rows, marks, ends, sizes, np.empty(1, PAGE), work)
    return np.split(marks[: ends[-1]].copy(), ends[:-1]), sizes


@kernel
def _find_marks(
    descriptor: int,
    chunks: HostArray,
    depths: HostArray,
    rows: int,
    marks: HostArray,
    ends: HostArray,
    dictionary_bytes: HostArray,
    pages: HostArray,
    works: HostArray,
) -> None:
    page, work = pages[0], works[0]
    work["header"] = pages.ctypes.data
    if work["zstd_start"]:
        call(work["zstd_start"], (work["zstd_context"], work["zstd_bytes"]))
    count, spacing = 0, rows // _MOST_MARKS + 1
    for number in range(len(chunks)):
        chunk, first = chunks[number], count
        seen = levels = at = coded = next_mark = 0
        while levels < chunk["levels"] and seen <= rows:
            body = _header(descriptor, chunk, at, page, work)
            if body == DECLINED:
                break
            if at == 0 and page["type"] == DICTIONARY_PAGE:
                dictionary_bytes[number] = page["size"] if 0 < page["size"] <= chunk["size"] else 0
            else:
                found, begins_row = _rows(descriptor, chunk, body, depths[number], page, work)
                if found == DECLINED or not (begins_row or levels):
                    break
                if begins_row and next_mark <= seen < rows:
                    _put(marks[count], seen, levels, at, coded)
                    count, next_mark = count + 1, seen + spacing
                seen, levels = seen + found, levels + page["levels"]
                coded += page["encoding"] in (PLAIN_DICTIONARY, RLE_DICTIONARY)
            at = body + page["stored_size"]
        if seen != rows or levels != chunk["levels"]:
            _put(marks[first], variable(0), variable(0), variable(0), variable(0))
            count, at = first + 1, chunk["stored_size"]
        _put(marks[count], rows, chunk["levels"], at, coded)
        ends[number] = count = count + 1


@stand_in(_find_marks)
def _find_marks_in_python(
    descriptor: int,
    chunks: HostArray,
    depths: HostArray,
    rows: int,
    marks: HostArray,
    ends: HostArray,
) -> None:
    """Without those of lists, whose pages would have to be opened, or any dictionary's size."""
    count = 0
    for number, (start, size, _, levels, *_) in enumerate(chunks.tolist()):
        found = [(0, 0, 0, 0), (rows, levels, size, 1)]
        if not depths[number] and levels == rows:
            with suppress(LookupError, TypeError, ValueError, OSError, RecursionError):
                found = _marks_of_values(descriptor, start, size, rows)
        found = [*found[: -1 : len(found) // _MOST_MARKS + 1], found[-1]]
        marks[count : count + len(found)] = found
        ends[number] = count = count + len(found)


def _marks_of_values(
    descriptor: int, start: int, size: int, rows: int
) -> list[tuple[int, int, int, int]]:
    """For a chunk that has one level for each row. It raises at anything odd."""
    found, seen, at, coded = [], 0, 0, 0
    while seen < rows:
        place, count = start + at, min(_LONG_HEADER_BYTES, size - at)
        is_held = descriptor == IN_MEMORY
        stored = ctypes.string_at(place, count) if is_held else os.pread(descriptor, count, place)
        page, header = struct_as_dict(stored, 0)
        if at or page[1] != DICTIONARY_PAGE:
            inner, encoding = {DATA_PAGE: (5, 2), DATA_PAGE_V2: (8, 4)}[page[1]]
            found.append((seen, seen, at, coded))
            seen += page[inner][1]
            coded += page[inner][encoding] in (PLAIN_DICTIONARY, RLE_DICTIONARY)
        at += header + page[3]
        if page[3] < 0 or at > size or seen > rows or (found and seen <= found[-1][0]):
            raise ValueError("The pages do not add up to their chunk.")
    return [*found, (rows, rows, at, coded)]


def count_levels(chunks: HostArray) -> HostArray:
    """Of consecutive data pages in memory, which each of `chunks` describes. 0 if they are odd."""
    _memory, work = workspace(chunks, 0)
    levels = np.zeros(len(chunks), np.int64)
    _count_levels(IN_MEMORY, chunks, levels, np.empty(1, PAGE), work)
    return np.where(levels <= chunks["levels"], levels, 0)


@kernel
def _count_levels(
    descriptor: int, chunks: HostArray, levels: HostArray, pages: HostArray, works: HostArray
) -> None:
    page, work = pages[0], works[0]
    work["header"] = pages.ctypes.data
    for number in range(len(chunks)):
        chunk, at = chunks[number], variable(0)
        while at < chunk["stored_size"]:
            body = _header(descriptor, chunk, at, page, work)
            if body == DECLINED or page["levels"] < 0:
                levels[number] = 0
                break
            levels[number], at = levels[number] + page["levels"], body + page["stored_size"]


@stand_in(_count_levels)
def _decline(levels: HostArray) -> None:
    levels[:] = 0


@inline
def _put(mark: Record, rows: int, levels: int, size: int, coded: int) -> None:
    mark["rows"], mark["levels"], mark["bytes"], mark["coded"] = rows, levels, size, coded


@subroutine
def _header(descriptor: int, chunk: Record, at: int, page: Record, work: Record) -> int:
    """Read the header that is `at` bytes into the chunk, and say how far into it the body is."""
    rules, stored = np.int64(PAGE_RULES.ctypes.data).item(), work["stored"]
    left, size, body = chunk["stored_size"] - at, 0, DECLINED
    while body == DECLINED and size < min(left, _MOST_IN_PAGE):
        size = min(max(16 * size, _HEADER_BYTES), left, _MOST_IN_PAGE)
        if read_bytes(descriptor, chunk["start"] + at, size, stored, work) != size:
            return DECLINED
        end = stored + size
        body = read_struct(stored, end, rules, work["header"], variable(_PAGE_BYTES), variable(1))
    if body == DECLINED or not 0 <= page["stored_size"] <= left - (body - stored):
        return DECLINED
    if page["type"] == DATA_PAGE_V2:
        page["levels"], page["encoding"] = page["v2_levels"], page["v2_encoding"]
    header: int = body - stored
    return at + header


@subroutine
def _rows(
    descriptor: int, chunk: Record, body: int, depth: int, page: Record, work: Record
) -> tuple[int, bool]:
    """How many rows begin in a data page, and whether it begins with one."""
    count, is_first_kind = page["levels"], page["type"] == DATA_PAGE
    if not (is_first_kind or page["type"] == DATA_PAGE_V2) or not 0 <= count <= chunk["levels"]:
        return DECLINED, False
    if depth == 0 or count == 0:
        return count, True
    size = page["stored_size"] if is_first_kind else page["repetition_bytes"]
    if depth > 3 or not 0 <= size <= page["stored_size"] or max(size, count) > _MOST_IN_PAGE:
        return DECLINED, False
    at, end = work["stored"], work["stored"] + size
    if read_bytes(descriptor, chunk["start"] + body, size, at, work) != size:
        return DECLINED, False
    if is_first_kind:  # Its levels are compressed along with its values.
        if not 0 < page["size"] <= chunk["size"]:
            return DECLINED, False
        data = decompress(chunk["codec"], at, end, work["pages"], page["size"], work)
        if data == DECLINED:
            return DECLINED, False
        at, end = section(data, data + page["size"], True, page["repetition_encoding"])
        if end > data + page["size"]:
            return DECLINED, False
    if not decode_bytes(at, end, 1 + (depth > 1), count, work["levels"]):
        return DECLINED, False
    return count - count_from(work["levels"], count, variable(1)), load8(work["levels"]) == 0
