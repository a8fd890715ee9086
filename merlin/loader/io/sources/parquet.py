"""One Parquet file, read a row group at a time."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.io.files.file import File
from merlin.loader.io.files.handles import Handles
from merlin.loader.io.files.remote import CONCURRENCY, is_damage
from merlin.loader.io.flatten import flat_table
from merlin.loader.io.sizes import OFFSET_BYTES, decoded_bytes, innermost, spread
from merlin.loader.io.source import Bounds, Source
from merlin.loader.io.sources.chunks import chunk_bounds, chunk_span
from merlin.loader.io.sources.footers import Footers, check_not_joined

_STREAM_BUFFER = 2**20
_STREAM_FETCH = 64 * 2**20
_SAMPLE_ROWS = 1024


class _Opened(NamedTuple):
    reader: pq.ParquetReader
    footer: pq.FileMetaData  # While it is held, other readers of the file share it.


class ParquetSource(Source):
    def __init__(self, file: File, footers: Footers) -> None:
        self.file, self._footers, self._handles = file, footers, Handles()
        footer = footers.get(file)
        self._layout = footers.layout(footer)
        check_not_joined(file, footers.chunks, footer)
        self.fields, self.stored_schema = self._layout.fields, self._layout.schema
        # Some writers leave the file's own count of rows at 0.
        groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
        self.group_rows = [group.num_rows for group in groups]
        self.group_bytes = [group.total_byte_size for group in groups]
        self.concurrency = 0 if file.is_local else CONCURRENCY
        self._identity = self._layout.extremes(footers.chunks, footer, self._filled)

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        columns = self._layout.columns(names)
        with self._diagnosed(group, names):
            if self.file.is_local:
                with self._handles.borrow(self._open) as opened:
                    table = opened.reader.read_row_group(group, columns, use_threads=False)
            else:
                reader = self._open(fetch=(group, columns)).reader
                table = reader.read_row_group(group, columns, use_threads=False)
        self.file.check_unchanged()  # Afterwards, so that it vouches for the bytes just read.
        self._check_int96(group, names)
        return flat_table(table, self.fields, names)

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        tables = self.stream_stored(group, names, rows)
        return (flat_table(table, self.fields, names) for table in tables)

    def stream_stored(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """As `stream`, but with the structs and maps that hold `names` left whole."""
        self._check_int96(group, names)
        return self._stream(group, names, rows, self._layout.int96_unit)

    def row_bytes(self, names: Sequence[str]) -> float:
        """The footer counts the values of lists. Encoding hides the size of text: that is read."""
        filled = self._filled
        groups = [filled[position] for position in spread(len(filled), 16)]
        rows, total = sum(self.group_rows[group] for group in groups), 0.0
        texts = [name for name in names if self.fields[name].dtype == object]
        widths = self._text_widths(filled[len(filled) // 2], texts) if texts else {}
        for name in names:
            field = self.fields[name]
            chunks = self._chunks(groups, [self._layout.positions[name]])
            size = sum(chunk.num_values for chunk in chunks) * widths.get(
                name, field.dtype.itemsize
            )
            if name in widths:
                size = max(size, sum(chunk.total_uncompressed_size for chunk in chunks))
            total += size / rows + OFFSET_BYTES * field.shape[1:].count(None)
        return total

    def bounds(self, group: int, name: str) -> Bounds | None:
        chunks = self._chunks([group], [self._layout.positions[name]])
        return chunk_bounds(chunks[0], self.fields[name].kind) if chunks else None

    def identity(self) -> Any:
        return self._identity

    def locate(self, group: int) -> str:
        return f"row group {group} of {self.file.name}"

    @property
    def _filled(self) -> list[int]:
        return [group for group, rows in enumerate(self.group_rows) if rows]

    def _chunks(
        self, groups: Sequence[int], columns: Sequence[int]
    ) -> list[pq.ColumnChunkMetaData]:
        return self._footers.chunks.sound(self._footers.get(self.file), groups, columns)

    def _open(self, fetch: tuple[int, Sequence[int]] | None = None, **options: Any) -> _Opened:
        """`fetch` is a group and its columns, for a remote file to ask for all at once."""
        footer, spans = self._footers.get(self.file), []
        if fetch and not self.file.is_local:
            spans = list(map(chunk_span, self._chunks([fetch[0]], fetch[1])))
        if "buffer_size" in options and sum(stop - start for start, stop in spans) > _STREAM_FETCH:
            spans = []
        reader = pq.ParquetReader()
        reader.open(
            self.file.open(spans),
            metadata=footer,
            pre_buffer=False,  # It reads on Arrow's own threads, and is no faster.
            page_checksum_verification=True,
            **{"coerce_int96_timestamp_unit": self._layout.int96_unit, **options},
        )
        return _Opened(reader, footer)

    def _stream(
        self, group: int, names: Sequence[str], rows: int, int96_unit: str
    ) -> Iterator[pa.Table]:
        columns, left = self._layout.columns(names), self.group_rows[group]
        with self._diagnosed(group, names):
            opened = self._open(
                (group, columns), buffer_size=_STREAM_BUFFER, coerce_int96_timestamp_unit=int96_unit
            )
            for batch in opened.reader.iter_batches(rows, [group], columns, use_threads=False):
                self.file.check_unchanged()
                left -= batch.num_rows
                yield pa.Table.from_batches([batch])
            if left > 0:  # Arrow takes some kinds of damage for the end of the group.
                raise OSError(f"The row group ends {left:,} rows before the footer says it does.")

    @contextlib.contextmanager
    def _diagnosed(self, group: int, names: Sequence[str]) -> Iterator[None]:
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
            reader = self._open(buffer_size=_STREAM_BUFFER).reader
            for _ in reader.iter_batches(65_536, [group], self._layout.columns([name]), False):
                pass
        except (OSError, pa.ArrowException):
            return False
        return True

    def _text_widths(self, group: int, names: Sequence[str]) -> dict[str, float]:
        try:
            sample = next(self.stream(group, names, _SAMPLE_ROWS))
        except Exception as error:
            error.add_note(f"While reading {self.locate(group)}.")
            raise
        values = {name: innermost(sample[name].chunk(0)) for name in names}
        return {
            name: decoded_bytes(array) / len(array) if len(array) else OFFSET_BYTES
            for name, array in values.items()
        }

    def _check_int96(self, group: int, names: Sequence[str]) -> None:
        """Nanoseconds cover the years 1678 to 2261, and Arrow wraps others around in silence."""
        for name in self._layout.int96_in_nanoseconds.intersection(names):
            for table in self._stream(group, [name], 65_536, "s"):
                column = flat_table(table, self.fields, [name])[name]
                times = innermost(column.chunk(0)).drop_null().view(pa.int64()).to_numpy()
                if len(times) and max(times.max(), -times.min()) >= 2**63 // 10**9:
                    warnings.warn(
                        f"Column {name!r} of {self.file.name} has times that overflow nanoseconds "
                        f"and are read wrongly. Pass dtypes={{{name!r}: 'datetime64[us]'}}.",
                        stacklevel=2,
                    )
                    break
