"""Find the column names, and the first row of data, among a delimited file's first rows."""

import re
from collections import Counter
from dataclasses import replace

from merlin.loader.arrow.fields import MAX_COLUMNS
from merlin.loader.errors import TextError
from merlin.loader.sources.text.cells import MISSING
from merlin.loader.sources.text.dialect import COMMENT, REST_ADVICE, Row, usual_width
from merlin.loader.sources.text.options import TextOptions, too_many_columns
from merlin.loader.storage.text import Block, as_text

_NUMBER_OR_DATE = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ ]*(?:[eET][-+\d:.]+Z?)?")

_Header = tuple[tuple[str, ...], int]


def find_header(block: Block, sample: list[Row], options: TextOptions) -> _Header:
    """The names, with "" for a column that has none, and the byte at which the data begins."""
    if any(len(row.cells) > MAX_COLUMNS for row in sample):
        raise too_many_columns()
    rows = [row for row in sample if row.filled]
    if comments := _comments_above_numbers(block, rows):
        return _commented_header(block, rows[:comments], rows[comments:], options)
    if options.names is not None or options.header is False:
        return _given_names(block, rows, options)
    if len(rows) > 1 and all(row.cells[len(rows[0].cells) :] == [""] for row in rows[1:]):
        rows[0].cells.append("")  # Each line but the header ends with a separator.
    if options.skip_rows is None:
        _refuse_title(block, rows)
    if options.header is None:
        _check_is_header(block, rows)
    return _checked_names(rows[0].cells, block.describe(rows[0].start)), rows[0].stop


def is_number(cell: str) -> bool:
    """Dates count too."""
    return _NUMBER_OR_DATE.fullmatch(cell.strip()) is not None


def _checked_names(cells: list[str], where: str) -> tuple[str, ...]:
    names = tuple(cell.strip() for cell in cells)
    if any("\0" in name for name in names):
        raise TextError(f"{where} is not text. If the file is UTF-16 or UTF-32, pass encoding=.")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise TextError(
                f"{where} names {count} columns {name!r}. Pass names=[...], and header=True if "
                "that line is a header."
            )
    return names


def _comments_above_numbers(block: Block, rows: list[Row]) -> int:
    """Count the lines that begin with "# ", as `np.savetxt` writes its header."""
    count = next((at for at, row in enumerate(rows) if not COMMENT.match(block.data, row.start)), 0)
    return count if _has_numbers(rows[count]) else 0


def _commented_header(
    block: Block, comments: list[Row], rows: list[Row], options: TextOptions
) -> _Header:
    """The last comment holds the names, though not always between the file's own separators."""
    last = comments[-1]
    if options.names is not None or options.header is False:
        return _given_names(block, rows, replace(options, header=False))[0], last.stop
    text, where = as_text(block.data[last.start + 2 : last.stop]), block.describe(last.start)
    own = [last.cells[0][2:], *last.cells[1:]] if last.cells[0] != "#" else last.cells[1:]
    for cells in text.split(","), own, text.split():
        if len(cells) == usual_width(rows):
            return _checked_names(cells, where), last.stop
    raise TextError(
        f"{where} is a comment, and does not name its {usual_width(rows)} columns. Pass "
        "names=[...], or header=False to number them."
    )


def _given_names(block: Block, rows: list[Row], options: TextOptions) -> _Header:
    width = usual_width(rows)
    names = options.names or tuple(f"column_{index}" for index in range(width))
    if len(names) != width and len(names) != len(rows[0].cells):
        if len(names) > width or any("".join(row.cells[len(names) :]).strip() for row in rows):
            rest = f" {REST_ADVICE}" * (len(names) < width)
            raise TextError(
                f"it has {width} columns but names= has {len(names)}. Check sep=.{rest}"
            )
        names += ("",) * (width - len(names))
    if options.header is not None:
        return names, rows[0].stop if options.header else 0
    first, given = _folded(rows[0].cells), _folded(names)
    if first == given:
        return names, rows[0].stop
    if not _has_numbers(rows[0]) and (_words_above_numbers(rows) or sorted(first) == sorted(given)):
        raise TextError(
            f"{block.describe(rows[0].start)} looks like a header. Pass header=True to replace it "
            "with names=, or header=False if it is data."
        )
    return names, 0


def _refuse_title(block: Block, rows: list[Row]) -> None:
    width = usual_width(rows)
    used = len({index for row in rows for index, cell in enumerate(row.cells) if cell.strip()})

    def is_full(row: Row) -> bool:
        if len(row.cells) != width or row.cells[0].startswith("# "):
            return False
        unnamed_index = not row.cells[0].strip()
        return len(row.filled) + unnamed_index >= min(used, width, 3)

    index = next((index for index, row in enumerate(rows) if is_full(row)), 0)
    if index and not _has_numbers(rows[index]):
        raise TextError(
            f"{block.describe(rows[0].start)} looks like a title. Pass "
            f"skip_rows={block.line_at(rows[index].start) - 1} if the header is "
            f"{block.describe(rows[index].start)}, or else skip_rows=0, and check sep=."
        )


def _check_is_header(block: Block, rows: list[Row]) -> None:
    has_values = _has_numbers(rows[0]) and not _is_index_and_labels(rows)
    if has_values or (not _words_above_numbers(rows) and _is_like_rows_below(rows)):
        raise TextError(
            f"{block.describe(rows[0].start)} looks like data, not a header. Pass names=[...], or "
            "header=False to number the columns, or header=True if it is the header."
        )
    if len(rows) > 3 and not _has_numbers(rows[1]) and _words_above_numbers(rows[1:]) > 1:
        line = block.line_at(rows[1].start)
        raise TextError(
            f"{block.describe(rows[1].start)} looks like units or a second header. Pass "
            f"skip_rows={line - 1} if it holds the names, names=[...] with skip_rows={line} to "
            "leave it out, or header=True if it is data."
        )


def _is_like_rows_below(rows: list[Row]) -> bool:
    """Whether a cell of the first row recurs in its column, or has the form of most there."""
    first = rows[0].cells
    below = [row.cells for row in rows[1:] if len(row.cells) == len(first) and row.cells != first]
    return any(
        cell in rest or 2 * list(map(_form, rest)).count(_form(cell)) > len(rest)
        for cell, *rest in zip(first, *below, strict=True)
        if cell.strip()
    )


def _form(cell: str) -> str | int:
    """What the ids, links or labels of one column have in common."""
    if mark := re.search(r"://|@", cell):
        return mark[0]
    if re.fullmatch(r"(?=.*\d\D+\d|.*\d{4})[-\w]{8,}", cell[:64]):
        return len(cell)
    return re.sub(r"\d+", "0", cell)


def _is_index_and_labels(rows: list[Row]) -> bool:
    """Whether the first row is like `id,0,1,2`, as pandas heads the columns of an array."""
    numbers = [cell for cell in rows[0].cells if is_number(cell)]
    return numbers == [str(n) for n in range(len(numbers))] and _words_above_numbers(rows) > 0


def _words_above_numbers(rows: list[Row]) -> int:
    """Count the columns that hold a word in the first row and only numbers below it."""
    below = [row.cells for row in rows[1:] if len(row.cells) == len(rows[0].cells)]
    count = 0
    for first, *rest in zip(rows[0].cells, *below, strict=True):
        values = [cell for cell in rest if cell.strip() not in MISSING]
        is_word = first.strip() not in MISSING and not is_number(first)
        count += is_word and bool(values) and all(map(is_number, values))
    return count


def _has_numbers(row: Row) -> bool:
    return any(map(is_number, row.cells))


def _folded(cells: list[str] | tuple[str, ...]) -> list[str]:
    return [cell.strip().casefold() for cell in cells if cell.strip()]
