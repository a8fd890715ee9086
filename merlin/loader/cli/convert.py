"""`merlin-loader convert`."""

import argparse
import contextlib
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from merlin.loader.cli.destination import Destination
from merlin.loader.cli.flags import open_dataset
from merlin.loader.cli.messages import counted, size_text
from merlin.loader.cli.shuffle import shuffled
from merlin.loader.cli.stored import StoredRows, chain_of, parts_of
from merlin.loader.cli.writer import write_file, write_folder
from merlin.loader.io import Dataset
from merlin.loader.io.atomic import atomic_path
from merlin.loader.io.describe import default_names
from merlin.loader.schema import Schema

SUMMARY = "Rewrite data as well-sized Parquet, in order or fully shuffled."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("destination", metavar="DST", help="a new folder, or one file if it ends in .parquet")
    add("--shuffle", action="store_true", help="put all the rows in a random order")
    add("--seed", type=int, metavar="N", help="chooses that order (default 0)")
    add("--overwrite", action="store_true", help="replace DST if it exists")


def run(arguments: argparse.Namespace) -> None:
    if arguments.seed is not None and not arguments.shuffle:
        raise ValueError("--seed does nothing without --shuffle.")
    destination = Destination.of(arguments.destination, arguments.overwrite)
    destination.check(arguments.source)
    warnings.filterwarnings("error", ".* are read wrongly")  # They would be stored so for good.
    with (
        _cleaning_up_when_terminated(),
        atomic_path(destination.path) as draft,
        tempfile.TemporaryDirectory(dir=draft.parent) as scratch,
    ):
        cache_dir = arguments.cache_dir or scratch
        dataset = open_dataset(arguments, cache_dir=cache_dir)
        files = chain_of(dataset).labels
        destination.check(files)
        schema = dataset.schema
        if (
            not arguments.columns
            and (names := default_names(dataset._source)) != schema.column_names
        ):
            # A schema file chose some columns. It goes along, and so do the columns that it omits.
            dataset = open_dataset(arguments, cache_dir=cache_dir, columns=names)
        rows = StoredRows(dataset)
        tables = _with_progress(rows, "Reading", dataset.num_rows)
        if arguments.shuffle:
            tables = shuffled(tables, arguments.seed or 0, Path(scratch))
            tables = _with_progress(tables, "Writing", dataset.num_rows)
        (write_file if destination.is_file else write_folder)(draft, rows.schema, tables)
        written = Dataset(draft)
        summary = _verify(written, dataset, rows)
        if schema.column_schemas != written.schema.column_schemas:
            _keep_schema(schema, draft)
        destination.check(files)
    print(f"Wrote {summary} to {arguments.destination}")


def _verify(written: Dataset, source: Dataset, rows: StoredRows) -> str:
    """Compare the result with its source, and sum it up."""
    if written.num_rows != source.num_rows:
        raise ValueError(
            f"Read {written.num_rows:,} rows where the source's footers promise "
            f"{source.num_rows:,}, so it may be damaged. Nothing was written."
        )
    for name, field in rows.fields.items():
        if (kind := written._fields[name].kind) != field.kind:
            warnings.warn(
                f"Parquet has no type {field.kind}, so column {name!r} is now {kind}. Its integers "
                "in batches are in that unit.",
                stacklevel=2,
            )
    parts = parts_of(written)
    groups = counted(len(written._source.group_rows), "row group")
    size = size_text(sum(part.file.size for part in parts))
    return f"{counted(written.num_rows, 'row')} ({counted(len(parts), 'file')}, {groups}, {size})"


def _keep_schema(schema: Schema, draft: Path) -> None:
    if draft.is_dir():
        schema.save(draft / ".merlin" / "schema.json")  # Hidden, so other readers pass over it.
    else:
        warnings.warn(
            "A single file cannot hold the source's schema, with its tags and its choice of "
            "columns. Give a folder as DST to keep it.",
            stacklevel=2,
        )


def _with_progress(tables: Iterable[pa.Table], label: str, total: int) -> Iterator[pa.Table]:
    """A bar on a terminal, and nothing in a log."""
    with tqdm(
        desc=label, total=total, unit="row", unit_scale=True, disable=None, leave=False
    ) as bar:
        for table in tables:
            bar.update(len(table))
            yield table


@contextlib.contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """Schedulers end jobs with SIGTERM, which by default would leave the scratch files behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
