"""Finds the pages that hold some rows of a row group, so that the others need not be read."""

import io
import math
import os
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.arrow.flatten import flat_table
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet.format import UNCOMPRESSED
from merlin.loader.kernels.parquet.group import IN_MEMORY, READS_FILES
from merlin.loader.kernels.parquet.marks import can_find_marks, find_marks
from merlin.loader.kernels.parquet.offsets import find_indexes, read_marks
from merlin.loader.sources.parquet.fetching import MOST_HELD, STREAM_BUFFER, fetch, worth_holding
from merlin.loader.sources.parquet.footers import ColumnMap, Footers, chunk_range
from merlin.loader.sources.parquet.handles import open_reader
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import ByteRange

_LEAST_BATCH_ROWS = 1024


class Pages(NamedTuple):
    """Consecutive pages of some chunks. Each field has a number for each chunk."""

    origin: HostArray  # Where the chunk starts in the file.
    head: HostArray  # The size of its dictionary, which comes first, or 0 if these need none.
    start: HostArray  # Where the pages are in the file.
    stop: HostArray
    levels: HostArray  # Known only for a file that is read in place.
    first_row: HostArray
    stop_row: HostArray
    dictionary_bytes: HostArray  # Once it is decompressed, or 0 if that is not known.

    def ranges(self) -> list[ByteRange]:
        """What must be read: all the dictionaries, and then all the pages."""
        starts = np.append(self.origin, self.start).tolist()
        return list(
            zip(starts, np.append(self.origin + self.head, self.stop).tolist(), strict=True)
        )


class _Index:
    """The `MARK`s of some chunks of a row group of `rows`, which start at `origins` in the file."""

    def __init__(
        self, origins: HostArray, rows: int, marks: Sequence[HostArray], dictionary_bytes: HostArray
    ) -> None:
        self._origins, self._marks = origins, np.concatenate(marks)
        # The rows count on from chunk to chunk, so that one search serves them all.
        self._bases = np.arange(len(marks)) * (rows + 1)
        self._keys = self._marks["rows"] + self._bases.repeat(list(map(len, marks)))
        self._heads = self._marks["bytes"][self._keys.searchsorted(self._bases)]
        self._dictionary_bytes = dictionary_bytes

    def pages(self, start: int | HostArray, stop: int) -> Pages:
        keys, marks, origins = self._keys, self._marks, self._origins
        first = marks[keys.searchsorted(self._bases + start, "right") - 1]
        end = marks[keys.searchsorted(self._bases + stop)]
        head = self._heads * (end["coded"] > first["coded"])
        place = origins + first["bytes"], origins + end["bytes"]
        levels = end["levels"] - first["levels"]
        return Pages(
            origins, head, *place, levels, first["rows"], end["rows"], self._dictionary_bytes
        )


class Skipper:
    """Reads parts of the row groups of one file. It keeps an index of each that it has touched."""

    def __init__(
        self, file: File, footers: Footers, columns: ColumnMap, group_rows: Sequence[int]
    ) -> None:
        self._file, self._footers, self._columns = file, footers, columns
        self._group_rows = group_rows
        self._places: HostArray | None = None  # Of the file's own indexes.
        self._indexes: dict[object, _Index] = {}
        self._locks: dict[object, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Skipper, (self._file, self._footers, self._columns, self._group_rows)

    def pages(self, group: int, positions: HostArray, start: int | HostArray, stop: int) -> Pages:
        """Those that hold the rows `start:stop`. Each column may have a `start` of its own."""
        key = group, positions.tobytes(), can_find_marks()
        # By process, as a fork copies a lock that is held but not the thread that holds it.
        with self._locks.setdefault((os.getpid(), key), threading.Lock()):
            if key not in self._indexes:
                self._indexes[key] = self._index(group, positions)
        return self._indexes[key].pages(start, stop)

    def read(self, group: int, names: Sequence[str], start: int, stop: int) -> pa.Table:
        """The rows `start:stop`, decoded by pyarrow."""
        columns = self._columns
        stored = {name: columns.columns([name]) for name in names}
        positions = np.array(columns.columns(names))
        # The parts of a map are read together, and only their first pages begin at the same row.
        together = [at for parts in stored.values() if len(parts) > 1 for at in parts]
        starts = start * ~np.isin(positions, together)
        # The last batch can go on by a row for each batch, and every column must have those.
        most = max((stop - start) * 3 // 2, _LEAST_BATCH_ROWS)
        pages = self.pages(
            group, positions, starts, min(stop + stop // most, self._group_rows[group])
        )
        first_rows = dict(zip(positions.tolist(), pages.first_row.tolist(), strict=True))
        by_first_row = defaultdict(list)
        for name in names:
            by_first_row[first_rows[stored[name][0]]].append(name)
        footer, found = self._footers.get(self._file), dict[str, pa.ChunkedArray]()
        with self._file.open(worth_holding(pages.ranges())) as file:
            spliced = pa.PythonFile(_Spliced(file, pages), "r")
            reader = open_reader(spliced, footer.parsed, columns.int96_unit, STREAM_BUFFER)
            for first, some in by_first_row.items():
                table = _rows_of(
                    reader, group, columns.columns(some), start - first, stop - first, most
                )
                found.update(
                    zip(some, flat_table(table, columns.fields, some).columns, strict=True)
                )
        return pa.table({name: found[name] for name in names})

    def _index(self, group: int, positions: HostArray) -> _Index:
        chunks, rows = self._chunks(group, positions), self._group_rows[group]
        depths = np.array([self._columns.stored[at].max_repetition_level for at in positions])
        if self._file.is_local and READS_FILES:
            with open(self._file.path, "rb", buffering=0) as opened:
                found = find_marks(opened.fileno(), chunks, depths, rows)
            self._file.check_unchanged()
            return _Index(chunks["start"], rows, *found)
        sizes = np.zeros(len(chunks), np.int64)
        if stored := self._stored_marks(group, positions, chunks):
            return _Index(chunks["start"], rows, stored, sizes)
        # A request for each header would take longer than the chunks do.
        marks, turns = [], chunks["stored_size"].cumsum() // MOST_HELD
        for turn in np.unique(turns):
            some = chunks[turns == turn]
            some["start"], blocks = fetch(self._file, some["start"], some["stored_size"])
            some["levels"] *= bool(blocks)
            more, sizes[turns == turn] = find_marks(IN_MEMORY, some, depths[turns == turn], rows)
            marks += more
        return _Index(chunks["start"], rows, marks, sizes)

    def _stored_marks(self, group: int, positions: HostArray, chunks: HostArray) -> list[HostArray]:
        """From the file's own indexes, if every chunk has one. That spares fetching them whole."""
        if self._places is None:
            shape = len(self._group_rows), len(self._columns.stored)
            footer = self._footers.get(self._file)
            self._places = find_indexes(footer._stored, *shape, self._file.size)
        places = self._places[group, positions]
        if not places["size"].all():
            return []
        ranges = [(start, start + size) for start, size, _ in places.tolist()]
        with self._file.open(ranges) as file:
            indexes = [file.read_at(stop - start, start) for start, stop in ranges]
        self._file.check_unchanged()
        found = map(read_marks, indexes, chunks, repeat(self._group_rows[group]))
        marks = [one for one in found if one is not None]
        return marks if len(marks) == len(chunks) else []

    def _chunks(self, group: int, positions: HostArray) -> HostArray:
        """A `CHUNK` for each column, also for those whose pages our decoder cannot open."""
        footer = self._footers.get(self._file)
        every = footer.chunks(len(self._group_rows), len(self._columns.stored))
        chunks: HostArray = every[group, positions]
        for number in np.flatnonzero(chunks["levels"] == 0).tolist():
            for chunk in self._footers.chunks.sound(footer.parsed, [group], [positions[number]]):
                start, stop = chunk_range(chunk)
                if 0 < start < stop <= self._file.size:
                    chunks[number] = start, stop - start, 0, chunk.num_values, UNCOMPRESSED, 0
        return chunks


def _rows_of(
    reader: pq.ParquetReader, group: int, columns: Sequence[int], start: int, stop: int, most: int
) -> pa.Table:
    """Rows, counted from the first that `reader` gives. It decodes at most `most` at a time."""
    kept, seen, size = [], 0, math.ceil(stop / math.ceil(stop / most))
    for batch in reader.iter_batches(size, [group], columns, use_threads=False):
        if seen + len(batch) > start:
            kept.append(batch[max(start - seen, 0) : stop - seen])
        if (seen := seen + len(batch)) >= stop:
            if 3 * start > stop:  # A slice would keep too many other rows alive.
                copied = [pa.concat_arrays([column]) for column in kept[0].columns]
                kept[0] = pa.record_batch(copied, schema=batch.schema)
            return pa.Table.from_batches(kept)
    raise OSError("The row group ends before the footer says it does.")


class _Spliced(io.RawIOBase):
    """A view of `file` in which each chunk has only `pages`, right after their dictionary.

    pyarrow cannot skip pages. Through this view it reads these first, and then finds no more.
    """

    def __init__(self, file: pa.NativeFile, pages: Pages) -> None:
        self._file, self._position = file, 0
        seen_at = np.append(pages.origin, pages.origin + pages.head).tolist()
        parts = zip(seen_at, pages.ranges(), strict=True)
        self._parts = sorted((at, start, stop) for at, (start, stop) in parts if start < stop)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        """pyarrow asks for no more than one chunk, so parts that touch are of the same one."""
        blocks = []
        while size and (after := bisect_right(self._parts, (self._position + 1,))):
            at, start, stop = self._parts[after - 1]
            start += self._position - at
            if start >= stop or not (block := self._file.read_at(min(size, stop - start), start)):
                break
            blocks.append(block)
            self._position, size = self._position + len(block), size - len(block)
        return b"".join(blocks)
