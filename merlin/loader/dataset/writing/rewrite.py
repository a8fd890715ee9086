"""Writes a source's rows to a destination, so that they appear there whole or not at all."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.arrow.fields import fields_of
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.inferred_schema import complete_schema
from merlin.loader.dataset.writing.destination import OutputPath
from merlin.loader.dataset.writing.shuffle import shuffled
from merlin.loader.dataset.writing.stored_rows import StoredRows
from merlin.loader.progress import Bar
from merlin.loader.schema import Schema
from merlin.loader.sources.parquet.notes import Notes, lost_units
from merlin.loader.sources.parquet.writer import by_decoded_size, write_file, write_folder
from merlin.loader.sources.specs import ColumnSpec
from merlin.loader.storage.atomic import atomic_path


def rewrite(contents: Contents, destination: OutputPath, seed: int | None) -> None:
    """Write the rows, shuffled unless `seed` is None, with what the files would not imply."""
    rows = StoredRows(contents, _columns_to_write(contents))
    specs = {name: ColumnSpec.as_stored(name, one) for name, one in fields_of(rows.schema).items()}
    schema = complete_schema(specs, contents.schema.column_names, contents.schema)
    notes = Notes(
        is_alone=destination.is_file, units=lost_units(rows.fields), splits=contents.splits
    )
    notes = _with_schema(notes, schema, complete_schema(specs, specs, Schema()))
    destination.check()
    with (
        atomic_path(destination.path) as draft,
        tempfile.TemporaryDirectory(dir=draft.parent) as scratch,
    ):
        tables = _with_progress(rows, "Reading", rows.count)
        if seed is not None:
            tables = _with_progress(shuffled(tables, seed, Path(scratch)), "Writing", rows.count)
        write = write_file if destination.is_file else write_folder
        write(draft, notes.added_to(rows.schema), by_decoded_size(tables))
        _check_readable([draft] if destination.is_file else list(draft.iterdir()))
        if notes.columns and not destination.is_file:
            schema.save(draft / ".merlin" / "schema.json")  # Hidden, so other readers pass over it.
        destination.seal(draft)
        destination.check()  # Writing takes long, and the path may have been put to use since.


def _columns_to_write(rows: Contents) -> Schema:
    """A schema file goes along with the rows, and so do the columns that it omits."""
    chosen = rows.chosen_by_file
    if chosen is None or not chosen.issubset(rows.schema.column_names):
        return rows.schema
    names = [name for name in rows.fields if name not in rows.source.later_names]
    return complete_schema(rows.opened, names, Schema()) + rows.schema


def _with_schema(notes: Notes, schema: Schema, implied: Schema) -> Notes:
    if list(schema) == list(implied):
        return notes
    described = Schema(column for column in schema if column != implied[column.name])
    omitted = (implied - schema).column_names
    return replace(notes, columns=schema.column_names, omitted=omitted, described=described)


def _check_readable(files: Sequence[Path]) -> None:
    fields = fields_of(pq.read_schema(files[0]))
    # Some versions of Arrow write fixed-size lists that they cannot read.
    for name in {field.path[0] for field in fields.values() if field.shape[-1] is not None}:
        try:
            for file in files:
                with pq.ParquetFile(file) as opened:
                    for _ in opened.iter_batches(1024, columns=[name]):
                        pass
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"pyarrow {pa.__version__} cannot read back the null or empty fixed-size lists of "
                f"column {name!r}. Upgrade it, or store the column as ordinary lists."
            ) from error


def _with_progress(tables: Iterable[pa.Table], label: str, total: int) -> Iterator[pa.Table]:
    with Bar(label, total, "row", unit_scale=True, leave=False) as bar:
        for table in tables:
            bar.update(len(table))
            yield table
