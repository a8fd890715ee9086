"""`merlin-loader bench`."""

import argparse
import math
from time import perf_counter

from merlin.loader.cli.flags import open_dataset
from merlin.loader.dataset.inspection.advice import counted
from merlin.loader.kernels.background import compiling_in_place
from merlin.loader.loader_base import LoaderBase

SUMMARY = "Measure rows a second, and where the time goes."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--batch-size", type=int, default=4096, metavar="N", help="rows a batch (default 4096)")
    add("--shuffle", action="store_true", help="shuffle, as in training")
    add("--seconds", type=float, default=5.0, metavar="S", help="how long to run (default 5)")


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.seconds < math.inf:
        raise ValueError(f"--seconds must be a number above 0, got {arguments.seconds}.")
    started = perf_counter()
    dataset = open_dataset(arguments)
    opened = perf_counter()
    if not dataset.num_rows:
        raise ValueError(f"{arguments.source[0]} has no rows to time.")
    # A loader of its own pays for compiling, so that what it reads ahead is not counted as free.
    options = dataset, arguments.batch_size, arguments.shuffle
    with compiling_in_place():
        with LoaderBase(*options, global_size=1) as loader:
            next(loader)
            warmed = perf_counter()
        with LoaderBase(*options, global_size=1) as loader:
            seconds = _consume(loader, arguments.seconds)
    stats = loader.stats()

    order = "shuffled" if arguments.shuffle else "in order"
    print(f"{stats['rows'] / seconds:,.0f} rows/s, {stats['batches'] / seconds:,.0f} batches/s")
    print(
        f"{counted(stats['rows'], 'row')} ({stats['rows'] / dataset.num_rows:,.2f} epochs) of "
        f"{counted(len(dataset.schema), 'column')} in {seconds:.2f} s, {order}, "
        f"in batches of {arguments.batch_size:,}"
    )
    if stats["rows"] < dataset.num_rows and seconds < 4 * (warmed - opened):
        print("Much of so short a run may be start-up. Raise --seconds for the steady rate.")
    sections = {
        "Before the run": {"opening": opened - started, "first batch": warmed - opened},
        "The loop's thread": {
            "waiting": stats["wait_seconds"],
            "taking batches": seconds - stats["wait_seconds"],
        },
        "Worker threads, added up": {
            "reading": stats["read_seconds"],
            "mixing": stats["mix_seconds"],
        },
    }
    for title, times in sections.items():
        print(f"\n{title}")
        for name, spent in times.items():
            print(f"  {name:<15}{spent:8.3f} s")


def _consume(loader: LoaderBase, seconds: float) -> float:
    """Take batches, epoch after epoch, for `seconds`. Returns how long that really took."""
    started = perf_counter()
    while True:
        for _ in loader:
            if (spent := perf_counter() - started) >= seconds:
                return spent
