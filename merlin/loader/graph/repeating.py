"""Runs a program on a request in which one row goes with many, such as a user with candidates.

What depends only on the single rows is computed once, and only its result is repeated.
"""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.arrays.deferred import resolved
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.leaves import innermost, map_arrays
from merlin.loader.program import Program, Step
from merlin.loader.program.nulls import with_null_checks
from merlin.loader.program.passes import split
from merlin.loader.program.runner import Runner
from merlin.loader.request import Rows
from merlin.loader.schema import ColumnSchema, Tags

MOST_ADDED = 2 * 10**9
"""The bytes that repeating, or padding, may add to an answer."""
_CHEAP_COPIES = 2**18
"""Up to so many bytes, repeating the request costs less than running a second program."""


@dataclass(frozen=True)
class Split:
    """`once` runs on the single rows. `rest` runs on its results, repeated, and on all others."""

    once: Runner | None
    rest: Runner
    once_padded: Mapping[str, int]
    rest_padded: Mapping[str, int]

    @classmethod
    def of(cls, program: Program, singles: Set[str]) -> Self:
        # No label is learned from a request.
        rest = with_null_checks(program, lambda column: Tags.TARGET not in column.tags)
        if not singles:
            return cls(None, Runner(rest), {}, padded_in(rest.steps))
        once, rest = split(rest, singles, lambda step: step.instruction.traits.rowwise)
        return cls(Runner(once), Runner(rest), padded_in(once.steps), padded_in(rest.steps))

    def run(self, rows: Rows, randomness: Randomness | None = None) -> Batch:
        columns, count, problems = rows.columns, rows.num_rows, list[str]()
        check_added(self.rest_padded, count, "Padding")
        if rows.singles:
            singles = {name: columns[name] for name in rows.singles}
            columns = {name: one for name, one in columns.items() if name not in singles}
            if self.once:
                check_added(self.once_padded, 1, "Padding")
                made = self.once.run(Batch.unchecked(singles, 1), on_nulls=problems.append)
                singles = {name: map_arrays(one, resolved) for name, one in made.items()}
            columns |= repeated(singles, count)
        result = self.rest.run(
            Batch.unchecked(columns, count, randomness), on_nulls=problems.append
        )
        return _BatchWithNulls.of(result, problems[0]) if problems else result


class _BatchWithNulls(Batch):
    """A batch marks its nulls, so they are refused only if it is asked for plain arrays."""

    problem: str

    @classmethod
    def of(cls, batch: Batch, problem: str) -> Self:
        marked = cls(batch)
        marked.problem = problem
        return marked

    def with_columns(self, columns: dict[str, Column]) -> Self:
        other = super().with_columns(columns)
        other.problem = self.problem
        return other

    def to_dict(self) -> dict[str, Any]:
        raise ValueError(self.problem)


def worth_sparing(rows: Rows) -> frozenset[str]:
    """The single rows to compute once."""
    copies = rows.num_rows * sum(_bytes(rows.columns[name]) for name in rows.singles)
    return rows.singles if copies > _CHEAP_COPIES else frozenset()


def repeated(singles: Mapping[str, Column], count: int) -> dict[str, Column]:
    check_added({name: _bytes(one) for name, one in singles.items()}, count - 1, "Repeating")
    first = np.zeros(count, np.int64)
    return {name: one.take(first) for name, one in singles.items()}


def padded_in(steps: Iterable[Step]) -> dict[str, int]:
    """The bytes of one row, for each padded column that `steps` make."""
    sizes: dict[str, int] = {}
    for column in (value.schema for step in steps for value in step.makes):
        sizes[column.name] = max(padded_bytes(column), sizes.get(column.name, 0))
    return {name: size for name, size in sizes.items() if size}


def padded_bytes(column: ColumnSchema) -> int:
    """Those of one row, or 0 if it is not padded."""
    if not (column.is_list and column.facts.is_padded):
        return 0
    width = 8 if column.dtype is None else column.dtype.itemsize
    return width * math.prod(size or 1 for size in column.shape)


def check_added(row_bytes: Mapping[str, int], rows: int, action: str) -> None:
    if (added := rows * sum(row_bytes.values())) > MOST_ADDED:
        name = max(row_bytes, key=row_bytes.__getitem__)
        raise ValueError(
            f"{action} column {name!r} would add {added / 1e9:,.1f} GB to the answer, and the "
            f"limit is {MOST_ADDED / 1e9:.0f} GB. Send fewer rows or shorter lists, or transform "
            "a Dataset with a workflow."
        )


def _bytes(column: Column) -> int:
    values = innermost(column)
    if isinstance(values, Strings):
        return int(values.offsets[-1] - values.offsets[0]) + values.offsets.nbytes
    return int(getattr(values, "nbytes", 0) or 4 * math.prod(values.shape))
