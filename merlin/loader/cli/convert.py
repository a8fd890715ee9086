"""`merlin-loader convert`."""

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from merlin.loader.cli.flags import open_dataset
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.dataset.inspection.advice import counted, size_text
from merlin.loader.dataset.writing.destination import OutputPath
from merlin.loader.storage.drafts import draft_folder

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
    destination = OutputPath.of(arguments.destination, arguments.overwrite, arguments.source)
    destination.check()  # Before text is converted, which takes long.
    with _cleaning_up_when_terminated(), draft_folder(destination.path) as scratch:
        written = open_dataset(arguments, cache_dir=arguments.cache_dir or scratch).to_parquet(
            arguments.destination,
            shuffle=arguments.shuffle,
            seed=arguments.seed or 0,
            overwrite=arguments.overwrite,
        )
    source = contents_of(written).source
    sizes = [part.file.size for part in source.files()]
    print(
        f"Wrote {counted(written.num_rows, 'row')} ({counted(len(sizes), 'file')}, "
        f"{counted(len(source.group_rows), 'row group')}, {size_text(sum(sizes))}) "
        f"to {arguments.destination}"
    )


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
