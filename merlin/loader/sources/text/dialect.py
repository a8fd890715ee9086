"""Separators and quotes: how a delimited file marks its cells, how to tell, and where rows end."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import multimode

import numpy as np

from merlin.loader.arrow.fields import MAX_COLUMNS
from merlin.loader.errors import TextError
from merlin.loader.kernels.memory import empty
from merlin.loader.sources.text.options import TextOptions
from merlin.loader.storage.text import MAX_LINE_BYTES, Block, as_text

COMMENT = re.compile(rb"# (?!of )[^\r\n]*[\r\n]+")  # "# of clicks" is a name.
REST_ADVICE = "Pass rest_in_last=True if the last column takes the rest of each line."
# On a tie the earlier wins: the later ones are common inside cells.
_SEPARATORS = ("\t", "\x01", "::", ";", ",", "|")
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 2**17
_QUOTE_ADVICE = (
    'Pass quote="" if quotes are ordinary characters in this file, or escape="\\\\" if it writes '
    'them as \\", as Spark does.'
)


@dataclass(frozen=True)
class Row:
    """A row's cells, and where it lies in its block."""

    cells: list[str]
    start: int
    stop: int

    @cached_property
    def filled(self) -> list[str]:
        return list(filter(str.strip, self.cells))


@dataclass(frozen=True)
class Dialect:
    """`quote` is empty where quotes are ordinary characters."""

    sep: bytes
    quote: bytes

    @property
    def quoted(self) -> bytes:
        """The pattern of a value in quotes, within which a quote is doubled."""
        if not self.quote:
            return rb"(?!)"
        return rb'(?>"[^"]*(?:""[^"]*)*")'.replace(b'"', self.quote)

    @property
    def padding(self) -> bytes:
        """The pattern of the spaces that may surround a value in quotes."""
        return b"" if self.sep == b" " else b" *+"

    def rows(self, data: bytes) -> Iterator[Row]:
        """Split rows in Python, for samples and messages. Stops at a row that is too wide."""
        sep = re.escape(self.sep)
        bare = rb"[^%b\r\n]*+" % sep if len(self.sep) == 1 else rb"[^\r\n]*?"
        cell = rb"(?:%b(%b)%b|(%b))" % (self.padding, self.quoted, self.padding, bare)
        cells, start = [], 0
        for match in re.finditer(cell + rb"(?:(%b)|\r\n?|\n)" % sep, data):
            text = match[1][1:-1].replace(2 * self.quote, self.quote) if match[1] else match[2]
            cells.append(as_text(text))
            if not match[3] or len(cells) > MAX_COLUMNS:
                yield Row(cells, start, match.end())
                if match[3]:
                    return
                cells, start = [], match.end()

    def tidy_rows(self, data: bytes) -> int | None:
        """Return the size of the whole rows, if each quote is doubled or at the edge of a cell."""
        if not self.quote or self.quote not in data:
            return len(data)
        text = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(np.equal(text, ord(self.quote), empty(text.shape, bool)))
        is_edge = np.zeros(256, bool)
        is_edge[list(b"\r\n" + self.quote + self.sep)] = len(self.sep) == 1
        # The last byte is a line end, so it serves for the one before the first too.
        quotes_and_sides = (quotes[::2], -1), (quotes[1::2], 1)
        if not all(is_edge.take(text.take(at + side)).all() for at, side in quotes_and_sides):
            return None
        if len(quotes) % 2 == 0:
            return len(data)
        ends = np.flatnonzero((text == ord("\n")) | (text == ord("\r")))
        return int(ends[np.searchsorted(quotes, ends) % 2 == 0].max(initial=-1)) + 1

    def sample(self, data: bytes) -> list[Row]:
        """Return the first rows, blank ones included."""
        rows: list[Row] = []
        for row in itertools.islice(self.rows(data), _SAMPLE_ROWS):
            rows.append(row)
            if row.stop > _SAMPLE_BYTES and len(rows) >= 5:
                break
        return rows


def usual_width(rows: list[Row]) -> int:
    """Return the commonest number of cells, and of equally common numbers the largest."""
    return max(multimode(len(row.cells) for row in rows if row.filled), default=0)


def make_dialect(sep: str, quote: str | None) -> Dialect:
    # Files use a long separator, as MovieLens does, so as to need no quotes.
    usual = '"' if len(sep.encode()) == 1 else ""
    return Dialect(sep.encode(), (usual if quote is None else quote).encode())


def detect_dialect(data: bytes, options: TextOptions) -> Dialect:
    """Choose the separator that splits the most rows into the same number of cells."""
    if options.sep is not None:
        if len(options.sep) > 1 and options.sep.encode() not in data:
            raise TextError(f"it has no sep={options.sep!r}. Give the very text, not a pattern.")
        return make_dialect(options.sep, options.quote)
    data = re.sub(rb"\A(?:%b)+(?=[-+.\d])" % COMMENT.pattern, b"", data)
    present = [sep for sep in _SEPARATORS if sep.encode() in data]
    scores = {sep: _score(data, sep, options) for sep in present}
    best = max(scores, key=scores.__getitem__, default=",")
    if best in scores and any(scores[best]):
        if best == ";" and scores.get(",") == scores[";"]:
            raise TextError('both ";" and "," could be its separator. Pass sep=";" or sep=",".')
        return make_dialect(best, options.quote)
    return make_dialect(_unproven_separator(data, options), options.quote)


def unescaped(blocks: Iterable[Block], options: TextOptions) -> Iterator[Block]:
    """Rewrite quotes that follow the escape character as doubled quotes."""
    escape, quote = (options.escape or "").encode(), (options.quote or '"').encode()
    for block in blocks:
        if escape:  # UTF-8 has no byte 0xff, so that can stand for an escaped escape meanwhile.
            data = block.data.replace(2 * escape, b"\xff").replace(escape + quote, 2 * quote)
            block = Block(data.replace(b"\xff", escape), block.first_line)
        yield block


def whole_rows(blocks: Iterable[Block], dialect: Dialect) -> Iterator[tuple[Block, bool]]:
    """Cut the blocks outside quotes, and refuse a stray quote, with which Arrow would eat rows.

    With each block comes whether spaces might surround a value in quotes.
    """
    sep, padding = re.escape(dialect.sep), dialect.padding
    bare = rb"[^%b\r\n]*+" % sep if len(dialect.sep) == 1 else rb"(?:(?!%b)[^\r\n])*" % sep
    opening = padding + dialect.quote
    cell = rb"(?>%b%b%b|(?!%b)%b)" % (padding, dialect.quoted, padding, opening, bare)
    rows = rb"(?:(?>(?:%b%b)*%b[\r\n]))*" % (cell, sep, cell)
    unfinished = rb"(?:%b%b)*%b(?>[^Q]*(?:QQ[^Q]*)*)\Z".replace(b"Q", dialect.quote or b'"')
    rest = Block(b"", 0)
    for block in blocks:
        if rest.data:
            block = Block(rest.data + block.data, rest.first_line)
        tidy = dialect.tidy_rows(block.data)
        if tidy == len(block.data):
            rest = Block(b"", 0)
            yield block, False
            continue
        end = block.match_end(rows) if tidy is None else tidy
        rest = block.after(end)
        if rest.data and not re.match(unfinished % (cell, sep, opening), rest.data):
            raise TextError(f"{rest.describe(0)} has text after a closing quote. {_QUOTE_ADVICE}")
        if end:
            yield Block(block.data[:end], block.first_line), tidy is None
        if len(rest.data) > MAX_LINE_BYTES:
            break
    if rest.data:
        raise TextError(
            f"{rest.describe(0)} opens a quote that does not close within the file or the limit "
            f"of {MAX_LINE_BYTES >> 20} MB a row. {_QUOTE_ADVICE}"
        )


def _score(data: bytes, sep: str, options: TextOptions) -> tuple[bool, float, bool]:
    """Whether the width fits `names`, the share of rows that have it, and if `sep` is free."""
    rows = [row for row in make_dialect(sep, options.quote).sample(data) if row.filled]
    width = usual_width(rows)
    is_for_lists = sep in options.list_sep.values()
    if width < 2 or len(options.names or ()) == 1 or (is_for_lists and len(rows[0].cells) == 1):
        return False, 0, False
    share = sum(len(row.cells) == width for row in rows) / len(rows)
    return width == len(options.names or ()), share, not is_for_lists


def _unproven_separator(data: bytes, options: TextOptions) -> str:
    """Choose for a file of one column, of numbers between spaces, or of uneven rows."""
    lines = data[:_SAMPLE_BYTES].strip().splitlines() or [b""]
    others = [sep for sep in (",", *_SEPARATORS) if sep not in options.list_sep.values()]
    if " " not in options.list_sep.values() and len(options.names or ()) != 1:
        numbers = rb"[-+.\deE]+( [-+.\deE]+)+ ?"
        if all(re.fullmatch(numbers, line) for line in lines[1:4] or lines):
            return " "
    return next((sep for sep in others if sep.encode() in lines[0]), others[0])
