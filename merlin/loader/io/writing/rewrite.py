"""Writes a source's rows to a destination, so that they appear there whole or not at all."""

import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.errors import IgnoredDataWarning, UsageWarning
from merlin.loader.io.describe import describe
from merlin.loader.io.parquet.source import refusing_overflows
from merlin.loader.io.parquet.writer import by_decoded_size, write_file, write_folder
from merlin.loader.io.types.fields import Field, fields_of
from merlin.loader.io.writing.destination import OutputPath
from merlin.loader.io.writing.shuffle import shuffled
from merlin.loader.io.writing.stored import StoredRows
from merlin.loader.progress import Bar
from merlin.loader.schema import Schema
from merlin.loader.storage.atomic import atomic_path


def rewrite(
    rows: StoredRows, schema: Schema, destination: OutputPath, seed: int | None
) -> dict[str, Field]:
    """Write `rows`, shuffled unless `seed` is None, and `schema` if the files do not imply it.

    Returns the fields of the result, with the types that the rows had.
    """
    destination.check()
    with (
        atomic_path(destination.path) as draft,
        tempfile.TemporaryDirectory(dir=draft.parent) as scratch,
        refusing_overflows(),
    ):
        tables = _with_progress(rows, "Reading", rows.count)
        if seed is not None:
            tables = _with_progress(shuffled(tables, seed, Path(scratch)), "Writing", rows.count)
        write = write_file if destination.is_file else write_folder
        write(draft, rows.schema, by_decoded_size(tables))
        fields = _written_fields([draft] if destination.is_file else list(draft.iterdir()), rows)
        _keep_schema(schema, fields, draft)
        destination.seal(draft)
        destination.check()  # Writing takes long, and the path may have been put to use since.
    return fields


def _written_fields(files: Sequence[Path], rows: StoredRows) -> dict[str, Field]:
    """Compare the files with the rows that went into them."""
    fields = fields_of(pq.read_schema(files[0]))
    for name, field in rows.fields.items():
        if (kind := fields[name].arrow_type) != field.arrow_type:
            warnings.warn(
                f"Parquet has no type {field.arrow_type}, so column {name!r} is now {kind}. When "
                "the result is opened again, its integers in batches are in that unit.",
                UsageWarning,
                stacklevel=4,
            )
            fields[name] = replace(fields[name], arrow_type=field.arrow_type)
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
    return fields


def _keep_schema(schema: Schema, fields: Mapping[str, Field], draft: Path) -> None:
    schema = describe(fields, schema.column_names, schema, None, {})
    if list(schema) == list(describe(fields, fields, Schema(), None, {})):
        return
    if draft.is_dir():
        schema.save(draft / ".merlin" / "schema.json")  # Hidden, so other readers pass over it.
    else:
        warnings.warn(
            "A single file cannot hold the source's schema, with its tags and its choice of "
            "columns. Give a folder as the destination to keep it.",
            IgnoredDataWarning,
            stacklevel=4,
        )


def _with_progress(tables: Iterable[pa.Table], label: str, total: int) -> Iterator[pa.Table]:
    with Bar(label, total, "row", unit_scale=True, leave=False) as bar:
        for table in tables:
            bar.update(len(table))
            yield table
