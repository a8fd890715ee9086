"""The methods that make one data set from another."""

import copy
import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from merlin.loader.arguments import check_integer
from merlin.loader.io import describe
from merlin.loader.io.events import marks
from merlin.loader.io.events.engine import DEFAULT_MEMORY_LIMIT, EventEngine
from merlin.loader.io.events.histories import histories
from merlin.loader.io.events.sequences import Gap, sequences
from merlin.loader.io.reader import Shared
from merlin.loader.io.settings import Settings
from merlin.loader.io.source import Source
from merlin.loader.io.views import sampling, subsets
from merlin.loader.io.views.filters import Filters
from merlin.loader.io.views.keys import Keys, column_names
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import Names


class Derivable(Settings):
    """The part of `Dataset` that chooses rows and adds columns. Nothing here changes `self`."""

    _shared: Shared
    _npartitions: int | None
    _digest: str | None
    _chosen_by_file: set[str] | None
    _split_by: tuple[tuple[str, ...], ...] = ()  # The keys of the splits that led here.

    def split(
        self, fractions: Iterable[float], seed: int = 0, *, by: Names | None = None
    ) -> list[Self]:
        """Deal the rows at random into data sets that share none.

        The same data, layout and seed give the same parts, on any machine and in any release.

        Args:
            fractions: Each part's share of the rows. They add up to 1.
            seed: Chooses which rows go to which part.
            by: The columns of a key whose rows stay together. A hash of the key chooses its part,
                so the shares are approximate, and a key goes to the same part in any data set.
                A part that is split again by the same key draws anew.

        Examples:
            >>> from merlin.loader import Dataset
            >>> train, test = Dataset({"item": range(100)}).split([0.8, 0.2], seed=1)
            >>> train.num_rows, test.num_rows
            (80, 20)
        """
        shares = list(map(float, fractions)) if isinstance(fractions, Iterable) else []
        if not (math.isclose(sum(shares), 1, abs_tol=1e-6) and min(shares) >= 0):
            raise ValueError(
                f"fractions must be shares that add up to 1, such as [0.8, 0.2]; got {fractions}."
            )
        self._refuse_redraws("split")
        seed = operator.index(seed)
        if by is None:
            return list(map(self._derive, subsets.split(self._source, shares, seed)))
        log = self._typed()
        keys = Keys.of(log.fields, by)
        # With the same draws, a part of an earlier split would all go one way.
        if earlier := self._split_by.count(keys.by):
            seed = subsets.seeded_key(seed, earlier)
        parts = list(map(self._derive, sampling.split_by_key(log, keys, shares, seed)))
        for part in parts:
            part._split_by = (*self._split_by, keys.by)
        return parts

    def filter(self, filters: Sequence[Any]) -> Self:
        """The rows that meet conditions, in their order.

        Args:
            filters: `[(column, operator, value), ...]` that must all hold, or a list of such lists
                of which one must.

        Examples:
            >>> from merlin.loader import Dataset
            >>> Dataset({"day": [1, 2, 3]}).filter([("day", "<", 3)]).num_rows
            2
        """
        return self._derive(self._filtered(Filters.parse(filters)))

    def sample(
        self,
        fraction: float | Mapping[Any, float],
        *,
        by: str | None = None,
        weight: str | None = None,
        redraw: bool = False,
        seed: int = 0,
    ) -> Self:
        """A random share of the rows, rounded to the nearest row, in their order.

        Args:
            fraction: The share to keep, from 0 to 1. With `by`, a dict of shares by value; the
                rows with other values are all kept.
            by: The column whose values have shares of their own.
            weight: The name of a new float32 column that holds 1 / share.
            redraw: Whether a shuffled loader draws other rows in each epoch, always as many.
                Everything else sees the first draw, and only `Dataset([...])` may follow.
            seed: Chooses the rows.

        Examples:
            >>> from merlin.loader import Dataset
            >>> clicks = Dataset({"label": [1] * 10 + [0] * 990})
            >>> clicks.sample({0: 0.1}, by="label", weight="weight")
            Dataset(109 rows, columns ['label', 'weight'])
        """
        if isinstance(fraction, Mapping) != isinstance(by, str) or not isinstance(by, str | None):
            raise TypeError(
                "Give one share, as in sample(0.1), or shares by the values of one column, as in "
                f"sample({{0: 0.1}}, by='label'); got {fraction!r} and by={by!r}."
            )
        given, rest = (fraction, 1.0) if isinstance(fraction, Mapping) else ({}, fraction)
        shares = {value: _share(share) for value, share in given.items()}
        self._refuse_redraws("sample")
        self._refuse_taken([] if weight is None else [weight], "weight")
        log = self._typed()
        if by is not None:
            describe.comparable_kinds(log.fields, [by], {})
        sample = sampling.Sample(log, by, shares, _share(rest), operator.index(seed), bool(redraw))
        if weight is None:
            return self._derive(sample)
        weighted = sampling.Weighted(sample, self._fields, log.fields, weight)
        return self._computed(weighted, [*self._schema, ColumnSchema(weight)], self._fills())

    def k_core(
        self,
        columns: Names,
        k: int,
        *,
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> Self:
        """Drop the rows of rare values, again and again, until none is rare. The order stays.

        Args:
            columns: The columns whose values are counted, each on its own.
            k: How many rows every value that is left has, at least.
            client: A Dask client whose cluster does the sorting, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset
            >>> log = Dataset({"user": [1, 1, 2, 2, 3, 3], "item": [7, 8, 7, 8, 8, 9]})
            >>> log.k_core(["user", "item"], 2).num_rows
            4
        """
        names, k = column_names("columns", columns), check_integer("k", k, 1)
        engine = self._engine("k_core", client, memory_limit)
        return self._derive(marks.k_core(self._typed(), names, k, engine))

    def split_last(
        self,
        n: int,
        by: Names,
        order_by: str,
        *,
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> tuple[Self, Self]:
        """Set each key's latest rows apart, as `(rest, last)`. Both keep this data set's order.

        Args:
            n: How many rows of each key go to `last`. A key with no more than `n` stays in `rest`.
            by: The columns of the key, such as the user.
            order_by: The column of times. Ties go by the order of the original source.
            client: A Dask client whose cluster does the sorting, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset
            >>> log = Dataset({"user": [1, 1, 1, 2], "time": [3, 1, 2, 5]})
            >>> train, test = log.split_last(1, by="user", order_by="time")
            >>> train.num_rows, test.num_rows
            (3, 1)
        """
        n, engine = check_integer("n", n, 1), self._engine("split_last", client, memory_limit)
        log = self._typed()
        rest, last = marks.split_last(log, Keys.timed(log.fields, by, order_by), n, engine)
        return self._derive(rest), self._derive(last)

    def with_history(
        self,
        columns: Names,
        by: Names,
        order_by: str,
        length: int,
        *,
        where: Sequence[Any] | None = None,
        events: "Derivable | None" = None,
        strict: bool = True,
        suffix: str = "_history",
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> Self:
        """Every row, with lists of the values that its key had earlier, oldest first.

        The events are sorted into the cache once, and the lists are cut as rows are read.

        Args:
            columns: The columns to list.
            by: The columns of the key, such as the user.
            order_by: The column of times.
            length: How many of the latest earlier events a list holds, at most.
            where: Filters that say which events count, such as clicks. No row is dropped.
            events: Another data set to take the events from, with the same key and time columns.
            strict: Whether events at a row's own time are left out. If not, those earlier in the
                original source count, and with `events` all of them do.
            suffix: What is added to a column's name to name its list.
            client: A Dask client whose cluster does the sorting, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset, LoaderBase
            >>> log = Dataset({"user": [1, 1, 1], "item": [9, 7, 8], "time": [3, 1, 2]})
            >>> rows = log.with_history("item", by="user", order_by="time", length=50)
            >>> inputs, _ = LoaderBase(rows, 3).peek()
            >>> inputs["item"].to_list(), inputs["item_history"].to_list()
            ([7, 8, 9], [[], [7], [7, 8]])
        """
        if not isinstance(events, Derivable | None):
            raise TypeError(f"events must be a Dataset, got a {type(events).__name__}.")
        engine, log = self._engine("with_history", client, memory_limit), self._typed()
        owner = self if events is None else events
        owner._refuse_redraws("with_history")
        listed = owner._columns(column_names("columns", columns))
        lists = {f"{column.name}{suffix}": column.name for column in listed}
        self._refuse_taken(lists, "suffix")
        source = histories(
            log,
            self._columns(self._schema.column_names).column_names,
            lists,
            Keys.timed(log.fields, by, order_by),
            check_integer("length", length, 1),
            where=Filters.parse(where),
            other=None if events is None else events._typed(),
            strict=bool(strict),
            engine=engine,
        )
        added = [
            _as_list(replace(column, name=name, tags=column.tags - {Tags.TARGET}))
            for name, column in zip(lists, listed, strict=True)
        ]
        theirs = owner._fills()
        fills = {name: theirs[column] for name, column in lists.items() if column in theirs}
        dataset = self._computed(source, [*self._schema, *added], self._fills() | fills)
        dataset._places = [*self._places, *owner._places]
        return dataset

    def sequences(
        self,
        by: Names,
        order_by: str,
        *,
        min_length: int = 1,
        max_length: int | None = None,
        gap: Gap | None = None,
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> Self:
        """One row for each key, with every other column as a list in time order.

        Args:
            by: The columns of the key, such as the user.
            order_by: The column of times. Ties go by the order of the original source.
            min_length: Sequences with fewer events are dropped.
            max_length: How many of its latest events a sequence keeps, at most.
            gap: A longer pause starts a new row. It is a `datetime.timedelta` for a column of
                times, and a number for a column of numbers.
            client: A Dask client whose cluster does the sorting, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset
            >>> log = Dataset({"user": [1, 1, 1, 2], "item": [7, 8, 9, 7], "time": [1, 2, 90, 5]})
            >>> log.sequences("user", "time", gap=30)
            Dataset(3 rows, columns ['user', 'item', 'time'])
        """
        least = check_integer("min_length", min_length, 1)
        most = 2**62 if max_length is None else check_integer("max_length", max_length, least)
        engine, log = self._engine("sequences", client, memory_limit), self._typed()
        keys, names = Keys.timed(log.fields, by, order_by), self._schema.column_names
        source = sequences(log, self._columns(names).column_names, keys, least, most, gap, engine)
        columns = [one if one.name in keys.by else _as_list(one) for one in self._columns(names)]
        return self._computed(source, columns, self._fills())

    def _derive(self, source: Source) -> Self:
        dataset = copy.copy(self)
        dataset._source, dataset._schema = source, Schema(self._schema)
        dataset._npartitions = dataset._digest = None
        if source is not self._source and self._shared.cache is not None:
            dataset._shared = Shared({}, self._shared.warned)
        return dataset

    def _computed(
        self, source: Source, columns: Iterable[ColumnSchema], fills: Mapping[str, Any]
    ) -> Self:
        """A data set of other columns, whose source has already given them their types."""
        dataset, schema = self._derive(source), Schema(columns)
        dataset._fields, dataset._dtypes, dataset._device = dict(source.fields), {}, None
        dataset._schema = describe.describe(source.fields, schema.column_names, schema, None, {})
        dataset._fill_null = {name: fills[name] for name in fills if name in source.fields}
        dataset._chosen_by_file = None
        return dataset

    def _filtered(self, conditions: Filters | None) -> Source:
        if not conditions:
            return self._source
        self._refuse_redraws("filter")
        kinds = describe.comparable_kinds(self._fields, conditions.names, self._dtypes)
        return subsets.Filtered(self._source, conditions, kinds)

    def _engine(self, method: str, client: Any, memory_limit: int | str) -> EventEngine:
        self._refuse_redraws(method)
        return EventEngine.of(self._cache_dir, client, memory_limit)

    def _refuse_redraws(self, method: str) -> None:
        if self._source.redraws:
            raise ValueError(
                f"{method} cannot follow sample(redraw=True), whose rows change with the epoch. "
                f"Call {method} first, and sample last."
            )

    def _refuse_taken(self, names: Iterable[str], argument: str) -> None:
        for name in names:
            if name in self._fields:
                raise ValueError(f"There is a column {name!r} already. Choose another {argument}=.")


def _share(value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise ValueError(f"A share of the rows is a number from 0 to 1, got {value!r}.")
    return float(value)


def _as_list(column: ColumnSchema) -> ColumnSchema:
    """A column of lists of `column`'s values. What it said of its own lists' lengths goes."""
    properties = {key: value for key, value in column.properties.items() if key != "value_count"}
    tags = column.tags | {Tags.LIST, Tags.SEQUENCE}
    return ColumnSchema(column.name, tags, properties, column.dtype, (None, *column.shape))
