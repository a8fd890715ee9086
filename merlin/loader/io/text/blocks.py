"""Turn a file's bytes into blocks of whole lines in UTF-8."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from merlin.loader.io.text.options import MAX_LINE_BYTES, TextError, excerpt

BLOCK_BYTES = 4 * 2**20

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_SIGNATURES = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"\xef\xbb\xbf": "utf-8-sig",
    rb"(?:[^\0]\0){4}": "utf-16-le",
    rb"(?:\0[^\0]){4}": "utf-16-be",
}
# Whole words outside ASCII, or bytes that Windows-1252 does not use.
_NOT_WESTERN = rb"[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d]"
_NAME_THE_ENCODING = 'Pass its encoding, such as encoding="cp1252", "cp1251", "gbk" or "shift_jis".'


@dataclass(frozen=True)
class Block:
    """Whole lines, the last one ended too, and the number of the first in its file."""

    data: bytes
    first_line: int

    def line_at(self, position: int) -> int:
        ends = self.data.count(b"\n", 0, position)
        if b"\r" in self.data:
            ends += self.data.count(b"\r", 0, position) - self.data.count(b"\r\n", 0, position)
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


def read_blocks(
    chunks: Iterator[bytes], encoding: str | None, size: int, note: Callable[[str], None]
) -> Iterator[Block]:
    """Yield blocks of about `size` bytes. Where they end depends on the contents alone."""
    first = next(chunks, b"")
    chunks = itertools.chain([first], chunks)
    signed = (name for signature, name in _SIGNATURES.items() if re.match(signature, first))
    encoding = next(signed, encoding)
    if encoding is None:
        return _utf8_or_western(_cut(chunks, size), note)
    return _cut(_transcode(chunks, encoding), size)


def from_line(blocks: Iterable[Block], line: int) -> Iterator[Block]:
    """Leave out what comes before line number `line`."""
    for block in blocks:
        if block.first_line < line:
            ends = itertools.islice(re.finditer(rb"\r\n?|\n", block.data), line - block.first_line)
            block = block.after(max(end.end() for end in ends))
        if block.data:
            yield block


def arrow_input(data: bytes | memoryview) -> pa.BufferReader:
    """Copy to Arrow's memory: its threads can hang an exit if they hold Python's."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return pa.BufferReader(sink.getvalue())


def _cut(chunks: Iterable[bytes], size: int) -> Iterator[Block]:
    pending, line, whole = bytearray(), 1, 0
    for chunk in chunks:
        start = len(pending)
        pending += chunk
        # A final \r may be the first half of \r\n.
        last = max(pending.rfind(b"\n", start), pending.rfind(b"\r", start, -1))
        whole = max(whole, last + 1)
        if len(pending) - whole > MAX_LINE_BYTES:
            where = Block(bytes(pending[: whole + 240]), line).describe(whole)
            raise TextError(
                f"{where} is longer than the limit of {MAX_LINE_BYTES >> 20} MB. "
                "Save one row on each line."
            )
        if whole >= size:
            block = Block(bytes(pending[:whole]), line)
            del pending[:whole]
            line, whole = block.line_at(whole), 0
            yield block
    if pending:
        yield Block(bytes(pending if pending.endswith(b"\n") else pending + b"\n"), line)


def _transcode(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise TextError(f"it is not valid {encoding} ({error}). {_NAME_THE_ENCODING}") from error


def _utf8_or_western(blocks: Iterable[Block], note: Callable[[str], None]) -> Iterator[Block]:
    """Pass UTF-8 through, and accept Windows-1252 where accents are as sparse as in the West."""
    is_utf8, first_foreign = False, ""
    for block in blocks:
        if block.data.isascii():
            yield block
            continue
        is_utf8 = is_utf8 or not block.data.decode(errors="ignore").isascii()
        foreign = _first_foreign_line(block)
        first_foreign = first_foreign or foreign
        if first_foreign and (is_utf8 or re.search(_NOT_WESTERN, block.data)):
            raise TextError(f"{first_foreign} is not UTF-8. {_NAME_THE_ENCODING}")
        if foreign:
            note(f"{first_foreign} is not UTF-8, so Windows-1252 is assumed. {_NAME_THE_ENCODING}")
            block = Block(block.data.decode("cp1252").encode(), block.first_line)
        yield block


def _first_foreign_line(block: Block) -> str:
    try:
        block.data.decode()
    except UnicodeDecodeError as error:
        return f"line {block.line_at(error.start):,}"
    return ""
