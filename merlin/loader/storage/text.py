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
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.errors import TextError
from merlin.loader.storage.file import File
from merlin.loader.storage.formats import other_than_text
from merlin.loader.storage.remote import is_damage

BLOCK_BYTES = 4 * 2**20
MAX_LINE_BYTES = 32 * 2**20
# In a block, stands for a carriage return that is text and ends no line. UTF-8 has no such byte.
INNER_RETURN = b"\xfe"
_CHUNK_BYTES = 2**18
_PACKINGS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),
    rb"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
    rb"PK\x03\x04": lambda file: _only_member(zipfile.ZipFile(file)),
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
        return self.first_line + self.count(b"\n", position) + self.lone_returns(position)

    def lone_returns(self, stop: int | None = None) -> int:
        if b"\r" not in self.data:
            return 0
        data = np.frombuffer(self.data, np.uint8)[:stop]
        after = np.flatnonzero(data == ord("\r")) + 1
        return int(np.count_nonzero(data.take(after, mode="clip") != ord("\n")))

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
    file: File
    encoding: str | None = None
    remedy: str = 'Pass its encoding, such as encoding="cp1252", "cp1251", "gbk" or "shift_jis".'

    def blocks(self, size: int, advance: Callable[[int], object] = int) -> Iterator[Block]:
        """Yield UTF-8 in blocks of about `size` bytes, whose ends depend on the contents alone.

        `advance` is told how many more stored bytes have been read.
        """
        chunks = self._chunks(advance)
        first = next(chunks, b"")
        encoding = self.encoding or json.detect_encoding(first)
        texts = _in_utf8(itertools.chain([first], chunks), encoding)
        return _cut(texts, size, f"is not {encoding.upper()}. {self.remedy}")

    def read(self, limit: int) -> str:
        """The whole text, unless it has more than `limit` bytes."""
        content = bytearray()
        for block in self.blocks(_CHUNK_BYTES):
            content += block.data
            if len(content) > limit:
                raise TextError(f"it is larger than the limit of {limit >> 20} MiB.")
        return as_text(content).removesuffix("\n")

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
                if what := other_than_text(chunk):
                    raise TextError(f"it is not text but {what}.")
                while chunk:
                    advance(stored.tell() - position)
                    position = stored.tell()
                    yield chunk
                    chunk = stream.read(_CHUNK_BYTES)
        except Exception as error:
            if not is_damage(error):
                raise
            raise TextError(f"it is cut short or damaged ({error}). Fetch it again.") from error


def as_text(data: bytes | bytearray) -> str:
    return data.replace(INNER_RETURN, b"\r").decode(errors="replace")


def excerpt(text: str | bytes) -> str:
    """Quote the start of a line or value for a message."""
    start = as_text(text[:240]) if isinstance(text, bytes) else text
    return repr(start if len(start) <= 60 else start[:57] + "...")


def split_lines(data: bytes) -> pa.Array:
    """The lines of a block's data."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    whole = pa.array([data.replace(INNER_RETURN, b"\r")], pa.large_string())
    return pc.split_pattern(whole, "\n").flatten()


def from_line(blocks: Iterable[Block], line: int) -> Iterator[Block]:
    """Leave out what comes before line number `line`."""
    for block in blocks:
        if block.first_line < line:
            ends = itertools.islice(re.finditer(rb"\r\n?|\n", block.data), line - block.first_line)
            block = block.after(max(end.end() for end in ends))
        if block.data:
            yield block


def _unpack(file: IO[bytes]) -> Any:
    """Decompress according to the first bytes, since names often mislead."""
    start = file.read(10)
    file.seek(0)
    unpack = next((unpack for magic, unpack in _PACKINGS.items() if re.match(magic, start)), None)
    return unpack(file) if unpack else file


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


def _in_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Whole characters. What is UTF-8 already is checked, but not encoded again."""
    if codecs.lookup(encoding).name != "utf-8":
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
        return
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        _, whole = codecs.utf_8_decode(data, "strict", False)
        rest = data[whole:]
        if whole:
            yield data[:whole]
    rest.decode()  # Raises if the file ends within a character.


def _cut(texts: Iterable[bytes], size: int, fault: str) -> Iterator[Block]:
    # The chunks of whole lines and their size, and those of the line that has no end yet.
    lines: list[bytes | memoryview] = []
    rest: list[bytes | memoryview] = []
    number, whole, ends_in_returns = 1, 0, False

    def so_far(more: bytes = b"") -> Block:
        block = Block(b"".join([*lines, *rest, more]), number)
        return block if ends_in_returns else _with_inner_returns(block)

    try:
        for index, text in enumerate(texts):
            chunk = text if index else text.removeprefix(codecs.BOM_UTF8)
            ends_in_returns = ends_in_returns if index else _ends_in_returns(chunk)
            end = chunk.rfind(b"\n") + 1
            if ends_in_returns:  # A final \r may be half of \r\n.
                end = max(end, chunk.rfind(b"\r", end, -1) + 1)
            if end:
                whole += end + sum(map(len, rest))
                lines, rest = [*lines, *rest, memoryview(chunk)[:end]], []
            if whole >= size:
                yield (block := so_far())
                lines, number, whole = [], block.next_line, 0
            rest.append(chunk[end:])
            if sum(map(len, rest)) > MAX_LINE_BYTES:
                raise TextError(
                    f"{so_far().describe(whole)} is longer than the limit of "
                    f"{MAX_LINE_BYTES >> 20} MB. Save one row on each line."
                )
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            rest.append(error.object[: error.start].decode(error.encoding, "replace").encode())
        raise TextError(f"line {so_far().next_line:,} {fault}") from error
    if lines or any(rest):
        yield so_far(b"\n" if any(rest) else b"")


def _ends_in_returns(start: bytes) -> bool:
    """Whether the first line, and most others, end in \\r alone, as on an old Mac."""
    bare = re.sub(rb'"[^"]*"', b"", start) if b"\r" in start else b""
    return bool(re.match(rb"[^\r\n]*\r++(?!\n)", bare)) and bare.count(b"\r") > bare.count(b"\n")


def _with_inner_returns(block: Block) -> Block:
    if not block.lone_returns():
        return block
    data = re.sub(rb"\r(?<!\r\r)\r*+(?!\n)", lambda run: INNER_RETURN * len(run[0]), block.data)
    return replace(block, data=data)
