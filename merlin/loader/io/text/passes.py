"""Convert text files to Parquet with types that are settled over all of them.

Each file is written while it is surveyed, with the types known after its first block. Only a file
whose types turn out differently is read a second time.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from merlin.loader.io.text.cells import Spelling
from merlin.loader.io.text.delimited import DelimitedFile
from merlin.loader.io.text.jsonl import JsonLinesFile
from merlin.loader.io.text.options import MAX_COLUMNS, TextError, TextOptions, too_many_columns
from merlin.loader.io.text.source import Source
from merlin.loader.io.text.survey import Survey
from merlin.loader.io.text.writer import group_rows, write_groups

_MAX_NOTES = 10
_THREAD_BYTES = 2**15

_File = DelimitedFile | JsonLinesFile
_Rows = tuple[pa.StructArray, int]  # With their size as text.


def convert_files(
    sources: list[Source],
    targets: list[Path],
    format: str,
    options: TextOptions,
    advance: Callable[[int], object],
    pool: Executor,
) -> list[str]:
    """Write each source to its target, and return the warnings."""
    files = [_examine(source, format, options) for source in sources]
    converter = _Converter(Survey(_spelling(files, options)), options, advance, pool)
    written = []
    for file, target in zip(files, targets, strict=True):
        with file.source.named_in_errors():
            written.append(converter.survey_and_write(file, target))
    with sources[0].named_in_errors():
        _check_columns(converter.survey, options)
    notes = [note for source in sources for note in source.notes]
    columns = converter.survey.settle(options.dtypes, notes.append)
    for file, target, guess in zip(files, targets, written, strict=True):
        if guess != (layout := converter.layout(file, columns)):
            with file.source.named_in_errors():
                converter.write(converter.rows(file), target, layout)
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES:,} more warnings like these are left out."]
    return notes


@dataclass(frozen=True)
class _Layout:
    columns: pa.StructType
    group_rows: int


@dataclass(frozen=True)
class _Converter:
    survey: Survey
    options: TextOptions
    advance: Callable[[int], object]
    pool: Executor

    def survey_and_write(self, file: _File, target: Path) -> _Layout | None:
        """Survey the whole file. Return the layout that it was written in, if one lasted."""
        blocks = self._surveyed(file)
        first = list(itertools.islice(blocks, 2))  # The first can be a header without rows.
        guess = self._guess(file)
        if guess is not None:
            fitting = itertools.takewhile(lambda _: self._guess(file) == guess, blocks)
            self.write(itertools.chain(first, fitting), target, guess)
        lasted = self._guess(file) == guess
        for _ in blocks:
            pass
        return guess if lasted else None

    def rows(self, file: _File) -> Iterator[_Rows]:
        """Yield blocks of rows, with their delimited cells split into lists."""
        list_sep = self.options.list_sep
        for table, size in file.tables(self.advance):
            arrays = {name: table[name].combine_chunks() for name in table.column_names}
            for name in list_sep.keys() & arrays.keys():
                if arrays[name].type == pa.string():
                    arrays[name] = self.survey.spelling.split(arrays[name], list_sep[name], name)
            if arrays:
                yield pa.StructArray.from_arrays(list(arrays.values()), list(arrays)), size
            else:
                yield pa.repeat(pa.scalar({}, pa.struct([])), len(table)), size

    def layout(self, file: _File, columns: pa.StructType) -> _Layout:
        """JSON may leave a key out, but a column that a header lacks must not appear as nulls."""
        if isinstance(file, DelimitedFile) and file.header:
            # A separator at the end of each line leaves a column with neither name nor values.
            names = zip(file.names, file.header, strict=True)
            kept = (name for name, given in names if given or self.survey.children[name].cells)
            columns = pa.struct([columns.field(name) for name in kept])
        return _Layout(columns, group_rows(self.survey.width))

    def write(self, blocks: Iterable[_Rows], target: Path, layout: _Layout) -> None:
        def pieces() -> Iterator[tuple[pa.RecordBatch, int]]:
            for rows, size in blocks:
                for start in range(0, len(rows), layout.group_rows):
                    piece = rows[start : start + layout.group_rows]
                    values = self.survey.convert(piece, layout.columns, self._map(size))
                    yield pa.RecordBatch.from_struct_array(values), size * len(piece) // len(rows)

        write_groups(target, pa.schema(list(layout.columns)), pieces(), layout.group_rows)

    def _surveyed(self, file: _File) -> Iterator[_Rows]:
        for rows, size in self.rows(file):
            self.survey.add(rows, file.source.path, self._map(size))
            if self.survey.width > MAX_COLUMNS:
                raise too_many_columns()
            yield rows, size

    def _map(self, size: int) -> Callable[..., Iterator[Any]]:
        """Arrow releases the GIL, so columns of some length are worth a thread each."""
        return self.pool.map if size > _THREAD_BYTES * self.survey.width else map

    def _guess(self, file: _File) -> _Layout | None:
        if not self.survey.children:
            return None
        return self.layout(file, self.survey.settle(self.options.dtypes, lambda _: None))


def _examine(source: Source, format: str, options: TextOptions) -> _File:
    with source.named_in_errors():
        if format == "csv":
            return DelimitedFile.examine(source, options)
        for name in ("sep", "names", "header", "quote", "escape", "decimal"):
            if getattr(options, name) is not None:
                raise TextError(f"{name}= is for delimited files, not JSON Lines.")
    return JsonLinesFile(source, options.skip_rows or 0)


def _spelling(files: list[_File], options: TextOptions) -> Spelling:
    delimited = [file for file in files if isinstance(file, DelimitedFile)]
    marks = {mark for file in delimited for mark in file.decimal_marks}
    decimal = options.decimal or ("," if marks == {","} else None)
    return Spelling(decimal, is_marked=not delimited)


def _check_columns(survey: Survey, options: TextOptions) -> None:
    if not survey.children:
        raise TextError("it is empty.")
    if unknown := [name for name in options.list_sep if name not in survey.children]:
        raise TextError(f"list_sep names {unknown}, but the columns are {list(survey.children)}.")
