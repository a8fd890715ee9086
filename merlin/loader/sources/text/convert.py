"""Convert text files to Parquet in the cache, once, with types that are settled over all of them.

Each file is written while it is surveyed, with the types known after its first block. Only a file
whose types turn out differently is read a second time.
"""

import itertools
import json
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import pyarrow as pa

from merlin.loader.arrow.fields import MAX_COLUMNS
from merlin.loader.arrow.nested import whole_array
from merlin.loader.arrow.sizes import spread
from merlin.loader.errors import TextError
from merlin.loader.progress import Bar
from merlin.loader.sources.parquet.writer import by_text_size, text_group_rows, write_converted_text
from merlin.loader.sources.text.cells import CellRules, requested_type
from merlin.loader.sources.text.delimited import DelimitedFile
from merlin.loader.sources.text.jsonl import JsonLinesFile, Shapes
from merlin.loader.sources.text.options import TextOptions, too_many_columns
from merlin.loader.sources.text.survey import ShapeChangeError, Survey, dotted
from merlin.loader.storage.cache import convert_once, progress_bar
from merlin.loader.storage.file import File, Location
from merlin.loader.storage.remote import without_query
from merlin.loader.storage.text import TextFile

# Raise this whenever the same text would be converted differently.
_VERSION = 4
_NOTES = "_notes.json"
_MAX_NOTES = 10

_RowFile = DelimitedFile | JsonLinesFile
_SizedRows = tuple[pa.StructArray, int]  # With their size as text.


def convert_text(
    files: Sequence[File],
    format: str,
    options: TextOptions,
    cache_dir: Location | None,
    columns: Sequence[str] | None = None,
) -> list[Path]:
    """Return a local Parquet file for each of `files`, with types settled over all of them.

    `format` is "csv" or "jsonl". Every column is converted, but only `columns`, if given, are
    refused for a type that is in doubt.
    """
    names = [f"{index:05}-{_safe_name(file.path)}.parquet" for index, file in enumerate(files)]

    def build(folder: Path) -> None:
        shapes = Shapes()
        texts = [TextFile(file, options.encoding) for file in files]
        readers = [_examine(text, format, options, shapes) for text in texts]
        settled, targets = _with_decimal(readers, options), [folder / name for name in names]
        with progress_bar("Converting", files) as bar:

            def attempt() -> Survey:
                shapes.literals.clear()
                survey = Survey(settled, shapes.literals)
                _TextConverter(survey, bar).run(readers, targets)
                return survey

            try:
                survey = attempt()
            except ShapeChangeError:  # Find all such keys at once, and start again.
                for reader in readers:
                    with reader.text.named_in_errors():
                        deque(reader.tables(int), 0)
                bar.reset()
                survey = attempt()
        leaves = survey.leaves()
        found: dict[str, object] = {
            "refusals": _refusals(leaves, shapes, options),
            "decimal": settled.decimal,
            "currencies": {name: leaf.rules.currency for name, leaf in leaves.items()},
            "checksums": list(map(_checksum, files)),
        }
        (folder / _NOTES).write_text(json.dumps(found))

    dtypes = {name: str(requested_type(dtype)) for name, dtype in options.dtypes.items()}
    settings = vars(options) | {"dtypes": dtypes}
    folder = convert_once("text", [_VERSION, format, settings], build, cache_dir, files)
    starts = ("",) if columns is None else tuple(f"{column}." for column in columns)
    found = json.loads((folder / _NOTES).read_text())["refusals"]
    if refusals := [note for name, note in found.items() if f"{name}.".startswith(starts)]:
        raise ValueError("\n".join([*refusals[:_MAX_NOTES], "Or leave it out with columns=."]))
    return [folder / name for name in names]


def cell_rules(options: TextOptions, format: str, converted: File) -> Callable[[str], CellRules]:
    """How each column of a converted file was read, with what was detected."""
    found = json.loads(Path(converted.path).with_name(_NOTES).read_text())
    detected = replace(options, decimal=found["decimal"])
    return lambda name: replace(
        detected.rules(name),
        is_json=format == "jsonl",
        currency=found["currencies"].get(name),
        is_inferred=name not in {*options.dtypes, *options.hex_columns},
    )


def text_checksums(converted: File) -> list[int]:
    """Of each text that was converted along with a file. They do not depend on how it was read."""
    found: list[int] = json.loads(Path(converted.path).with_name(_NOTES).read_text())["checksums"]
    return found


def _checksum(file: File) -> int:
    """Of the size and some of the bytes. Saved loader states hold it, so it never changes."""
    size = 2**16
    starts = [block * size for block in spread(-(-file.size // size), 4)]
    blocks = [file.read(start, start + size) for start in starts]
    return zlib.crc32(b"".join([str(file.size).encode(), *blocks]))


@dataclass(frozen=True)
class _FileForm:
    """How a file is written."""

    columns: pa.StructType
    group_rows: int


@dataclass(frozen=True)
class _TextConverter:
    survey: Survey
    bar: Bar

    def run(self, files: list[_RowFile], targets: list[Path]) -> None:
        written = []
        for file, target in zip(files, targets, strict=True):
            with file.text.named_in_errors():
                written.append(self.survey_and_write(file, target))
        with files[0].text.named_in_errors():
            _check_columns(self.survey)
        for file, target, guess in zip(files, targets, written, strict=True):
            if guess != (form := self.form(file)):
                self.bar.reset(file.text.file.size, "Widening the types")
                with file.text.named_in_errors():
                    self.write(self.rows(file), target, form)

    def survey_and_write(self, file: _RowFile, target: Path) -> _FileForm | None:
        """Survey the whole file. Return the form that it was written in, if one lasted."""
        blocks = self._surveyed(file)
        first = list(itertools.islice(blocks, 2))  # The first can be a header without rows.
        guess = self.form(file)
        if guess.columns != pa.null():  # Or no row has had a key yet.
            fitting = itertools.takewhile(lambda _: self.form(file) == guess, blocks)
            self.write(itertools.chain(first, fitting), target, guess)
        lasted = self.form(file) == guess
        deque(blocks, 0)
        return guess if lasted else None

    def rows(self, file: _RowFile) -> Iterator[_SizedRows]:
        """Yield blocks of rows, with their delimited cells split into lists."""
        for table, size in file.tables(self.bar.update):
            arrays = {name: whole_array(table[name]) for name in table.column_names}
            for name in self.survey.options.list_sep.keys() & arrays.keys():
                if arrays[name].type == pa.string():
                    arrays[name] = self.survey.options.rules(name).split(arrays[name], name)
            if arrays:
                yield pa.StructArray.from_arrays(list(arrays.values()), list(arrays)), size
            else:
                yield pa.repeat(pa.scalar({}, pa.struct([])), len(table)), size

    def form(self, file: _RowFile) -> _FileForm:
        """JSON may leave a key out, but a column that a header lacks must not appear as nulls."""
        columns = self.survey.settle()
        if isinstance(file, DelimitedFile) and file.header:
            # A separator at the end of each line leaves a column with neither name nor values.
            names = zip(file.names, file.header, strict=True)
            kept = (name for name, given in names if given or self.survey.children[name].cells)
            columns = pa.struct([columns.field(name) for name in kept])
        return _FileForm(columns, text_group_rows(len(self.survey.leaves())))

    def write(self, blocks: Iterable[_SizedRows], target: Path, form: _FileForm) -> None:
        def pieces() -> Iterator[tuple[pa.RecordBatch, int]]:
            for rows, size in blocks:
                for start in range(0, len(rows), form.group_rows):
                    piece = rows[start : start + form.group_rows]
                    values = self.survey.convert(piece, form.columns)
                    yield pa.RecordBatch.from_struct_array(values), size * len(piece) // len(rows)

        groups = by_text_size(pieces(), form.group_rows)
        write_converted_text(target, pa.schema(list(form.columns)), groups)

    def _surveyed(self, file: _RowFile) -> Iterator[_SizedRows]:
        for rows, size in self.rows(file):
            self.survey.add(rows, file.text.file.name)
            if len(self.survey.leaves()) > MAX_COLUMNS:
                raise too_many_columns()
            yield rows, size


def _examine(text: TextFile, format: str, options: TextOptions, shapes: Shapes) -> _RowFile:
    with text.named_in_errors():
        if format == "csv":
            return DelimitedFile.examine(text, options)
        for name in ("sep", "names", "header", "quote", "escape", "decimal", "rest_in_last"):
            if getattr(options, name) is not None:
                raise TextError(f"{name}= is for delimited files, not JSON Lines.")
    return JsonLinesFile(text, shapes, options.skip_rows or 0)


def _with_decimal(files: list[_RowFile], options: TextOptions) -> TextOptions:
    delimited = [file for file in files if isinstance(file, DelimitedFile)]
    marks = {mark for file in delimited for mark in file.decimal_marks}
    return replace(options, decimal=options.decimal or ("," if marks == {","} else None))


def _refusals(leaves: Mapping[str, Survey], shapes: Shapes, options: TextOptions) -> dict[str, str]:
    """For each type in doubt, and each key that changes shape unless an option reads its text."""
    doubts = {name: leaf.doubt() for name, leaf in leaves.items()}
    return {name: f"Column {name!r} {doubt}." for name, doubt in doubts.items() if doubt} | {
        name: f"Cannot read {change}. To keep it as text, pass dtypes={{{name!r}: str}}."
        for keys, change in shapes.changing.items()
        if (name := dotted(keys)) not in {*options.dtypes, *options.list_sep}
        and not any(keys[:length] in shapes.changing for length in range(len(keys)))
    }


def _check_columns(survey: Survey) -> None:
    if not survey.children:
        raise TextError("it is empty.")
    options, leaves = survey.options, list(survey.leaves())
    nulls = options.null_values if isinstance(options.null_values, Mapping) else {}
    for option, named, known in [
        ("list_sep", options.list_sep, list(survey.children)),
        ("null_values", nulls, leaves),
        ("dtypes", options.hex_columns, leaves),
        ("time_format", options.time_format, leaves),
    ]:
        if unknown := [name for name in named if name not in known]:
            raise TextError(f"{option} names {unknown}, but the columns are {known}.")


def _safe_name(path: str) -> str:
    return re.sub(r"[^-.\w]", "_", PurePosixPath(without_query(path)).name, flags=re.ASCII)[:100]
