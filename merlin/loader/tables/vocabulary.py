"""Ids in the order of their codes, with how often each was seen."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from merlin.loader.arguments import check_integer
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.graph.node import BoundSelector, Columns, as_selector
from merlin.loader.graph.samples import typed_schema
from merlin.loader.graph.summaries import Learner, summarize
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Program
from merlin.loader.program.runner import Runner
from merlin.loader.tables.counts import CountIds, Counts


class Vocabulary:
    """Distinct ids and their counts, by falling count and then by value. It never changes.

    Make one with `Vocabulary.count`, or take one from a fitted workflow. It is accepted wherever
    a list of ids is. After `Workflow.partial_fit`, new ids always follow the old ones.

    Args:
        seen: every id that was counted, as an Arrow array, with those that have codes first.
        seen_counts: how often each was seen. An id without a code may qualify for one later.
        size: how many have codes.
        of_codes: whether the ids are themselves the codes of a `Categorify`.

    Examples:
        >>> from merlin.loader import Dataset, Vocabulary
        >>> visits = Dataset({"city": ["Oslo", "Pune", "Lima", "Pune"]})
        >>> cities = Vocabulary.count(visits, "city", max_size=2)
        >>> cities.ids.tolist(), cities.counts.tolist(), len(cities)
        (['Pune', 'Lima'], [2, 1], 2)
    """

    def __init__(
        self, seen: pa.Array, seen_counts: HostArray, size: int, of_codes: bool = False
    ) -> None:
        self.seen, self.seen_counts, self._size, self.of_codes = seen, seen_counts, size, of_codes

    @classmethod
    def count(
        cls, dataset: Any, columns: Columns, min_count: int = 1, max_size: int | None = None
    ) -> Self:
        """Count the ids in some columns, in one pass. Nulls are not counted.

        An id in the history of a column that is counted too is not counted again.

        Args:
            dataset: a `Dataset`, or anything that one can be made from.
            columns: the names or tags of columns of integers or strings, or of lists of them.
            min_count: how often an id must occur to be included.
            max_size: the most ids to include.
        """
        limits = check_limits(min_count, max_size)
        data = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        schema = typed_schema(data, data.schema)
        if not (names := as_selector(columns).resolve(schema)):
            raise ValueError(f"No column is selected by {columns!r}.")
        schema = schema.select_by_name(names)
        unchanged = Runner(Program.passing(schema))
        learner = Learner(CountIds(), BoundSelector(names, schema), unchanged)
        (counts,) = summarize(contents_of(data).reader(schema), [learner], "Counting")
        counted = cls.from_counts(counts, *limits)
        counted.of_codes = all(column.facts.is_coded for column in schema)
        return counted

    @classmethod
    def from_counts(cls, counts: Counts, min_count: int = 1, max_size: int | None = None) -> Self:
        ids, totals = counts.totals()
        return cls(ids, totals, _admitted(totals, min_count, max_size))

    def extended(self, counts: Counts, min_count: int = 1, max_size: int | None = None) -> Self:
        """With `counts` added, which it uses up. Ids that now qualify follow those with codes."""
        ids, totals = counts.merge(Counts(self.seen, self.seen_counts)).totals()
        old = pc.index_in(self.to_arrow(), ids).to_numpy()
        others = np.delete(np.arange(len(ids)), old)
        room = None if max_size is None else max_size - len(self)
        order = np.concatenate([old, others])
        size = len(self) + _admitted(totals[others], min_count, room)
        return type(self)(ids.take(order), totals[order], size)

    @cached_property
    def ids(self) -> HostArray:
        """The ids, as a read-only array of integers or of Python strings."""
        return _read_only(self.to_arrow().to_numpy(zero_copy_only=False))

    @property
    def counts(self) -> HostArray:
        """How often each id was seen, as a read-only array."""
        return _read_only(self.seen_counts[: self._size])

    def to_arrow(self) -> pa.Array:
        """The ids as an Arrow array, which makes no Python object for a string."""
        return self.seen.slice(0, self._size)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int | str | bytes]:
        yield from self.ids.tolist()

    def __getitem__(self, places: Any) -> Any:
        return self.ids[places]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return self.ids.astype(dtype or self.ids.dtype, copy=bool(copy))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        return self.to_arrow().equals(other.to_arrow()) and np.array_equal(
            self.counts, other.counts
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.seen, self.seen_counts, self._size, self.of_codes)

    def __repr__(self) -> str:
        first = str(self.to_arrow()[:3].to_pylist())[:-1]
        return f"Vocabulary({len(self):,} ids: {first}{', ...' * (len(self) > 3)}])"


def holds_codes(ids: object) -> bool:
    return isinstance(ids, Vocabulary) and ids.of_codes


def check_limits(min_count: int, max_size: int | None) -> tuple[int, int | None]:
    least = check_integer("min_count", min_count, 0)
    return least, None if max_size is None else check_integer("max_size", max_size, 1)


def _admitted(falling_counts: HostArray, min_count: int, room: int | None) -> int:
    qualified = int(np.count_nonzero(falling_counts >= min_count))
    return qualified if room is None else min(qualified, room)


def _read_only(array: HostArray) -> HostArray:
    array.flags.writeable = False
    return array
