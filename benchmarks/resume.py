"""Time to the first shuffled batch after a resume at 90% of an epoch, against a cold start.

Each time covers opening the files and making the loader. The files are in the page cache.
"""

import statistics
import time
from itertools import islice

from benchmarks.workloads import WORKLOADS
from merlin.loader import Dataset, LoaderBase

WORKLOAD = WORKLOADS["clicks"]
GOAL_RATIO = 1.5
REPEATS = 9


def make(buffer_size: str, ranks: int) -> LoaderBase:
    dataset = Dataset(WORKLOAD.files, targets="label")
    options = {"global_size": ranks, "global_rank": 0, "buffer_size": buffer_size}
    return LoaderBase(dataset, WORKLOAD.batch_size, shuffle=True, **options)


def late_state(buffer_size: str, ranks: int) -> dict:
    with make(buffer_size, ranks) as loader:
        for _ in islice(loader, len(loader) * 9 // 10):
            pass
        return loader.state_dict()


def seconds_to_first_batch(buffer_size: str, state: dict | None) -> float:
    started = time.perf_counter()
    with make(buffer_size, ranks=1) as loader:
        if state:
            loader.load_state_dict(state)
        next(loader)
        return time.perf_counter() - started


def main() -> None:
    print(f"| buffer | start | ms | against cold | at most {GOAL_RATIO} |\n|--:|---|--:|--:|---|")
    for buffer_size in ("64MB", "256MB"):
        states = {
            "cold": None,
            "resumed": late_state(buffer_size, ranks=1),
            "resumed from 4 ranks": late_state(buffer_size, ranks=4),
        }
        # The starts take turns, so that a busy machine slows them alike.
        rounds = [
            [seconds_to_first_batch(buffer_size, state) for state in states.values()]
            for _ in range(REPEATS)
        ]
        medians = list(map(statistics.median, zip(*rounds, strict=True)))
        for name, seconds in zip(states, medians, strict=True):
            ratio = seconds / medians[0]
            verdict = "" if name == "cold" else "yes" if ratio <= GOAL_RATIO else "NO"
            print(f"| {buffer_size} | {name} | {seconds * 1000:.0f} | {ratio:.2f} | {verdict} |")


if __name__ == "__main__":
    main()
