"""What a Parquet footer says of one column in one row group."""

import threading
from collections.abc import Iterable
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.io.files.remote import Span
from merlin.loader.io.source import Bounds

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
            self._footer, self._reader = footer, pq.ParquetReader()
            self._reader.open(pa.BufferReader(b""), metadata=footer, pre_buffer=False)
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


def chunk_span(chunk: pq.ColumnChunkMetaData) -> Span:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


def chunk_bounds(chunk: pq.ColumnChunkMetaData, kind: pa.DataType) -> Bounds | None:
    statistics = chunk.statistics
    if statistics is None or not statistics.has_min_max or chunk.physical_type == "INT96":
        return None
    has_nulls = not statistics.has_null_count or statistics.null_count > 0
    if pa.types.is_timestamp(kind) and kind.unit != "s":  # Parquet has no unit of seconds.
        unit = {"ms": "milli", "us": "micro", "ns": "nano"}[kind.unit]
        if unit in str(statistics.logical_type):
            return Bounds(statistics.min_raw, statistics.max_raw, has_nulls)
    if pa.types.is_date32(kind):
        return Bounds(statistics.min_raw, statistics.max_raw, has_nulls)
    if pa.types.is_integer(kind) or kind in (
        pa.float32(),
        pa.float64(),
        pa.large_string(),
        pa.bool_(),
    ):
        try:
            return Bounds(statistics.min, statistics.max, has_nulls)
        except UnicodeDecodeError:  # A long string was cut in the middle of a character.
            return None
    return None
