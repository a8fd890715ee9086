"""Read CSV and its relatives as tables of text."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from merlin.loader.errors import TextError
from merlin.loader.io.text.cells import MISSING
from merlin.loader.io.text.dialect import (
    Dialect,
    Row,
    detect_dialect,
    make_dialect,
    unescaped,
    whole_rows,
)
from merlin.loader.io.text.header import find_header, is_number
from merlin.loader.io.text.options import TextOptions
from merlin.loader.storage.text import (
    BLOCK_BYTES,
    MAX_LINE_BYTES,
    Block,
    TextFile,
    arrow_input,
    excerpt,
    from_line,
)

# Arrow splits on one byte, so this control character stands in for a longer separator.
_UNIT_SEPARATOR = b"\x1f"
# Each column of a block has a fixed cost, so wide files take larger blocks.
_BLOCK_BYTES_A_COLUMN = 2**14


@dataclass(frozen=True)
class DelimitedFile:
    """A file whose first rows have been examined.

    `decimal_marks` holds the marks that those rows prove, and `is_padded` says that a space follows
    every separator.
    """

    text: TextFile
    options: TextOptions
    dialect: Dialect
    header: tuple[str, ...] = ()
    first_line: int = 1
    is_padded: bool = False
    decimal_marks: frozenset[str] = frozenset()

    @classmethod
    def examine(cls, text: TextFile, options: TextOptions) -> "DelimitedFile":
        blocks = from_line(unescaped(text.blocks(2**20), options), 1 + (options.skip_rows or 0))
        block = next((block for block in blocks if block.data.strip()), Block(b"", 1))
        block = block.after(block.match_end(rb"(?:[ \t]*+[\r\n])*"))
        if re.match(rb'\{\s*"[^"]*"\s*:', block.data):
            raise TextError('it looks like JSON. Pass engine="jsonl".')
        if hint := re.match(rb'"?sep=([^\r\n])"?[,;\t]*(?:\r\n?|\n)', block.data):  # For Excel.
            block = block.after(hint.end())
            dialect = make_dialect(options.sep or hint[1].decode(), options.quote)
        else:
            dialect = detect_dialect(block.data, options) if block.data else Dialect(b",", b"")
        sample = dialect.sample(block.data)
        if not any(row.filled for row in sample):
            if block.data.translate(None, b'" \t\r\n' + dialect.sep):
                raise TextError("it begins with many empty rows. Pass skip_rows=.")
            return cls(text, options, dialect)
        header, start = find_header(block, sample, options, text.note)
        rows = [row for row in sample if row.stop >= start and row.filled]
        commas_are_free = dialect.sep == b";" and "," not in options.list_sep.values()
        return cls(
            text,
            options,
            dialect,
            header,
            block.line_at(start),
            _is_padded(block, rows, dialect),
            _decimal_marks(rows) if commas_are_free and len(header) > 1 else frozenset(),
        )

    @property
    def names(self) -> list[str]:
        """The header's names, and for a column that has none its position."""
        names = list(self.header)
        for index in range(len(names)):
            name = f"column_{index}"
            while not names[index]:
                names[index], name = "" if name in names else name, name + "_"
        return names

    def tables(self, advance: Callable[[int], object]) -> Iterator[tuple[pa.Table, int]]:
        """Yield blocks of rows, each with its size. Cells are text, or null when empty."""
        if not self.header:
            return
        names, empty_rows, has_warned = self.names, 0, False
        yield pa.table([pa.array([], pa.string())] * len(names), names), 0  # If no row follows.
        size = min(max(BLOCK_BYTES, len(names) * _BLOCK_BYTES_A_COLUMN), MAX_LINE_BYTES)
        blocks = unescaped(self.text.blocks(size, advance), self.options)
        for block, is_untidy in whole_rows(from_line(blocks, self.first_line), self.dialect):
            table = self._parse(block, names, is_untidy)
            if (
                self.options.quote is None
                and self.dialect.quote
                and self.dialect.quote in block.data
            ):
                has_warned = has_warned or self._warn_of_joined_rows(block, table)
            if self.is_padded:
                table = pa.table([_trim(column) for column in table.columns], names)
            if len(names) > 1 and all(column.null_count for column in table.columns):
                filled = functools.reduce(pc.or_, map(pc.is_valid, table.columns))
                empty_rows += len(table) - pc.sum(filled).as_py()
                table = table.filter(filled)
            yield table, len(block.data)
        if empty_rows:
            self.text.note(f"rows that hold only separators are left out: {empty_rows:,}.")

    def _warn_of_joined_rows(self, block: Block, table: pa.Table) -> bool:
        """Two stray quotes make one valid cell of the lines between them, which look like rows."""
        sep, gaps = self.dialect.sep.decode(), table.num_columns - 1
        if not gaps or len(table) == block.next_line - block.first_line:
            return False
        for column in table.columns:
            if column.null_count == len(column):
                continue
            breaks = pc.count_substring_regex(column, r"[\r\n]+")
            fits = pc.equal(pc.count_substring(column, sep), pc.multiply(breaks, gaps))
            for row in table.filter(pc.and_(fits, pc.greater(breaks, 0)))[:100].to_pylist():
                cells = [cell or "" for cell in row.values()]
                lines = [line.split(sep) for line in re.split(r"[\r\n]+", sep.join(cells))]
                if _look_like_rows(lines, cells, sep):
                    self.text.note(
                        f"quotes join {len(lines):,} lines that look like rows into one, from "
                        f'{excerpt(sep.join(lines[0]))} on. Pass quote="" if quotes are ordinary '
                        "characters in this file, or quote='\"' to confirm it."
                    )
                    return True
        return False

    def _parse(self, block: Block, names: list[str], is_untidy: bool) -> pa.Table:
        data, sep, quote = block.data, self.dialect.sep, self.dialect.quote
        quoted, padding = self.dialect.quoted, self.dialect.padding
        if is_untidy and padding and _may_pad_quotes(data, self.dialect):
            start = rb"(?:\A|(?<=[\r\n])|(?<=%b))" % re.escape(sep)
            data = re.sub(rb"%b *+(%b) *+" % (start, quoted), rb"\1", data)
        if len(sep) > 1:
            if _UNIT_SEPARATOR in data:
                raise TextError(f"it holds the character \\x1f beside sep={sep.decode()!r}.")
            data = data.replace(sep, _UNIT_SEPARATOR)
        try:
            table = _read_csv(data, self.dialect, names)
        except pa.ArrowInvalid:
            table = self._parse_without_blank_lines(block, data, names)
        if len(sep) > 1 and quote:  # A separator inside quotes was replaced too.
            marks = _UNIT_SEPARATOR, sep
            return pa.table([pc.replace_substring(cells, *marks) for cells in table.columns], names)
        return table

    def _parse_without_blank_lines(self, block: Block, data: bytes, names: list[str]) -> pa.Table:
        blank = rb"(?<![^\r\n])(?:[ \t\x1a%b]++|```)(?=[\r\n])" % re.escape(self.dialect.sep)
        sep = _UNIT_SEPARATOR if len(self.dialect.sep) > 1 else re.escape(self.dialect.sep)
        kept = rb"(?<![^\r\n%b])(%b)" % (sep, self.dialect.quoted)
        try:
            return _read_csv(re.sub(kept + b"|" + blank, rb"\1", data), self.dialect, names)
        except pa.ArrowInvalid as error:
            for row in self.dialect.rows(block.data):
                if row.filled and len(row.cells) != len(names):
                    raise TextError(
                        f"{block.describe(row.start)} has {len(row.cells)} cells, not "
                        f"{len(names)}. Mend that line, or check sep= (it is "
                        f"{self.dialect.sep.decode()!r}) and skip_rows=."
                    ) from None
            raise TextError(f"from line {block.first_line:,} on: {error}") from error


def _read_csv(data: bytes, dialect: Dialect, names: list[str]) -> pa.Table:
    return pyarrow.csv.read_csv(
        arrow_input(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=(dialect.sep if len(dialect.sep) == 1 else _UNIT_SEPARATOR).decode(),
            quote_char=dialect.quote.decode() or False,
            newlines_in_values=True,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _look_like_rows(lines: list[list[str]], joined: list[str], sep: str) -> bool:
    """Whether the lines are as wide as the row that they make up, and have numbers where it has."""
    if any(len(line) != len(joined) for line in lines):
        return False
    numbers = [index for index, cell in enumerate(joined) if is_number(cell)]
    if not numbers:
        return sep != ","  # Prose has commas too.
    values = [[line[index] for index in numbers if line[index] not in MISSING] for line in lines]
    return all(cells and all(map(is_number, cells)) for cells in values)


def _may_pad_quotes(data: bytes, dialect: Dialect) -> bool:
    return b" " + dialect.quote in data or dialect.quote + b" " in data


def _trim(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = pc.ascii_trim(cells, " ")
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _is_padded(block: Block, rows: list[Row], dialect: Dialect) -> bool:
    text = re.sub(dialect.quoted, b"\n", block.data[rows[0].start : rows[-1].stop])
    sep = re.escape(dialect.sep)
    unspaced = rb"%b(?![ \r\n]|%b)" % (sep, sep)
    return dialect.sep + b" " in text and not re.search(unspaced, text)


def _decimal_marks(rows: list[Row]) -> frozenset[str]:
    """Return the marks that cannot be separating thousands: those of 2,5 and 0.125, not 1,234."""
    grouped_only = r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*$"
    proof = re.compile(rf"[-+]?(?!{grouped_only})(?:\d{{1,3}}(?:[.,\s']\d{{3}})+|\d+)([.,])\d+")
    matches = (proof.fullmatch(cell.strip()) for row in rows for cell in row.cells)
    return frozenset(match[2] for match in matches if match)
