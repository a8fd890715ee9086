"""Separators and quotes: how a delimited file marks its cells, and how to tell."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from merlin.loader.io.text.options import MAX_COLUMNS, TextError, TextOptions

# On a tie the earlier wins: the later ones are common inside cells.
_SEPARATORS = ("\t", "\x01", "::", ";", ",", "|")
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 2**17


@dataclass(frozen=True)
class Row:
    """A row's cells, and where it lies in its block."""

    cells: list[str]
    start: int
    stop: int

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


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
            cells.append(text.decode())
            if not match[3] or len(cells) > MAX_COLUMNS:
                yield Row(cells, start, match.end())
                if match[3]:
                    return
                cells, start = [], match.end()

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
    widths = Counter(len(row.cells) for row in rows if row.filled)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def make_dialect(sep: str, quote: str | None) -> Dialect:
    if len(sep.encode()) == 1:
        return Dialect(sep.encode(), b'"' if quote is None else quote.encode())
    # Files use a long separator, as MovieLens does, so as to need no quotes.
    return Dialect(sep.encode(), (quote or "").encode())


def detect_dialect(data: bytes, options: TextOptions) -> Dialect:
    """Choose the separator that splits the most rows into the same number of cells."""
    if options.sep is not None:
        if len(options.sep) > 1 and options.sep.encode() not in data:
            raise TextError(f"it has no sep={options.sep!r}. Give the very text, not a pattern.")
        return make_dialect(options.sep, options.quote)
    present = [sep for sep in _SEPARATORS if sep.encode() in data]
    scores = {sep: _score(data, sep, options) for sep in present}
    best = max(scores, key=scores.__getitem__, default=",")
    if best in scores and scores[best].share:
        if best == ";" and scores.get(",") == scores[";"]:
            raise TextError('both ";" and "," could be its separator. Pass sep=";" or sep=",".')
        return make_dialect(best, options.quote)
    return make_dialect(_unproven_separator(data, options), options.quote)


@dataclass(frozen=True, order=True)
class _Score:
    fits_names: bool = False
    share: float = 0
    is_not_for_lists: bool = False


def _score(data: bytes, sep: str, options: TextOptions) -> _Score:
    rows = [row for row in make_dialect(sep, options.quote).sample(data) if row.filled]
    width = usual_width(rows)
    is_for_lists = sep in options.list_sep.values()
    if width < 2 or len(options.names or ()) == 1 or (is_for_lists and len(rows[0].cells) == 1):
        return _Score()
    share = sum(len(row.cells) == width for row in rows) / len(rows)
    return _Score(width == len(options.names or ()), share, not is_for_lists)


def _unproven_separator(data: bytes, options: TextOptions) -> str:
    """Choose for a file of one column, of numbers between spaces, or of uneven rows."""
    lines = data[:_SAMPLE_BYTES].strip().splitlines() or [b""]
    others = [sep for sep in (",", *_SEPARATORS) if sep not in options.list_sep.values()]
    if " " not in options.list_sep.values() and len(options.names or ()) != 1:
        numbers = rb"[-+.\deE]+( [-+.\deE]+)+ ?"
        if all(re.fullmatch(numbers, line) for line in lines[1:4] or lines):
            return " "
    return next((sep for sep in others if sep.encode() in lines[0]), others[0])
