"""One Arrow IPC file, in the file format (Feather) or the stream format (Hugging Face)."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import fields_of
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.memory import MemorySource
from merlin.loader.sources.source import FileSource, unsliced
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import CONCURRENCY, ByteRange, is_damage

_TRAILER_BYTES = 10  # The footer's length, and "ARROW1".
_GAP_BYTES = 72  # Padding, and the mark that ends a stream.
_BLOCK = np.dtype([("offset", "<i8"), ("header", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_BLOCK_FIELDS = (2, 3)  # The dictionaries and the record batches.


class IpcSource(FileSource):
    """Writers often make record batches of a thousand rows, so a group is several of them."""

    def __init__(self, file: File) -> None:
        self.file, self.concurrency = file, 0 if file.is_local else CONCURRENCY
        try:
            self._batches = _Indexed(file) if file.read(0, 6) == b"ARROW1" else _Streamed(file)
            rows = self._batches.rows
            middle = sorted(range(len(rows)), key=rows.__getitem__)[len(rows) // 2 :][:1]
            table = _validated(self._batches.read(middle, None), None)
            sample = MemorySource(table)
        except pa.ArrowNotImplementedError as error:
            raise ValueError(
                f"pyarrow {pa.__version__} cannot read {file.name}. Upgrade it, or write the data "
                f"again as Parquet. ({error})"
            ) from None
        except Exception as error:
            if not is_damage(error):
                raise
            raise ValueError(
                f"{file.name} is not a whole Arrow IPC file; it may be cut short, still being "
                f"written or in another format. Write it again or leave it out. ({error})"
            ) from None
        self.fields, self.stored_schema = fields_of(self._batches.schema), self._batches.schema
        self._sizes, self._identity = sample.column_bytes, sample.identity()
        self._checksums = sample.checksums()
        self._cuts = list(_cuts(rows, sample.rows_per_group))
        self.group_rows = [sum(rows[start:stop]) for start, stop in pairwise(self._cuts)]
        is_compressed = file.size < table.nbytes * sum(rows) / max(1, len(table)) * 0.9
        self.seeks = file.is_local and not is_compressed

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        batches, stored = range(*self._cuts[group : group + 2]), self.stored_names(names)
        try:
            return _validated(self._batches.read(batches, stored), stored)
        finally:
            self.file.check_unchanged()

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        """Only a map can reach into a record batch. The rows are copied out of it at once."""
        if not self.seeks:
            return super().take(group, names, rows)
        batches, stored = range(*self._cuts[group : group + 2]), self.stored_names(names)
        self.file.check_unchanged()  # A map of a file that has shrunk would kill the process.
        try:
            with pa.memory_map(self.file.path) as mapped:
                whole = self._batches.read(batches, None, mapped)
                span = _validated(whole[rows[0] : rows[-1] + 1], stored)
                return unsliced(flat_table(span, self.fields, names)).take(rows - rows[0])
        finally:
            self.file.check_unchanged()

    def row_bytes(self, names: Sequence[str]) -> float:
        return sum(self._sizes[name] for name in names)

    def identity(self) -> Any:
        return self._identity

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self._checksums

    def locate(self, group: int) -> str:
        return f"the record batches from {self._cuts[group]} of {self.file.name}"


def _cuts(rows: Sequence[int], most: int) -> Iterator[int]:
    yield 0
    held = 0
    for batch, count in enumerate(rows):
        if held and held + count > most:
            yield batch
            held = 0
        held += count
    if held:
        yield len(rows)


class _Indexed:
    """The file format, whose footer says where each batch is."""

    def __init__(self, file: File) -> None:
        self._file = file
        with file.open() as opened:
            self.schema = pa.ipc.open_file(opened).schema
            narrowest = min(self.schema, key=lambda field: not pa.types.is_primitive(field.type))
            reader = self._reader(opened, [narrowest.name])
            self.rows = [reader.get_batch(i).num_rows for i in range(reader.num_record_batches)]
        _check_accounted_for(file)

    def read(
        self, batches: Sequence[int], stored: Sequence[str] | None, mapped: Any = None
    ) -> pa.Table:
        with nullcontext(mapped) if mapped else self._file.open() as opened:
            reader = self._reader(opened, stored)
            return pa.Table.from_batches(map(reader.get_batch, batches), reader.schema)

    def _reader(self, opened: pa.NativeFile, stored: Sequence[str] | None) -> Any:
        wanted = [i for i, name in enumerate(self.schema.names) if not stored or name in stored]
        options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
        return pa.ipc.open_file(opened, options=options)


class _Streamed:
    """The stream format, which has no index. One scan notes where its messages are; after that,
    the schema and the dictionaries followed by any batches are a stream themselves."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._headers: list[ByteRange] = []
        self._ranges: list[ByteRange] = []
        with pa.memory_map(file.path) if file.is_local else file.open() as opened:
            start = 0
            for message in pa.ipc.MessageReader.open_stream(opened):
                ranges = self._ranges if message.type == "record batch" else self._headers
                ranges.append((start, start := opened.tell()))
            if opened.tell() - start not in (4, 8):
                raise OSError("it does not end with the mark that ends a stream")
            if opened.tell() < file.size:
                raise OSError("more bytes follow the mark that ends a stream")
            opened.seek(0)
            reader = pa.ipc.open_stream(opened)
            self.schema, self.rows = reader.schema, [batch.num_rows for batch in reader]

    def read(
        self, batches: Sequence[int], stored: Sequence[str] | None, mapped: Any = None
    ) -> pa.Table:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if mapped:  # Passing over the earlier batches touches only their headers.
            reader = pa.ipc.open_stream(mapped, options=options)
            return pa.Table.from_batches(islice(reader, batches[0], batches[-1] + 1))
        start, stop = (
            (self._ranges[batches[0]][0], self._ranges[batches[-1]][1]) if batches else (1, 1)
        )
        ranges = [*(one for one in self._headers if one[0] < start), (start, stop)]
        content = b"".join(self._file.read(*one) for one in ranges)
        return pa.ipc.open_stream(content, options=options).read_all()


def _validated(table: pa.Table, stored: Sequence[str] | None) -> pa.Table:
    """Offsets come straight from the file, and the kernels will trust them."""
    table = table if stored is None else table.select(stored)
    table.validate(full=True)
    return table


def _check_accounted_for(file: File) -> None:
    """pyarrow reads what the footer lists, ignores the rest in silence, and shows no offsets.

    It must have opened the file already, which verifies the footer's structure.
    """
    stop = file.size - _TRAILER_BYTES
    start = stop - int.from_bytes(file.read(stop, stop + 4), "little")
    footer = file.read(start, stop)
    # Without blocks there is only the schema, which is about as long as its copy in the footer.
    end = max(_blocks_end(footer, field) for field in _BLOCK_FIELDS) or 2 * len(footer)
    if start - end > _GAP_BYTES:
        raise OSError(
            "its footer leaves out part of it, as when files are joined end to end; "
            "pass them separately"
        )


def _blocks_end(footer: bytes, field: int) -> int:
    """Where the blocks that one field of the footer, a FlatBuffers table, lists come to an end."""

    def number(code: str, position: int) -> int:
        return int(struct.unpack_from(code, footer, position)[0])

    table = number("<I", 0)
    index = table - number("<i", table)
    entry = 4 + 2 * field
    if entry >= number("<H", index) or not (within := number("<H", index + entry)):
        return 0
    vector = table + within + number("<I", table + within)
    blocks = np.frombuffer(footer, _BLOCK, number("<I", vector), vector + 4)
    return int((blocks["offset"] + blocks["header"] + blocks["body"]).max(initial=0))
