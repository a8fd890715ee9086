"""Vectors as pandas' `to_csv` writes them: a header, and a column for each dimension."""

import csv
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from merlin.loader.dataset import Dataset
from merlin.loader.errors import IgnoredDataWarning
from merlin.loader.sources.text.cells import MISSING
from merlin.loader.storage.file import File
from merlin.loader.storage.formats import suffix_of
from merlin.loader.storage.text import TextFile, as_text
from merlin.loader.tables.files.parquet import blocks_of
from merlin.loader.tables.files.request import Advance, TableRequest, VectorBlock
from merlin.loader.tables.files.text import is_number

_HEADER_BYTES = 2**20
_SAMPLE_ROWS = 100
_TOTAL = re.compile(r"(?i)\s*(grand |sub)?(totals?|sum|all)\W*")
_UNNAMED = "Unnamed: "  # With its position, what pandas calls a column that has no name.


def has_header(request: TableRequest, file: File) -> bool:
    """Word vectors are saved under these suffixes too, but with neither commas nor names."""
    if suffix_of(file.path) not in (".csv", ".tsv"):
        return False
    sep, names, _ = _start(request, file)
    if not (rest := _named(names[1:])):
        return False
    has_words = not is_number(rest[-1].split()[-1])
    if sep != "\t" or request.id_column or request.vector_columns or has_words:
        return True
    # A short vector can be 0 1, or 1 2 3.
    is_plain = names[0] in ("id", f"{_UNNAMED}0") or rest[:3] == ["0", "1", "2"]
    return is_plain and _counts_up(rest)


def read(request: TableRequest, files: list[File], advance: Advance) -> Iterator[VectorBlock]:
    sep, names, lines = _start(request, files[0])
    rest = _named(names[1:])
    if all(is_number(name.replace(",", ".")) for name in rest) and not _counts_up(rest):
        raise ValueError(f"Its first line is not a header. Add one, such as id{sep}0{sep}1.")
    vectors, id_name, unread = _choose_columns(request, names)
    if unread and not request.vector_columns:
        _check_unread(vectors, unread, csv.DictReader(lines, names, delimiter=sep))
    try:
        dataset = Dataset(
            request.path,
            "csv",
            columns=[*vectors, *([id_name] if id_name else [])],
            dtypes=dict.fromkeys(vectors, "float32"),
            sep=sep,
            names=names,
            header=True,
            skip_empty_rows=True,
            encoding=request.encoding,
            cache_dir=request.cache_dir,
            storage_options=request.storage_options,
        )
    except ValueError as error:
        error.add_note(
            "Mend the file, as by removing a row of totals. For an option of Dataset, read the "
            "file with that, and pass what its to_parquet writes."
        )
        raise
    return _without_totals(blocks_of(dataset, vectors, id_name, None, advance))


def _without_totals(blocks: Iterable[VectorBlock]) -> Iterator[VectorBlock]:
    """Refuse a last row that is named like a total, and is the sum of the others."""
    total, last = np.zeros(1), None
    for last in blocks:
        total = total + last.vectors.sum(0, np.float64)
        yield last
    if last and last.ids is not None and _TOTAL.fullmatch(label := str(last.ids[-1])):
        vector = last.vectors[-1]
        if np.linalg.norm(total - 2 * vector) < np.linalg.norm(vector) / 100:
            raise ValueError(f"Its last row, {label!r}, is the sum of the others. Remove that row.")


def _choose_columns(
    request: TableRequest, names: list[str]
) -> tuple[list[str], str | None, list[str]]:
    """The columns of the vectors, that of the ids if they are wanted, and the rest."""
    free = [name for name in names if name != request.id_column]
    vectors = list(request.vector_columns or _numbered(free))
    if not vectors:
        taken = request.id_column or ("id" if "id" in names else names[0])
        vectors = [name for name in _named(names) if name != taken]
    dimensions = set(vectors)
    others = [name for name in _named(names) if name not in dimensions]
    index = names[:1] if names[0].startswith(_UNNAMED) else []
    id_name = request.choose_ids([*index, *others])
    unread = [name for name in others if name != (id_name or others[0])]
    unread += [name for name in names[1:-1] if name.startswith(_UNNAMED)]
    return vectors, id_name if request.wants_ids else None, unread


def _check_unread(vectors: list[str], unread: list[str], rows: Iterable[dict[str, str]]) -> None:
    """A column of numbers may be a part of the vectors, such as a bias. One of text cannot."""
    sample = list(islice(rows, _SAMPLE_ROWS))
    cells = {
        name: [row[name].strip() for row in sample if (row[name] or "") not in MISSING]
        for name in unread
    }
    numeric = [
        name
        for name, own in cells.items()
        if 2 * sum(bool(is_number(cell.replace(",", "."))) for cell in own) > len(own)
    ]
    message = (
        f"The vectors would be the columns {vectors[0]!r} to {vectors[-1]!r}, without "
        f"{(numeric or unread)[:10]}. Name them with vector_columns= to confirm or change that."
    )
    if numeric:
        raise ValueError(message)
    warnings.warn(message, IgnoredDataWarning, stacklevel=2)


def _named(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(_UNNAMED)]


def _numbered(names: list[str]) -> list[str]:
    """Those that are named like dimensions: 0, 1 and so on, or dim_1, dim_2 and so on."""
    runs = defaultdict(list)
    for name in _named(names):
        if match := re.fullmatch(r"(.*?)0*([0-9]+)", name):
            runs[match[1]].append(match)
    for run in runs.values():
        numbers = [match[2] for match in run]
        if not _counts_up(numbers) and _counts_up(sorted(numbers, key=int)):
            raise ValueError(
                f"The columns {[match[0] for match in run[:12]]} are not in the order of their "
                "numbers. Give the order of the dimensions with vector_columns=."
            )
    counting = (run for run in runs.values() if len(run) > 1 and _counts_up([m[2] for m in run]))
    found = {match[0] for run in counting for match in run}
    return [name for name in names if name in found]


def _counts_up(names: list[str]) -> bool:
    """Whether these are the numbers of dimensions, from 0 or from 1."""
    return any(names == [str(first + at) for at in range(len(names))] for first in (0, 1))


def _start(request: TableRequest, file: File) -> tuple[str, list[str], Iterator[str]]:
    """The separator, the names in the header, and some lines after it."""
    text = TextFile(file, request.encoding)
    with text.named_in_errors():
        block = next(text.blocks(_HEADER_BYTES), None)
    lines = map(as_text, filter(None, bytes(block.data).splitlines() if block else []))
    line = next(lines, "")
    seps = "\t;," if suffix_of(file.path) == ".csv" else "\t"
    sep = next((sep for sep in seps if sep in line), "\t")
    names = next(csv.reader([line], delimiter=sep)) or [""]
    return sep, [name.strip() or f"{_UNNAMED}{at}" for at, name in enumerate(names)], lines
