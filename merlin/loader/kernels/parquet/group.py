"""Reads, decodes and scatters all the columns of some row groups in one call."""

import ctypes
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from merlin.loader.kernels.compiler import copy, inline, kernel, stand_in, variable
from merlin.loader.kernels.machine import Record, call
from merlin.loader.kernels.memory import ALIGNMENT, HostArray
from merlin.loader.kernels.parquet import DECLINED, PADDING
from merlin.loader.kernels.parquet.chunks import decode_chunk
from merlin.loader.kernels.parquet.codecs import Zstd, zstd
from merlin.loader.kernels.parquet.format import PAGE, TEXT, ZSTD
from merlin.loader.kernels.parquet.pages import close_lists
from merlin.loader.kernels.parquet.records import WORK
from merlin.loader.kernels.parquet.text import SIZE_BYTES, close_pool, open_pool
from merlin.loader.kernels.scatter import check_bounds, find_moves, room_for_moves, scatter_column

READS_FILES = hasattr(os, "pread")
IN_MEMORY = -1
"""In place of a file descriptor: the `start` of each chunk is an address."""

_READ = ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value if READS_FILES else 0
_READ_BYTES = 2**17  # Small chunks that lie together are read together, up to this much.
_GAP = 2**12


class Destination(NamedTuple):
    """Where a group's columns go: `buffer[places] = column[rows]`, with uint32 indices."""

    addresses: HostArray  # Of a buffer of `size` rows for each column.
    size: int
    rows: HostArray
    places: HostArray


_NOWHERE = Destination(np.empty(0, np.int64), 0, np.empty(0, np.uint32), np.empty(0, np.uint32))


def reserve(sizes: HostArray) -> tuple[pa.Buffer, HostArray]:
    """One allocation with room for buffers of `sizes` and their padding, and their addresses."""
    sizes = (sizes + (PADDING + ALIGNMENT - 1)) & -ALIGNMENT
    ends = sizes.cumsum()
    memory = pa.allocate_buffer(ends[-1])
    return memory, ends - sizes + memory.address


def workspace(chunks: HostArray, values: int) -> tuple[pa.Buffer, HostArray]:
    """A `WORK` for any of `chunks` and a column of so many `values`, and the memory to hold."""
    library = zstd() if (chunks["codec"] == ZSTD).any() else Zstd()
    levels = chunks["levels"].max()
    # Those of a dictionary and of one page. Either may be as large as the chunk claims to be.
    entries = 2 * (chunks["size"] * (chunks["type"] == TEXT)).max() // SIZE_BYTES + 1
    sizes = {
        "stored": max(chunks["stored_size"].max(), _READ_BYTES),
        "pages": chunks["size"].max(),
        "levels": levels,
        "existing": 8 * levels * (values > 0),
        "values": 8 * values,
        "text_entries": 8 * entries,
        "text_numbers": 4 * entries,
        "zstd_context": library.context_bytes,
    }
    memory, buffers = reserve(np.array([*sizes.values()], np.int64))
    return memory, np.array([(*buffers, *library, _READ, _READ_BYTES, entries, 0, 0, 0, 0)], WORK)


def decode_groups(
    descriptor: int,
    chunks: HostArray,
    group_rows: Sequence[int],
    columns: HostArray,
    destination: Destination | None,
) -> None:
    """Decode `chunks[group, column]` as if the groups were one, and fill in each `COLUMN`."""
    _, target_rows, rows, places = destination or _NOWHERE
    most_rows = sum(group_rows) + (columns["before"] + columns["after"]).max()
    _memory, work = workspace(chunks, min(most_rows, len(chunks) * chunks["levels"].max()))
    scatter = rows, places, target_rows, room_for_moves(rows, places)
    firsts = np.cumsum([0, *group_rows], dtype=np.int64)
    _decode_groups(descriptor, chunks, firsts, columns, *scatter, np.empty(1, PAGE), work)


@kernel
def _decode_groups(
    descriptor: int,
    chunks: HostArray,
    firsts: HostArray,
    columns: HostArray,
    rows: HostArray,
    places: HostArray,
    target_rows: int,
    moves: HostArray,
    pages: HostArray,
    works: HostArray,
) -> None:
    page, work = pages[0], works[0]
    work["header"] = pages.ctypes.data
    check_bounds(rows, places, firsts[-1], target_rows)
    counts = find_moves(places, moves, work["values"], variable(0))
    if work["zstd_start"]:
        call(work["zstd_start"], (work["zstd_context"], work["zstd_bytes"]))
    first = last = 0  # The bytes of the file that `work["stored"]` holds.
    for number in range(len(columns)):
        column, is_sound = columns[number], True
        if column["target"]:
            column["values"] = work["values"]
        if column["type"] == TEXT:
            open_pool(column)
        for group in range(len(chunks)):
            chunk = chunks[group, number]
            start, stop = chunk["start"], chunk["start"] + chunk["stored_size"]
            is_sound = is_sound and start < stop and chunk["type"] == column["type"]
            if is_sound and column["gap"]:
                head, stored = column["head"], work["stored"]
                rest = start + head + column["gap"]
                size = read_bytes(descriptor, start, head, stored, work)
                size += read_bytes(descriptor, rest, stop - start - head, stored + head, work)
                first, last, start, stop = 0, size, 0, stop - start
            elif is_sound and not first <= start < stop <= last:
                first, last = start, start + _read(descriptor, chunks, group, number, work)
            at = work["stored"] + start - first
            is_sound = is_sound and stop <= last
            total = column["before"] + firsts[group + 1] + column["after"]
            is_sound = is_sound and decode_chunk(at, chunk, column, total, page, work)
            last = 0 if column["gap"] else last  # Those bytes do not lie together in the file.
        if not (is_sound and close_lists(column)):
            column["items"] = DECLINED
        elif column["type"] == TEXT:
            close_pool(column)
        elif column["target"]:
            target, width = column["target"], column["width"]
            values = column["values"] + column["before"] * width
            scatter_column(target, values, width, rows, places, moves, counts, values, variable(0))


@stand_in(_decode_groups)
def _decline(columns: HostArray) -> None:
    columns["items"] = DECLINED


@inline
def _read(descriptor: int, chunks: HostArray, group: int, number: int, work: Record) -> int:
    """Read a chunk, and any small ones that follow it closely. Return how many bytes came."""
    start: int = chunks[group, number]["start"]
    stop: int = start + chunks[group, number]["stored_size"]
    for later in range(number + 1, 0 if descriptor == IN_MEMORY else chunks.shape[1]):
        begins, size = chunks[group, later]["start"], chunks[group, later]["stored_size"]
        if not stop <= begins <= stop + _GAP or begins + size - start > work["read_bytes"]:
            break
        stop = begins + size
    return read_bytes(descriptor, start, stop - start, work["stored"], work)


@inline
def read_bytes(descriptor: int, start: int, size: int, out: int, work: Record) -> int:
    """Return how many came. Those in memory are copied too, for the sake of the padding."""
    if descriptor == IN_MEMORY:
        copy(out, start, size)
        return size
    return call(work["read"], (descriptor, out, size, start))
