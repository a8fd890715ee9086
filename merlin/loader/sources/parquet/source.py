"""One Parquet file, read a row group at a time."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.arrow.flatten import flat_table
from merlin.loader.arrow.sizes import OFFSET_BYTES, decoded_bytes, innermost, spread
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.parquet.checksums import file_checksums
from merlin.loader.sources.parquet.fetching import STREAM_BUFFER, fetch, worth_holding
from merlin.loader.sources.parquet.footers import (
    Footer,
    Footers,
    check_not_joined,
    chunk_bounds,
    chunk_range,
)
from merlin.loader.sources.parquet.handles import Handles, open_reader
from merlin.loader.sources.parquet.skipping import Skipper
from merlin.loader.sources.source import FileSource, ValueRange, located, unsliced
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import CONCURRENCY, is_damage

_SAMPLE_ROWS = 1024


class _Opened(NamedTuple):
    reader: pq.ParquetReader
    footer: Footer  # While it is held, other readers of the file share it.


class _Descriptor:
    """A local file that is open until this is dropped."""

    def __init__(self, file: File, footer: Footer) -> None:
        self.number, self.footer = os.open(file.path, os.O_RDONLY), footer
        weakref.finalize(self, os.close, self.number)


class ParquetSource(FileSource):
    seeks = True
    text_checksum: int | None = None  # Of the text that the file was converted from.

    def __init__(self, file: File, footers: Footers) -> None:
        self.file, self._footers = file, footers
        self._handles, self._descriptors = Handles(), Handles()
        footer = footers.get(file).parsed
        self.column_map = footers.column_map(footer)
        check_not_joined(file, footers.chunks, footer)
        self.fields, self.stored_schema = self.column_map.fields, self.column_map.schema
        # Some writers leave the file's own count of rows at 0.
        self.group_rows = [footer.row_group(at).num_rows for at in range(footer.num_row_groups)]
        self.concurrency = 0 if file.is_local else CONCURRENCY
        self._identity = self.column_map.extremes(footers.chunks, footer, self._filled)
        self.skipper = Skipper(file, footers, self.column_map, self.group_rows)

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        columns = self.column_map.columns(names)
        with self.diagnosed(group, names):
            if self.file.is_local:
                with self._handles.borrow(self._open) as opened:
                    table = opened.reader.read_row_group(group, columns, use_threads=False)
            else:
                reader = self._open(fetch=(group, columns)).reader
                table = reader.read_row_group(group, columns, use_threads=False)
        self.file.check_unchanged()  # Afterwards, so that it vouches for the bytes just read.
        self._check_times(group, names)
        return table

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        start, stop = int(rows[0]), int(rows[-1]) + 1
        if 4 * (stop - start) > 3 * self.group_rows[group]:
            return super().take(group, names, rows)
        with self.diagnosed(group, names):
            table = self.skipper.read(group, names, start, stop)
        self.file.check_unchanged()
        self._check_times(group, names)
        return table if len(rows) == len(table) else unsliced(table).take(rows - start)

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        self._check_times(group, names)
        tables = self._stream(group, names, rows)
        return (flat_table(table, self.fields, names) for table in tables)

    def stream_stored(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        self._check_times(group, names)
        return self._stream(group, names, rows)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """For our decoder to read a local file itself."""
        try:
            with self._descriptors.borrow(lambda: _Descriptor(self.file, self._footer())) as opened:
                yield opened.number
        finally:
            self.file.check_unchanged()

    def chunks(self, groups: Sequence[int], positions: HostArray) -> HostArray:
        """A `CHUNK` for each of these groups and columns."""
        try:
            chunks = self._footer().chunks(len(self.group_rows), len(self.column_map.stored))
        except Exception:
            self.file.check_unchanged()
            raise
        return chunks.take(groups, axis=0).take(positions, axis=1)

    def fetch_chunks(
        self, groups: Sequence[int], positions: HostArray
    ) -> tuple[HostArray, list[pa.Buffer]]:
        """`CHUNK`s whose `start` is an address, and the buffers to hold while they are in use."""
        chunks = self.chunks(groups, positions)
        chunks["start"], blocks = fetch(self.file, chunks["start"], chunks["stored_size"])
        return chunks if blocks else np.zeros_like(chunks), blocks

    def row_bytes(self, names: Sequence[str]) -> float:
        """The footer counts the values of lists. Encoding hides the size of text: that is read."""
        filled = self._filled
        groups = [filled[position] for position in spread(len(filled), 16)]
        rows, total = sum(self.group_rows[group] for group in groups), 0.0
        texts = [name for name in names if self.fields[name].dtype == object]
        widths = self._text_widths(filled[len(filled) // 2], texts) if texts else {}
        for name in names:
            field = self.fields[name]
            chunks = self._chunks(groups, [self.column_map.positions[name]])
            size = sum(chunk.num_values for chunk in chunks) * widths.get(
                name, field.dtype.itemsize
            )
            if name in widths:
                size = max(size, sum(chunk.total_uncompressed_size for chunk in chunks))
            total += size / rows + OFFSET_BYTES * field.shape[1:].count(None)
        return total

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        sizes = np.zeros(len(self.group_rows))
        chunks = self._footer().chunks(len(sizes), len(self.column_map.stored))
        rows = np.maximum(self.group_rows, 1)
        for name in names:
            field, position = self.fields[name], self.column_map.positions[name]
            counts, stored = (chunks[key][:, position].astype(float) for key in ("levels", "size"))
            for group in np.flatnonzero(counts == 0).tolist():  # Chunks that our decoder leaves.
                for chunk in self._chunks([group], [position]):
                    counts[group], stored[group] = chunk.num_values, chunk.total_uncompressed_size
            is_text = field.dtype == object
            values = np.maximum(counts * field.dtype.itemsize, stored if is_text else 0)
            sizes += values / rows + OFFSET_BYTES * field.shape[1:].count(None)
        return sizes

    def bounds(self, group: int, name: str) -> ValueRange | None:
        chunks = self._chunks([group], [self.column_map.positions[name]])
        return chunk_bounds(chunks[0], self.fields[name].arrow_type) if chunks else None

    def identity(self) -> Any:
        return self._identity

    def checksums(self, *, reads: bool = True) -> list[int]:
        if self.text_checksum is not None:
            return [self.text_checksum]
        return file_checksums(self.file, self._footer(), self.column_map, self.group_rows, reads)

    def locate(self, group: int) -> str:
        return f"row group {group} of {self.file.name}"

    @property
    def _filled(self) -> list[int]:
        return [group for group, rows in enumerate(self.group_rows) if rows]

    def _footer(self) -> Footer:
        return self._footers.get(self.file)

    def _chunks(
        self, groups: Sequence[int], columns: Sequence[int]
    ) -> list[pq.ColumnChunkMetaData]:
        return self._footers.chunks.sound(self._footer().parsed, groups, columns)

    def _open(
        self,
        fetch: tuple[int, Sequence[int]] | None = None,
        buffer_size: int = 0,
        int96_unit: str | None = None,
    ) -> _Opened:
        """`fetch` is a group and its columns, for a remote file to ask for all at once."""
        footer, ranges = self._footer(), []
        if fetch and not self.file.is_local:
            ranges = list(map(chunk_range, self._chunks([fetch[0]], fetch[1])))
        ranges = worth_holding(ranges) if buffer_size else ranges
        unit = int96_unit or self.column_map.int96_unit
        return _Opened(
            open_reader(self.file.open(ranges), footer.parsed, unit, buffer_size), footer
        )

    def _stream(
        self, group: int, names: Sequence[str], rows: int, int96_unit: str | None = None
    ) -> Iterator[pa.Table]:
        columns, left = self.column_map.columns(names), self.group_rows[group]
        with self.diagnosed(group, names):
            opened = self._open((group, columns), STREAM_BUFFER, int96_unit)
            for batch in opened.reader.iter_batches(rows, [group], columns, use_threads=False):
                self.file.check_unchanged()
                left -= batch.num_rows
                yield pa.Table.from_batches([batch])
            if left > 0:  # Arrow takes some kinds of damage for the end of the group.
                raise OSError(f"The row group ends {left:,} rows before the footer says it does.")

    @contextlib.contextmanager
    def diagnosed(self, group: int, names: Sequence[str]) -> Iterator[None]:
        """Arrow says neither that a file has changed nor which column is damaged."""
        try:
            yield
        except Exception as error:
            self.file.check_unchanged()
            if is_damage(error):
                damaged = next((name for name in names if not self._is_intact(group, name)), None)
                error.add_note(
                    f"In column {damaged or list(names)!r}, which may be damaged or encrypted."
                )
            raise

    def _is_intact(self, group: int, name: str) -> bool:
        try:
            reader = self._open(buffer_size=STREAM_BUFFER).reader
            for _ in reader.iter_batches(65_536, [group], self.column_map.columns([name]), False):
                pass
        except (OSError, pa.ArrowException):
            return False
        return True

    def _text_widths(self, group: int, names: Sequence[str]) -> dict[str, float]:
        with located(self, group):
            sample = next(self.stream(group, names, _SAMPLE_ROWS))
        values = {name: innermost(sample[name].chunk(0)) for name in names}
        return {
            name: decoded_bytes(array) / len(array) if len(array) else OFFSET_BYTES
            for name, array in values.items()
        }

    def _check_times(self, group: int, names: Sequence[str]) -> None:
        """Nanoseconds cover the years 1678 to 2261, and Arrow wraps others around in silence."""
        for name in self.column_map.int96_in_nanoseconds.intersection(names):
            for table in self._stream(group, [name], 65_536, "s"):
                column = flat_table(table, self.fields, [name])[name]
                times = innermost(column.chunk(0)).drop_null().view(pa.int64()).to_numpy()
                if len(times) and max(times.max(), -times.min()) >= 2**63 // 10**9:
                    raise ValueError(
                        f"Column {name!r} of {self.file.name} has times outside the years 1678 to "
                        "2261, which nanoseconds cannot hold. Give none of the file's int96 "
                        "columns the dtype 'datetime64[ns]', and they are read in microseconds."
                    )
