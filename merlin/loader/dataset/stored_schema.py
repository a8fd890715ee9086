"""Finds the schema that is stored with files: in their folders, or in their own metadata."""

import posixpath
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from merlin.loader.arrow.fields import time_type
from merlin.loader.arrow.sizes import spread
from merlin.loader.dataset.to_column import decode
from merlin.loader.errors import IgnoredDataWarning
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.merging import merged_column
from merlin.loader.schema.schema import each_name, find_schema, target_names
from merlin.loader.sources.parquet.notes import Notes, read_notes
from merlin.loader.sources.source import Source, located
from merlin.loader.sources.specs import ColumnSpec
from merlin.loader.storage.file import File
from merlin.loader.storage.formats import PARQUET
from merlin.loader.storage.listing import Listing
from merlin.loader.storage.remote import OPENING_CONCURRENCY, without_query
from merlin.loader.storage.urls import without_secrets
from merlin.loader.threads import map_in_threads


class _Found(NamedTuple):
    """The columns of the data that one stored schema chooses, and where that schema is."""

    schema: Schema
    place: str


def notes_of(source: Source, listing: Listing | None) -> list[tuple[File, Notes]]:
    """The files that are read, unless they are a table's, which only its log describes."""
    if listing is None or listing.version is not None:
        return []
    if listing.format != PARQUET.name:
        return [(file, Notes()) for file in listing.files]
    files = [one for one in source.files() if any(one.group_rows)] or source.files()
    return list(zip((one.file for one in files), read_notes(files), strict=True))


def stored_schema(
    source: Source,
    listing: Listing,
    noted: Sequence[tuple[File, Notes]],
    *,
    has_columns: bool,
    has_targets: bool,
) -> Schema | None:
    """What the files' schemas agree on. They need not agree on what the user has chosen.

    They may be out of date, so the data keeps its own types, and a dense shape must agree with a
    sample of the rows.
    """
    files = [file for file, _ in noted] or listing.files[:1]
    folders = _schema_folders(files, listing.root, has_targets)
    in_folders = {
        folder: _of_folder(schema, folder, source, has_columns)
        for folder, schema in dict(filter(None, folders)).items()
    }
    found = [one for one in in_folders.values() if one]
    singles, seen = [], set()
    for (file, notes), folder in zip(noted, folders, strict=False):
        is_described = bool(folder and in_folders[folder[0]])
        if notes.columns and (id(notes), is_described) not in seen:
            seen.add((id(notes), is_described))
            if not is_described:
                found.append(_of_notes(notes, file, source))
            elif notes.is_alone:  # The schema file prevails, but it may have been meant for others.
                singles.append(_of_notes(notes, file, source))
    if not found:
        return None
    if not has_targets:
        _refuse_other_targets([*found, *singles])
    if not has_columns:
        _refuse_other_columns(found)
    _refuse_other_units(found, source)
    schemas = [one.schema for one in found]
    names = each_name(name for schema in schemas for name in schema.column_names)
    columns = (merged_column([one[name] for one in schemas if name in one]) for name in names)
    return Schema(one if _fits(one, source) else replace(one, shape=(None,)) for one in columns)


def _schema_folders(
    files: Sequence[File], root: str, may_skip: bool
) -> list[tuple[str, Schema] | None]:
    """For each file, the schema file that holds for it: that of `root`, or else the nearest."""

    def look(folder: str, file: File) -> Schema | None:
        try:
            return find_schema(file.filesystem, folder or "/")
        except (ImportError, ValueError, PermissionError) as error:
            if not may_skip:
                error.add_note("To read the data without that file, give schema= or targets=.")
                raise
            warnings.warn(f"{error} The data is read without it.", IgnoredDataWarning, stacklevel=2)
            return None

    if schema := look(root, files[0]):
        return [(root, schema)] * len(files)
    paths = [list(_folders_above(file, root)) for file in files]
    others = {one: file for file, path in zip(files, paths, strict=True) for one in path}
    threads = 1 if files[0].is_local else OPENING_CONCURRENCY
    looked = map_in_threads(lambda item: look(*item), list(others.items()), threads)
    schemas = dict(zip(others, looked, strict=True))
    return [next(((one, found) for one in path if (found := schemas[one])), None) for path in paths]


def _folders_above(file: File, root: str) -> Iterator[str]:
    """From the file's own up to `root`, which is left out, and on while that is a partition."""
    folder = posixpath.dirname(without_query(file.path))
    while len(folder.rstrip("/")) > len(root.rstrip("/")):
        yield folder
        folder = posixpath.dirname(folder)
    while "=" in posixpath.basename(root):
        yield (root := posixpath.dirname(root))


def _partitions(folder: str) -> list[str]:
    return [part.partition("=")[0] for part in folder.split("/") if "=" in part]


def _of_folder(schema: Schema, folder: str, source: Source, has_columns: bool) -> _Found | None:
    fields = source.fields
    listed = [column for column in schema if column.name in fields]
    # A folder's schema cannot know of the partitions that the folder itself lies in.
    above = [name for name in _partitions(folder) if name in fields and name not in schema]
    omitted = [name for name in fields if name not in schema and name not in above]
    if listed and omitted and not has_columns:
        # The data may be one partition, and so lack that column.
        within = _partitions(source.files()[0].file.path) if source.files() else []
        if lacking := [name for name in schema.column_names if name not in {*fields, *within}]:
            raise ValueError(
                f"The schema file in {without_secrets(folder)} may be for other data: it names "
                f"{lacking[:5]}, which the data lacks, and leaves out {omitted[:5]}. Choose the "
                "columns with columns=, or correct or remove that file."
            )
    return _Found(Schema([*listed, *each_name(above)]), folder) if listed else None


def _of_notes(notes: Notes, file: File, source: Source) -> _Found:
    hidden = set(notes.omitted)
    names = each_name([*notes.columns, *source.fields])
    chosen = (name for name in names if name in source.fields and name not in hidden)
    return _Found(Schema(notes.described.get(name) or name for name in chosen), file.name)


def _refuse_other_targets(found: Sequence[_Found]) -> None:
    places = {tuple(sorted(target_names(one.schema))): one.place for one in found}
    if len(places) > 1:
        (first, one), (second, other), *_ = places.items()
        raise ValueError(
            f"The schema of {one} has the targets {list(first)}, but that of {other} has "
            f"{list(second)}. Choose them with targets=."
        )


def _refuse_other_columns(found: Sequence[_Found]) -> None:
    first, *others = found
    for other in others:
        if odd := sorted({*first.schema.column_names} ^ {*other.schema.column_names}):
            raise ValueError(
                f"The schemas of {first.place} and {other.place} choose different columns: only "
                f"one has {odd[:10]}. Choose the columns with columns=."
            )


def _refuse_other_units(found: Sequence[_Found], source: Source) -> None:
    """Stored times are brought to one unit, but files do not say what their integers count."""
    first: dict[str, tuple[pa.DataType, str]] = {}
    for one in found:
        for name, times in ((column.name, time_type(column)) for column in one.schema):
            if times and pa.types.is_integer(source.fields[name].arrow_type):
                other, place = first.setdefault(name, (times, one.place))
                if other != times:
                    raise ValueError(
                        f"The integers of column {name!r} stand for {other} in {place}, but for "
                        f"{times} in {one.place}. Open each alone, and join them with "
                        "Dataset([Dataset(one), Dataset(other)])."
                    )


def _fits(column: ColumnSchema, source: Source) -> bool:
    field = source.fields[column.name]
    if len(column.shape) != len(field.shape) or not field.is_readable:
        return False
    if column.shape.count(None) >= field.shape.count(None):
        return False
    spec = ColumnSpec.of(column, field)
    filled = [group for group, rows in enumerate(source.group_rows) if rows]
    for position in spread(len(filled), 3):
        with located(source, filled[position]):
            sample = next(source.stream(filled[position], [column.name], 65_536))
        try:
            decode(spec, sample.column(0))
        except ValueError:
            return False
    return True
