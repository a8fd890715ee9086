"""One pass over a data set, which gives each learning operator the summary of all its rows.

The rows are cut into tasks by the data alone, and the tasks' summaries are merged in order. So
floats come out the same to the last bit on any number of threads, and on a cluster.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import pyarrow as pa

from merlin.loader.cluster import check_client, map_on_cluster
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.encoded import Picked, Unmixed
from merlin.loader.columns.leaves import read_only
from merlin.loader.dataset.reader import Reader
from merlin.loader.graph.learning import LearningOperator
from merlin.loader.graph.node import BoundSelector
from merlin.loader.graph.operator import name_of
from merlin.loader.program.runner import Runner
from merlin.loader.progress import Bar
from merlin.loader.threads import map_in_threads, stream_in_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASK_ROWS = 1 << 17
_TASK_BYTES = 1 << 25


def only_counts(summarize: Item) -> Item:
    """Marks a `summarize` that takes a `Tally` for a column. An override loses the mark."""
    summarize.only_counts = True  # type: ignore[attr-defined]
    return summarize


@dataclass(frozen=True)
class Learner:
    """An operator, and the program that makes its input from the columns that are read."""

    operator: LearningOperator
    selector: BoundSelector
    runner: Runner

    @property
    def takes_tallies(self) -> bool:
        program = self.runner.program
        is_as_read = not program.steps and not program.null_checks
        is_as_read &= len(set(program.outputs.values())) == len(program.outputs)  # No copies.
        return is_as_read and hasattr(self.operator.summarize, "only_counts")

    def summarize(self, rows: Batch) -> Any:
        batch = self.runner.run(rows)
        with self.named_in_errors():
            return self.operator.summarize(self.selector, batch)

    def merge(self, first: Any, second: Any) -> Any:
        with self.named_in_errors():
            return self.operator.merge(first, second)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = name_of(self.operator)
            error.add_note(f"While fitting {name}, on columns {self.selector.names}.")
            raise


@dataclass(frozen=True)
class _Pass:
    reader: Reader
    learners: Sequence[Learner]
    batch_rows: int

    def tasks(self) -> list[list[int]]:
        """Runs of groups, so that small ones do not each pay for a task."""
        tasks: list[list[int]] = []
        rows = self.batch_rows
        for group, count in enumerate(self.reader.group_rows):
            if count and rows + count > self.batch_rows:
                tasks.append([])
                rows = 0
            if count:
                tasks[-1].append(group)
                rows += count
        return tasks

    def run(self, groups: list[int]) -> list[Any]:
        return self.merged(
            self.summaries(rows, (group, part))
            for group in groups
            for part, rows in enumerate(self.reader.stream_encoded(group, self.batch_rows))
        )

    def summaries(self, rows: Unmixed, key: tuple[int, int]) -> list[Any]:
        @cache
        def column(name: str, takes_tally: bool) -> Column:
            one = rows.columns[name]
            if takes_tally and isinstance(one, Picked):
                return one.tallied()
            # The reader may keep these arrays, or they may be the user's own.
            return read_only(one if isinstance(one, Column) else one.expanded())

        def summary(learner: Learner) -> Any:
            takes_tallies = learner.takes_tallies
            columns = {name: column(name, takes_tallies) for name in learner.runner.program.inputs}
            return learner.summarize(Batch.unchecked(columns, rows.rows, Randomness(key)))

        return list(map(summary, self.learners))

    def merged(self, summaries: Iterator[list[Any]]) -> list[Any]:
        total = next(summaries)
        for later in summaries:
            total = list(map(Learner.merge, self.learners, total, later))
        return total


def summarize(
    reader: Reader, learners: Sequence[Learner], label: str, client: Any = None
) -> list[Any]:
    """Each learner's summary. With a Dask `client`, its workers read and summarize."""
    job = _Pass(reader, learners, max(1, min(_TASK_ROWS, _TASK_BYTES // reader.row_bytes)))
    if not (tasks := job.tasks()):
        return job.summaries(Unmixed.of(reader.empty()), (0, 0))
    if client is None:
        results = stream_in_threads(job.run, tasks, max(_threads(), reader.concurrency))
    else:
        check_client(client)
        ahead = 2 * max(1, sum(client.nthreads().values()))
        results = map_on_cluster(client, job.run, tasks, ahead)
    rows = reader.group_rows
    bar = Bar(label, sum(rows), "row", unit_scale=True, leave=False)

    def counted() -> Iterator[list[Any]]:
        for groups, summaries in zip(tasks, results, strict=True):
            yield summaries
            bar.update(sum(rows[group] for group in groups))

    with bar, closing(results):
        return job.merged(counted())


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """For the columns of a summary, where the work on each releases the GIL."""
    return map_in_threads(function, items, _threads())


def _threads() -> int:
    return int(min(pa.cpu_count(), 8))
