"""One Parquet file, read a row group at a time."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.io.files.file import File
from merlin.loader.io.files.handles import Handles
from merlin.loader.io.files.remote import CONCURRENCY, Span
from merlin.loader.io.flatten import flat_table
from merlin.loader.io.sizes import OFFSET_BYTES, decoded_bytes, innermost, spread
from merlin.loader.io.source import Bounds, Source
from merlin.loader.io.sources.footers import Footers, chunk_bounds, chunk_span

_STREAM_BUFFER = 2**20
_SAMPLE_ROWS = 1024


class ParquetSource(Source):
    def __init__(self, file: File, footers: Footers) -> None:
        self.file, self._footers, self._handles = file, footers, Handles()
        footer = footers.get(file)
        self._layout = footers.layout(footer)
        self.fields = self._layout.fields
        # Some writers leave the file's own count of rows at 0.
        groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
        self.group_rows = [group.num_rows for group in groups]
        self.group_bytes = [group.total_byte_size for group in groups]
        self.concurrency = 0 if file.is_local else CONCURRENCY
        self._identity = self._layout.extremes([group for group in groups if group.num_rows])

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        columns = self._layout.columns(names)
        with self._diagnosed(group, names), self._reader(group, columns) as reader:
            table = reader.read_row_group(group, columns, use_threads=False)
        self._check_int96(group, names)
        return flat_table(table, self.fields, names)

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        self._check_int96(group, names)
        with self._diagnosed(group, names):
            reader = self._open(buffer_size=_STREAM_BUFFER)
            columns = self._layout.columns(names)
            for batch in reader.iter_batches(rows, [group], columns, use_threads=False):
                self.file.check_unchanged()
                yield flat_table(pa.Table.from_batches([batch]), self.fields, names)

    def row_bytes(self, names: Sequence[str]) -> float:
        """The footer counts the values of lists. Encoding hides the size of text: that is read."""
        filled = [group for group, rows in enumerate(self.group_rows) if rows]
        footer = self._footers.get(self.file)
        groups = [footer.row_group(filled[position]) for position in spread(len(filled), 16)]
        rows, total = sum(group.num_rows for group in groups), 0.0
        texts = [name for name in names if self.fields[name].dtype == object]
        widths = self._text_widths(filled[len(filled) // 2], texts) if texts else {}
        for name in names:
            field = self.fields[name]
            chunks = [group.column(self._layout.positions[name]) for group in groups]
            size = sum(chunk.num_values for chunk in chunks) * widths.get(
                name, field.dtype.itemsize
            )
            if name in widths:
                size = max(size, sum(chunk.total_uncompressed_size for chunk in chunks))
            total += size / rows + OFFSET_BYTES * field.shape[1:].count(None)
        return total

    def bounds(self, group: int, name: str) -> Bounds | None:
        row_group = self._footers.get(self.file).row_group(group)
        return chunk_bounds(row_group.column(self._layout.positions[name]), self.fields[name].kind)

    def identity(self) -> Any:
        return self._identity

    def locate(self, group: int) -> str:
        return f"row group {group} of {self.file.name}"

    def _open(self, spans: Sequence[Span] = (), **options: Any) -> pq.ParquetReader:
        reader = pq.ParquetReader()
        options = {"coerce_int96_timestamp_unit": self._layout.int96_unit, **options}
        reader.open(
            self.file.open(spans),
            metadata=self._footers.get(self.file),
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )
        return reader

    @contextlib.contextmanager
    def _reader(self, group: int, columns: Sequence[int]) -> Iterator[pq.ParquetReader]:
        if self.file.is_local:
            with self._handles.borrow(self._open) as reader:
                yield reader
        else:
            row_group = self._footers.get(self.file).row_group(group)
            yield self._open([chunk_span(row_group.column(column)) for column in columns])
        self.file.check_unchanged()  # Afterwards, so that it vouches for the bytes just read.

    @contextlib.contextmanager
    def _diagnosed(self, group: int, names: Sequence[str]) -> Iterator[None]:
        """Arrow says neither that a file has changed nor which column is damaged."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            if getattr(error, "__notes__", None):  # The store has failed, and been retried.
                raise
            self.file.check_unchanged()
            for name in names:
                try:
                    self._open().read_row_group(group, self._layout.columns([name]), False)
                except (OSError, pa.ArrowException):
                    error.add_note(f"In column {name!r}, which may be damaged.")
                    break
            raise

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
            reader = self._open(coerce_int96_timestamp_unit="s", buffer_size=_STREAM_BUFFER)
            for batch in reader.iter_batches(65_536, [group], self._layout.columns([name]), False):
                table = flat_table(pa.Table.from_batches([batch]), self.fields, [name])
                times = innermost(table[name].chunk(0)).drop_null().view(pa.int64()).to_numpy()
                if len(times) and max(times.max(), -times.min()) >= 2**63 // 10**9:
                    warnings.warn(
                        f"Column {name!r} of {self.file.name} has times that overflow nanoseconds "
                        f"and are read wrongly. Pass dtypes={{{name!r}: 'datetime64[us]'}}.",
                        stacklevel=2,
                    )
                    break
