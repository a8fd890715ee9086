"""The one way to open text: any store, compression, encoding and line end."""

import bz2
import codecs
import contextlib
import gzip
import itertools
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.errors import TextError
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import is_damage

BLOCK_BYTES = 4 * 2**20
MAX_LINE_BYTES = 32 * 2**20

# Whole words outside ASCII, or bytes that Windows-1252 does not use.
_NOT_WESTERN = rb"[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d]"
_NAME_THE_ENCODING = 'Pass its encoding, such as encoding="cp1252", "cp1251", "gbk" or "shift_jis".'

_CHUNK_BYTES = 2**18
_OTHER_FORMATS = {
    rb"PAR1\x15": 'a Parquet file. Pass engine="parquet"',
    rb"ARROW1\0": "an Arrow file. Rename it to end in .arrow",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
}


@dataclass(frozen=True)
class Block:
    """Whole lines, the last one ended too, and the number of the first in its file."""

    data: bytes
    first_line: int

    def count(self, byte: bytes, stop: int | None = None) -> int:
        """As `bytes.count` does for one byte, but several times faster."""
        data = np.frombuffer(self.data, np.uint8)[:stop]
        starts = range(0, len(data), _CHUNK_BYTES)  # In parts, which stay in the cache.
        parts = (data[start : start + _CHUNK_BYTES] for start in starts)
        return sum(int(np.count_nonzero(part == ord(byte))) for part in parts)

    @cached_property
    def next_line(self) -> int:
        return self.line_at(len(self.data))

    def line_at(self, position: int) -> int:
        ends = self.count(b"\n", position)
        if b"\r" in self.data:
            data = np.frombuffer(self.data, np.uint8)[:position]
            after = np.flatnonzero(data == ord("\r")) + 1
            ends += int(np.count_nonzero(data.take(after, mode="clip") != ord("\n")))
        return self.first_line + ends

    def after(self, position: int) -> "Block":
        return Block(self.data[position:], self.line_at(position))

    def match_end(self, pattern: bytes) -> int:
        match = re.match(pattern, self.data)
        return match.end() if match else 0

    def describe(self, position: int) -> str:
        """Name and quote the line that begins at `position`."""
        text = re.split(rb"[\r\n]", self.data[position : position + 240])[0]
        return f"line {self.line_at(position):,} ({excerpt(text)})"


@dataclass(frozen=True)
class TextFile:
    """A file of text, and in `notes` what had to be assumed in reading it."""

    file: File
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)

    def blocks(self, size: int, advance: Callable[[int], object] = int) -> Iterator[Block]:
        """Yield UTF-8 in blocks of about `size` bytes, whose ends depend on the contents alone.

        `advance` is told how many more stored bytes have been read.
        """
        chunks = self._chunks(advance)
        first = next(chunks, b"")
        chunks = itertools.chain([first], chunks)
        if encoding := _evident_encoding(first) or self.encoding:
            return _cut(_transcode(chunks, encoding), size)
        return _utf8_or_western(_cut(chunks, size), self.note)

    def read(self, limit: int | None = None) -> str:
        """The whole text, unless it has more than `limit` bytes. It must be in a form of Unicode.

        Ids and names are matched exactly, so Windows-1252 is not assumed here.
        """
        content = bytearray()
        for chunk in self._chunks(int):
            content += chunk
            if limit is not None and len(content) > limit:
                raise TextError(f"it is larger than the limit of {limit >> 20} MiB.")
        try:
            return content.decode(_evident_encoding(bytes(content[:8])) or "utf-8")
        except UnicodeDecodeError as error:
            raise TextError(
                f"it is not UTF-8 text (byte {error.start}). Save it as UTF-8."
            ) from None

    def note(self, message: str) -> None:
        """Keep a warning for the user."""
        if (message := f"{self.file.name}: {message}") not in self.notes:
            self.notes.append(message)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except TextError as error:
            raise ValueError(f"Cannot read {self.file.name}: {error}") from error.__cause__

    def _chunks(self, advance: Callable[[int], object]) -> Iterator[bytes]:
        try:
            with self.file.stream() as stored:
                stream, position = _unpack(stored), 0
                chunk = stream.read(_CHUNK_BYTES)
                for signature, remedy in _OTHER_FORMATS.items():
                    if re.match(signature, chunk):
                        raise TextError(f"it is not text but {remedy}.")
                while chunk:
                    advance(stored.tell() - position)
                    position = stored.tell()
                    yield chunk
                    chunk = stream.read(_CHUNK_BYTES)
        except Exception as error:
            if not is_damage(error):
                raise
            raise TextError(f"it is cut short or damaged ({error}). Fetch it again.") from error


def excerpt(text: str | bytes) -> str:
    """Quote the start of a line or value for a message."""
    start = text[:240].decode(errors="replace") if isinstance(text, bytes) else text
    return repr(start if len(start) <= 60 else start[:57] + "...")


def split_lines(data: bytes) -> pa.Array:
    """The text between line ends of any kind."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten()


def from_line(blocks: Iterable[Block], line: int) -> Iterator[Block]:
    """Leave out what comes before line number `line`."""
    for block in blocks:
        if block.first_line < line:
            ends = itertools.islice(re.finditer(rb"\r\n?|\n", block.data), line - block.first_line)
            block = block.after(max(end.end() for end in ends))
        if block.data:
            yield block


def arrow_input(data: bytes) -> pa.BufferReader:
    """Copy to Arrow's memory: its threads can hang an exit if they hold Python's."""
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pa.BufferReader(buffer)


def _unpack(file: IO[bytes]) -> Any:
    """Decompress according to the first bytes, since names often mislead."""
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file, mode="rb")
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", start):
        return bz2.BZ2File(file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if re.match(rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", start):
        return pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd")
    if start.startswith(b"\x04\x22\x4d\x18"):
        return pa.CompressedInputStream(pa.PythonFile(file, "r"), "lz4")
    if start.startswith(b"PK\x03\x04"):
        return _only_member(zipfile.ZipFile(file))
    return file


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
    if "[Content_Types].xml" in names:
        raise TextError("it is not text but an Excel workbook. Save it as CSV.")
    if len(names) != 1:
        raise TextError(f"the archive holds {len(names)} files, not one. Unpack it.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise TextError(f"the archive cannot be opened ({error}). Unpack it.") from error


def _evident_encoding(start: bytes) -> str | None:
    """The encoding that a byte order mark, or the zeros of UTF-16 or UTF-32, give away."""
    found = json.detect_encoding(start)
    # One zero proves no byte order: U+4E00 in one looks like "N" in the other.
    is_doubtful = found.endswith(("le", "be")) and json.detect_encoding(start[4:8]) != found
    return None if found == "utf-8" or is_doubtful else found


def _cut(chunks: Iterable[bytes], size: int) -> Iterator[Block]:
    # The chunks of whole lines and their size, and those of the line that has no end yet.
    lines: list[bytes | memoryview] = []
    rest: list[bytes | memoryview] = []
    number, whole = 1, 0
    for chunk in chunks:
        end = chunk.rfind(b"\n") + 1
        end = max(end, chunk.rfind(b"\r", end, -1) + 1)  # A final \r may be half of \r\n.
        if end:
            whole += end + sum(map(len, rest))
            lines, rest = [*lines, *rest, memoryview(chunk)[:end]], []
        rest.append(chunk[end:])
        if sum(map(len, rest)) > MAX_LINE_BYTES:
            where = Block(b"".join([*lines, *rest]), number).describe(whole)
            raise TextError(
                f"{where} is longer than the limit of {MAX_LINE_BYTES >> 20} MB. "
                "Save one row on each line."
            )
        if whole >= size:
            block = Block(b"".join(lines), number)
            lines, number, whole = [], block.next_line, 0
            yield block
    if last := b"".join([*lines, *rest]):
        yield Block(last if last.endswith(b"\n") else last + b"\n", number)


def _transcode(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise TextError(f"it is not valid {encoding} ({error}). {_NAME_THE_ENCODING}") from error


def _utf8_or_western(blocks: Iterable[Block], note: Callable[[str], None]) -> Iterator[Block]:
    """Pass UTF-8 through, and accept Windows-1252 where accents are as sparse as in the West."""
    is_utf8, fault = False, ""
    for block in blocks:
        if not block.data.isascii():
            try:
                pa.array([block.data], pa.binary()).cast(pa.string())
                is_utf8 = True
            except pa.ArrowInvalid:
                is_utf8 = is_utf8 or not block.data.decode(errors="ignore").isascii()
                valid = re.split("[\udc80-\udcff]", block.data.decode(errors="surrogateescape"))[0]
                fault = fault or f"line {block.line_at(len(valid.encode())):,} is not UTF-8"
            if fault and (is_utf8 or re.search(_NOT_WESTERN, block.data)):
                raise TextError(f"{fault}. {_NAME_THE_ENCODING}")
            if fault:
                note(f"{fault}, so Windows-1252 is assumed. {_NAME_THE_ENCODING}")
                block = Block(block.data.decode("cp1252").encode(), block.first_line)
        yield block
