"""What Parquet footers say of columns and their chunks, and how many footers stay in memory."""

import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.arrow.fields import fields_of, leaves, named_range
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet.format import read_chunks, read_extremes
from merlin.loader.sources.parquet.handles import open_reader
from merlin.loader.sources.parquet.notes import NOTES_KEY
from merlin.loader.sources.source import ValueRange
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import ByteRange, is_damage

_KEPT_BYTES = 32 * 2**20  # As stored. Parsed, a footer takes about ten times as much.
_TAIL = 64 * 2**10
_INDEX_BYTES = 2**20  # As far as we look past page indexes for a seam between files.
_FATAL = ("decrypt", "histogram", "Unencoded byte array")


class Chunks(threading.local):
    """Looks at chunks, where pyarrow would abort the process for an encrypted or damaged one.

    Its reader meets the same faults but raises. So the chunk is first read from a file of no
    bytes, which for a sound one fails only later, and for another reason. Statistics of the wrong
    size are not found this way.
    """

    _footer: pq.FileMetaData | None = None

    def sound(
        self, footer: pq.FileMetaData, groups: Iterable[int], positions: Iterable[int]
    ) -> list[pq.ColumnChunkMetaData]:
        """The chunks of these columns in these groups, less those that must not be touched."""
        if footer is not self._footer:
            self._footer, self._reader = footer, open_reader(None, footer)
        found = (self._chunk(footer, *place) for place in product(groups, positions))
        return [chunk for chunk in found if chunk is not None]

    def _chunk(
        self, footer: pq.FileMetaData, group: int, position: int
    ) -> pq.ColumnChunkMetaData | None:
        try:
            self._reader.read_row_group(group, [position], use_threads=False)
        except (OSError, pa.ArrowException) as error:
            if any(words in str(error) for words in _FATAL):
                return None
        chunk = footer.row_group(group).column(position)
        # Asking for the statistics of a chunk of the wrong type aborts too.
        return (
            chunk if chunk.physical_type == footer.schema.column(position).physical_type else None
        )


def chunk_range(chunk: pq.ColumnChunkMetaData) -> ByteRange:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


def chunk_bounds(chunk: pq.ColumnChunkMetaData, kind: pa.DataType) -> ValueRange | None:
    statistics = chunk.statistics
    if statistics is None or not statistics.has_min_max or chunk.physical_type == "INT96":
        return None
    has_nulls = not statistics.has_null_count or statistics.null_count > 0
    if pa.types.is_timestamp(kind) and kind.unit != "s":  # Parquet has no unit of seconds.
        unit = {"ms": "milli", "us": "micro", "ns": "nano"}[kind.unit]
        if unit in str(statistics.logical_type):
            return ValueRange(statistics.min_raw, statistics.max_raw, has_nulls)
    if pa.types.is_date32(kind):
        return ValueRange(statistics.min_raw, statistics.max_raw, has_nulls)
    if pa.types.is_integer(kind) or kind in (
        pa.float32(),
        pa.float64(),
        pa.large_string(),
        pa.bool_(),
    ):
        try:
            return ValueRange(statistics.min, statistics.max, has_nulls)
        except UnicodeDecodeError:  # A long string was cut in the middle of a character.
            return None
    return None


class Stored(NamedTuple):
    """How Parquet stores one column. pyarrow's own description would keep a whole footer alive."""

    physical_type: str
    length: int
    max_definition_level: int
    max_repetition_level: int


class ColumnMap:
    """Where the columns of one schema are stored. Files with the same schema share it."""

    def __init__(self, footer: pq.FileMetaData, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        schema = open_reader(None, footer).schema_arrow
        paths = [field.path for field in leaves(schema)]
        self.stored = stored = [
            Stored(
                one.physical_type, one.length, one.max_definition_level, one.max_repetition_level
            )
            for one in map(footer.schema.column, range(footer.num_columns))
        ]
        self.positions = {".".join(path): position for position, path in enumerate(paths)}
        int96 = {name for name, at in self.positions.items() if stored[at].physical_type == "INT96"}
        # Microseconds hold every year. Arrow takes one unit for all the int96 columns of a file.
        is_finer = any(dtypes[name] == "M8[ns]" for name in int96 & {*dtypes})
        self.int96_unit = "ns" if is_finer else "us"
        self.int96_in_nanoseconds = int96 if is_finer else set()
        self.schema = open_reader(None, footer, self.int96_unit).schema_arrow if int96 else schema
        self.fields = fields_of(self.schema)
        siblings = defaultdict(list)
        for position, path in enumerate(paths):
            siblings[path[0]].append(position)
        # Arrow reads any members of a struct alone, but a map only whole. Spark's vectors are
        # made from all their members.
        whole = {name for name, one in self.fields.items() if one.packing}
        whole |= {
            name for name, at in self.positions.items() if {"key", "value"} & {*paths[at][1:]}
        }
        self._columns = {
            name: siblings[paths[at][0]] if name in whole else [at]
            for name, at in self.positions.items()
        }
        # Integers, because readers of every version agree on their statistics.
        signed = [n for n, one in self.fields.items() if pa.types.is_signed_integer(one.arrow_type)]
        self._checksummed = [self.positions[name] for name in sorted(signed)[:8]]

    def columns(self, names: Sequence[str]) -> list[int]:
        return list(dict.fromkeys(column for name in names for column in self._columns[name]))

    def extremes(self, chunks: Chunks, footer: pq.FileMetaData, groups: Sequence[int]) -> int:
        """A checksum of a few columns' least and greatest values in the first and last group."""
        found = []
        for chunk in chunks.sound(footer, [*groups[:1], *groups[1:][-1:]], self._checksummed):
            if (statistics := chunk.statistics) is not None and statistics.has_min_max:
                found.append(f"{statistics.min_raw + 0} {statistics.max_raw + 0}")
        return zlib.crc32(" ".join(found).encode())


class Footer:
    """The end of a file, from its footer on. pyarrow and our decoder each parse it on first use."""

    def __init__(self, file: File) -> None:
        self._file, start = file, max(0, file.size - _TAIL)
        with file.open([(start, file.size)]) as source:
            self._stored: bytes = source.read_at(file.size - start, start)
            self.size = int.from_bytes(self._stored[-8:-4], "little") + 8
            if len(self._stored) < self.size <= file.size and self._stored[-4:-1] == b"PAR":
                self._stored = source.read_at(self.size, file.size - self.size)
        self._stored = self._stored[-self.size :]
        self._parsed: pq.FileMetaData | None = None
        self._chunks: HostArray | None = None

    @property
    def parsed(self) -> pq.FileMetaData:
        try:
            if self._parsed is None:
                self._parsed = open_reader(pa.BufferReader(self._stored)).metadata
        except Exception as error:
            if not is_damage(error):
                raise
            raise ValueError(
                f"{self._file.name} is not a whole Parquet file; it may be cut short, still being "
                f"written or in another format. Write it again or leave it out. ({error})"
            ) from None
        return self._parsed

    def chunks(self, groups: int, columns: int) -> HostArray:
        """A `CHUNK` for each row group and column."""
        if self._chunks is None:
            self._chunks = read_chunks(self._stored, groups, columns, self._file.size)
        return self._chunks

    def extremes(self, chunks: int) -> HostArray:
        return read_extremes(self._stored, chunks)


class Footers:
    """The footers of a data set. Past a budget, they are parsed again when they are needed."""

    def __init__(self, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        self._dtypes = dtypes
        self._maps: dict[tuple[str, bytes, object], ColumnMap] = {}
        self._alive: MutableMapping[File, Footer] = weakref.WeakValueDictionary()
        self._kept: list[Footer] = []
        self._kept_bytes = 0
        self._latest: Footer | None = None
        self.chunks = Chunks()

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, (self._dtypes,)

    def get(self, file: File) -> Footer:
        if (footer := self._alive.get(file)) is None:
            footer = self._alive[file] = self._latest = Footer(file)
            is_cheap = file.is_local and footer.size <= _TAIL  # To parse again.
            if self._kept_bytes < (_KEPT_BYTES // 8 if is_cheap else _KEPT_BYTES):
                self._kept_bytes += footer.size
                self._kept.append(footer)
        return footer

    def column_map(self, footer: pq.FileMetaData) -> ColumnMap:
        stored = repr(footer.schema).partition("\n")[2]  # The first line is an address.
        schema = open_reader(None, footer).schema_arrow
        # Of the metadata, we read only these, so files that differ in the rest can share a map.
        notes = (schema.metadata or {}).get(NOTES_KEY), named_range(schema)
        key = (stored, schema.remove_metadata().serialize().to_pybytes(), notes)
        if key not in self._maps:
            self._maps.setdefault(key, ColumnMap(footer, self._dtypes))
        return self._maps[key]


def check_not_joined(file: File, chunks: Chunks, footer: pq.FileMetaData) -> None:
    """In files joined end to end, the last footer would describe the first file's bytes."""
    if not (footer.num_row_groups and footer.num_columns):
        return
    last = chunks.sound(footer, [footer.num_row_groups - 1], [footer.num_columns - 1])
    # What the footer does not account for: its page indexes, and any files before its own.
    spare = file.size - footer.serialized_size - 8 - chunk_range(last[0])[1] if last else 0
    # A request for every remote file is too dear, and page indexes are seldom this large.
    if spare > (0 if file.is_local else file.size // 16):
        start = max(0, spare - _INDEX_BYTES)
        with file.open() as source:
            if b"PAR1PAR1" in source.read_at(spare + 4 - start, start):
                raise ValueError(
                    f"{file.name} is several Parquet files joined end to end, which the format "
                    "does not allow. Pass the separate files, or their folder."
                )
