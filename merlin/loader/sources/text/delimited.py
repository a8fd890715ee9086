"""Read CSV and its relatives as tables of text."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from merlin.loader.errors import TextError
from merlin.loader.sources.text.cells import MISSING
from merlin.loader.sources.text.dialect import (
    REST_ADVICE,
    Dialect,
    Row,
    detect_dialect,
    make_dialect,
    unescaped,
    whole_rows,
)
from merlin.loader.sources.text.header import find_header, is_number
from merlin.loader.sources.text.options import TextOptions
from merlin.loader.storage.text import (
    BLOCK_BYTES,
    INNER_RETURN,
    MAX_LINE_BYTES,
    Block,
    TextFile,
    excerpt,
    from_line,
    split_lines,
)

# Arrow splits on one byte, so this control character stands in for a longer separator.
_UNIT_SEPARATOR = b"\x1f"
# Each column of a block has a fixed cost, so wide files take larger blocks.
_BLOCK_BYTES_A_COLUMN = 2**14
_EMPTY_ADVICE = "Pass skip_empty_rows=False to read nulls there, or else skip_empty_rows=True."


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
        top = 1 + (options.skip_rows or 0)
        blocks = from_line(unescaped(text.blocks(2**20), options), top)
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
        if options.rest_in_last:
            last = len(options.names or next(row for row in sample if row.filled).cells) - 1
            join = dialect.sep.decode().join
            sample = [replace(r, cells=[*r.cells[:last], join(r.cells[last:])]) for r in sample]
        header, start = find_header(block, sample, options)
        rows = [row for row in sample if row.stop >= start and row.filled]
        commas_are_free = dialect.sep == b";" and "," not in options.list_sep.values()
        return cls(
            text,
            options,
            dialect,
            header,
            block.line_at(start) if start or hint else top,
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
        names, skips = self.names, self.options.skip_empty_rows
        yield pa.table([pa.array([], pa.string())] * len(names), names), 0  # If no row follows.
        size = min(max(BLOCK_BYTES, len(names) * _BLOCK_BYTES_A_COLUMN), MAX_LINE_BYTES)
        blocks = unescaped(self.text.blocks(size, advance), self.options)
        table, read = pa.table({}), self._split if self.options.rest_in_last else self._parse
        for block, is_untidy in whole_rows(from_line(blocks, self.first_line), self.dialect):
            table = read(block, names, is_untidy)
            if self.options.quote is None and self.dialect.quote and b'"' in block.data:
                self._refuse_joined_rows(block, table)
            if len(names) == 1 and skips is None and table[0].null_count:
                self._refuse_blank_lines(block)
            if self.is_padded:
                table = pa.table([_trim(column) for column in table.columns], names)
            if skips and len(names) > 1:
                table = table.filter(functools.reduce(pc.or_, map(pc.is_valid, table.columns)))
            yield table, len(block.data)
        if skips is None and names[1:] and {one[-2:].null_count for one in table.columns} == {2}:
            raise TextError(f"it ends in rows of only separators, as a sheet may. {_EMPTY_ADVICE}")

    def _refuse_blank_lines(self, block: Block) -> None:
        blank = rb"%b|(?:\A|\n|\r(?!\n))()(?=[\r\n])" % self.dialect.quoted
        for match in re.finditer(blank, block.data):
            if match.lastindex:
                raise TextError(f"line {block.line_at(match.end()):,} is blank. {_EMPTY_ADVICE}")

    def _refuse_joined_rows(self, block: Block, table: pa.Table) -> None:
        """Two stray quotes make one valid cell of the lines between them, which look like rows."""
        sep, gaps = self.dialect.sep.decode(), table.num_columns - 1
        if not gaps or len(table) == block.next_line - block.first_line:
            return
        for column in table.columns:
            if column.null_count == len(column):
                continue
            breaks = pc.count_substring_regex(column, r"[\r\n]+")
            fits = pc.equal(pc.count_substring(column, sep), pc.multiply(breaks, gaps))
            for row in table.filter(pc.and_(fits, pc.greater(breaks, 0)))[:100].to_pylist():
                cells = [cell or "" for cell in row.values()]
                lines = [line.split(sep) for line in re.split(r"[\r\n]+", sep.join(cells))]
                if _look_like_rows(lines, cells, sep):
                    raise TextError(
                        f"quotes join {len(lines):,} lines that look like rows into one, from "
                        f'{excerpt(sep.join(lines[0]))} on. Pass quote="" if quotes are ordinary '
                        "characters in this file, or quote='\"' to confirm it."
                    )

    def _split(self, block: Block, names: list[str], _: bool) -> pa.Table:
        """Split each line into no more cells than `names`. The last may be absent."""
        sep, quote, gaps = self.dialect.sep, self.dialect.quote, len(names) - 1
        if quote and any(edge + quote in b"\n" + block.data for edge in (sep, b"\n")):
            raise TextError('rest_in_last=True reads no cells in quotes. Pass quote="" as well.')
        lines = (lines := split_lines(block.data)).filter(pc.not_equal(lines, ""))
        rows = pc.split_pattern(lines, sep, max_splits=gaps)
        starts, widths = rows.offsets.to_numpy()[:-1], rows.value_lengths().to_numpy()
        for short in lines.filter(widths < gaps):
            raise TextError(f"the line {excerpt(short.as_py())} has too few cells. Mend it.")
        cells = pc.if_else(pc.equal(rows.values, ""), None, rows.values).cast(pa.string())
        places = (pa.array(starts + at, mask=widths <= at) for at in range(len(names)))
        return pa.table(list(map(cells.take, places)), names)

    def _parse(self, block: Block, names: list[str], is_untidy: bool) -> pa.Table:
        data, sep, quote = block.data, self.dialect.sep, self.dialect.quote
        quoted, padding = self.dialect.quoted, self.dialect.padding
        if is_untidy and padding and (b" " + quote in data or quote + b" " in data):
            start = rb"(?:\A|(?<=[\r\n])|(?<=%b))" % re.escape(sep)
            data = re.sub(rb"%b *+(%b) *+" % (start, quoted), rb"\1", data)
        if len(sep) > 1:
            if _UNIT_SEPARATOR in data:
                raise TextError(f"it holds the character \\x1f beside sep={sep.decode()!r}.")
            data = data.replace(sep, _UNIT_SEPARATOR)
        try:
            table = self._read(data, names)
        except pa.ArrowInvalid:
            table = self._parse_without_blank_lines(block, data, names)
        marks = {INNER_RETURN: b"\r"} if INNER_RETURN in data else {}
        if len(sep) > 1 and quote:  # A separator inside quotes was replaced too.
            marks[_UNIT_SEPARATOR] = sep
        for pair in marks.items():
            table = pa.table([pc.replace_substring(cells, *pair) for cells in table.columns], names)
        return table

    def _parse_without_blank_lines(self, block: Block, data: bytes, names: list[str]) -> pa.Table:
        sep = _UNIT_SEPARATOR if len(self.dialect.sep) > 1 else re.escape(self.dialect.sep)
        blank = rb"(?<![^\r\n])(?:[ \t\x1a%b]++|```)(?=[\r\n])" % sep
        nulls = rb"(?<![^\r\n])%b{%d}(?=[\r\n])" % (sep, len(names) - 1) if names[1:] else b"(?!)"
        kept = rb"(?<![^\r\n%b])(%b|%b)" % (sep, self.dialect.quoted, nulls)
        try:
            return self._read(re.sub(kept + b"|" + blank, rb"\1", data), names)
        except pa.ArrowInvalid as error:
            for row in self.dialect.rows(block.data):
                if row.filled and len(row.cells) != len(names):
                    rest = f" {REST_ADVICE}" if len(row.cells) > len(names) else ""
                    raise TextError(
                        f"{block.describe(row.start)} has {len(row.cells)} cells, not "
                        f"{len(names)}. Mend that line, or check sep= (it is "
                        f"{self.dialect.sep.decode()!r}) and skip_rows=.{rest}"
                    ) from None
            raise TextError(f"from line {block.first_line:,} on: {error}") from error

    def _read(self, data: bytes, names: list[str]) -> pa.Table:
        sep = self.dialect.sep
        return csv.read_csv(
            # A copy in Arrow's memory: its threads can hang an exit if they hold Python's.
            pa.scalar(data, pa.large_binary()).as_buffer(),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=(sep if len(sep) == 1 else _UNIT_SEPARATOR).decode(),
                quote_char=self.dialect.quote.decode() or False,
                newlines_in_values=True,
                ignore_empty_lines=bool(names[1:] or self.options.skip_empty_rows),
            ),
            csv.ConvertOptions(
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
