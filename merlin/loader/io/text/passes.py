"""Convert text files in two passes: one to settle the types, one to write."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from merlin.loader.io.text.cells import Spelling
from merlin.loader.io.text.delimited import DelimitedFile
from merlin.loader.io.text.jsonl import JsonLinesFile
from merlin.loader.io.text.options import MAX_COLUMNS, TextError, TextOptions, too_many_columns
from merlin.loader.io.text.source import Source
from merlin.loader.io.text.survey import Survey
from merlin.loader.io.text.writer import group_rows, write_groups

_MAX_NOTES = 10

_File = DelimitedFile | JsonLinesFile
_Advance = Callable[[int], object]


def convert_files(
    sources: list[Source], targets: list[Path], format: str, options: TextOptions, advance: _Advance
) -> list[str]:
    """Write each file to its target, and return the warnings."""
    files = _examine(sources, format, options)
    survey = Survey(_spelling(files, options))
    for file in files:
        with file.source.named_in_errors():
            for rows, _ in _rows(file, survey.spelling, options.list_sep, advance):
                survey.add(rows, file.source.path)
                if sum(1 for _ in survey.leaves()) > MAX_COLUMNS:
                    raise too_many_columns()
    with files[0].source.named_in_errors():
        _check_columns(survey, options)
    notes = [note for file in files for note in file.source.notes]
    columns = survey.settle(options.dtypes, notes.append)
    for file, target in zip(files, targets, strict=True):
        with file.source.named_in_errors():
            _write(file, target, survey, _own_columns(file, survey, columns), options, advance)
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES:,} more warnings like these are left out."]
    return notes


def _examine(sources: list[Source], format: str, options: TextOptions) -> list[_File]:
    files: list[_File] = []
    for source in sources:
        with source.named_in_errors():
            if format == "csv":
                files.append(DelimitedFile.examine(source, options))
                continue
            for name in ("sep", "names", "header", "quote", "decimal"):
                if getattr(options, name) is not None:
                    raise TextError(f"{name}= is for delimited files, not JSON Lines.")
            files.append(JsonLinesFile(source, options.skip_rows or 0))
    return files


def _spelling(files: list[_File], options: TextOptions) -> Spelling:
    delimited = [file for file in files if isinstance(file, DelimitedFile)]
    marks = {mark for file in delimited for mark in file.decimal_marks}
    decimal = options.decimal or ("," if marks == {","} else None)
    return Spelling(decimal, is_marked=not delimited)


def _rows(
    file: _File, spelling: Spelling, list_sep: Mapping[str, str], advance: _Advance
) -> Iterator[tuple[pa.StructArray, int]]:
    """Yield blocks of rows with their lists split, and the size of each as text."""
    for table, size in file.tables(advance):
        columns = dict(zip(table.column_names, table.columns, strict=True))
        arrays = {name: column.combine_chunks() for name, column in columns.items()}
        for name in list_sep.keys() & arrays.keys():
            if arrays[name].type == pa.string():
                arrays[name] = spelling.split(arrays[name], list_sep[name])
        if arrays:
            yield pa.StructArray.from_arrays(list(arrays.values()), list(arrays)), size
        else:
            yield pa.repeat(pa.scalar({}, pa.struct([])), len(table)), size


def _check_columns(survey: Survey, options: TextOptions) -> None:
    if not survey.children:
        raise TextError("it is empty.")
    for name in options.list_sep.keys() - survey.children.keys():
        raise TextError(f"list_sep names {name!r}, but the columns are {list(survey.children)}.")


def _own_columns(file: _File, survey: Survey, columns: pa.StructType) -> pa.StructType:
    """JSON may leave a key out, but a column that a header lacks must not appear as nulls."""
    if isinstance(file, JsonLinesFile) or not file.header:
        return columns
    return pa.struct(
        columns.field(name)
        for name, given in zip(file.names, file.header, strict=True)
        if given or survey.children[name].cells  # A separator at the end of each line adds none.
    )


def _write(
    file: _File,
    target: Path,
    survey: Survey,
    columns: pa.StructType,
    options: TextOptions,
    advance: _Advance,
) -> None:
    limit = group_rows(sum(1 for _ in survey.leaves()))

    def pieces() -> Iterator[tuple[pa.RecordBatch, int]]:
        for rows, size in _rows(file, survey.spelling, options.list_sep, advance):
            for start in range(0, len(rows), limit):
                piece = survey.convert(rows[start : start + limit], columns)
                yield pa.RecordBatch.from_struct_array(piece), size * len(piece) // len(rows)

    write_groups(target, pa.schema(list(columns)), pieces(), limit)
