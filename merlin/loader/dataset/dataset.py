"""`Dataset`: where the rows are, and what their columns mean."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.dataset import deriving, windows
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.inferred_schema import (
    expand,
    is_hex,
    parse_dtypes,
)
from merlin.loader.dataset.inspection.first_rows import SHOWN_ROWS, table_html, table_lines
from merlin.loader.dataset.opening import Options, open_contents, open_joined
from merlin.loader.dataset.writing.destination import OutputPath
from merlin.loader.dataset.writing.rewrite import rewrite
from merlin.loader.dataset.writing.stored_rows import StoredRows
from merlin.loader.events.engine import DEFAULT_MEMORY_LIMIT, EventEngine
from merlin.loader.events.lengths import Length, Moment
from merlin.loader.expressions import Expr
from merlin.loader.schema import Schema
from merlin.loader.schema.merlin import adopt_schema
from merlin.loader.schema.schema import Names, each_name
from merlin.loader.sources.merlin import unpack_merlin
from merlin.loader.sources.text import TextOptions
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.subsets import Head
from merlin.loader.storage.range_cache import RangeCache
from merlin.loader.storage.room import DEFAULT_SIZE, Cache

if TYPE_CHECKING:
    import pandas


class Dataset:
    """Rows that loaders can read, with a schema and an exact length.

    A data set holds no position and can serve many loaders. It can be pickled to pass to another
    process of the same release, but a pickle is not a way to store it.

    Args:
        source: A file, folder or glob, local or an fsspec URL; a pandas, Polars, cuDF or Dask
            frame; a DuckDB relation; an Arrow table or stream; a Hugging Face data set; a dict of
            arrays; a Delta table; or an Iceberg table or its metadata file. A list of paths, or of
            the others, is read end to end. So is a list of data sets, each with its own options.
        engine: The files' format, when their names and contents do not say: "parquet", "arrow",
            "orc", "csv" or "jsonl". "cudf" decodes Parquet on the GPU.
        schema: A `Schema` or the path of one. It selects the columns that it lists, and its types,
            shapes and tags apply. By default, the schema that is stored with the data is used.
        columns: The columns to read, in order. The name of a struct or a map means all its members.
        targets: The columns to predict. They are tagged `TARGET`, and read even if `columns` or
            `schema` leaves them out. A schema's other targets are left out, unless `columns`
            names them.
        filters: Which rows are wanted: an expression such as `col("day") >= 3`. Or `[(column,
            operator, value), ...]` that must all hold, or a list of such lists of which one must.
        dtypes: Types to read columns as, by name. A value that does not fit is an error. "hex"
            reads a text file's hexadecimal ids as integers.
        fill_null: What nulls hold: one value, or a dict by column. By default floats hold NaN, and
            any other null is an error where it would reach a tensor. A target is filled only by
            a dict.
        version: The version of a Delta table, or the id of an Iceberg table's snapshot. By default,
            the latest when the data set is made.
        cache: "memory" keeps decoded columns for later epochs, with no limit on their size. "disk"
            keeps what is fetched from remote files, in `cache_dir`.
        cache_size: The most that the whole cache folder holds, in bytes or as text.
        cache_dir: Where converted text, sorted events, large streams and remote bytes are kept. By
            default, the user's cache folder.
        storage_options: Passed to the fsspec file system, such as `{"profile": "training"}`.
        sep: The text between the cells of a delimited file. By default it is detected.
        names: The column names of a delimited file that has no header.
        list_sep: The columns of a text file whose cells are lists, each with the text between its
            items, such as `{"genres": "|"}`.
        encoding: A text file's encoding, by any name that Python knows.
        decimal: The decimal mark of a delimited file: "." or ",".
        header: Whether the first row of a delimited file is its header, which `names` then
            replaces. With False and no `names`, the columns are `column_0`, `column_1` and so on.
        skip_rows: How many lines to leave out at the top of each text file.
        quote: The quote character of a delimited file, or "" if it has none.
        escape: A backslash, if a delimited file writes one before a quote within quotes, as Spark
            does. By default such a quote is doubled.
        null_values: Cells of a text file that stand for no value, such as `["-", "-999"]`, besides
            empty ones and words like NA. They hold for every column, or are a dict by column.
        time_format: The columns of a text file whose times are not ISO, each with its `strptime`
            format, such as `{"t": "%m/%d/%Y %H:%M"}`.
        rest_in_last: Whether the last column of a delimited file takes the rest of each line,
            separators and all.
        skip_empty_rows: True leaves out a delimited file's rows of only separators, and the blank
            lines of a file of one column. False reads both as nulls. By default the former are
            nulls, and the latter an error.
        cpu: Accepted for code that was written for Merlin. It has no effect.
        part_size: Accepted for Merlin's code. It has no effect.
        part_mem_fraction: Accepted for Merlin's code. It has no effect.
        npartitions: What `npartitions` reports, for Merlin's code. It changes no rows.

    Examples:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> from merlin.loader import Dataset
        >>> clicks = pa.table({"item": [4, 5, 6], "day": [1, 2, 2], "label": [0, 1, 0]})
        >>> pq.write_table(clicks, "clicks.parquet")
        >>> Dataset("clicks.parquet", columns=["item"], targets="label", filters=[("day", "=", 2)])
        Dataset(2 rows, columns ['item', 'label'])
    """

    def __init__(
        self,
        source: Any,
        engine: str | None = None,
        *,
        schema: Schema | str | os.PathLike[str] | None = None,
        columns: Names | None = None,
        targets: Names | None = None,
        filters: Expr | Sequence[Any] | None = None,
        dtypes: Mapping[str, DTypeLike] | None = None,
        fill_null: Any = None,
        version: int | None = None,
        cache: str | None = None,
        cache_size: int | str = DEFAULT_SIZE,
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        sep: str | None = None,
        names: Sequence[str] | None = None,
        list_sep: Mapping[str, str] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        quote: str | None = None,
        escape: str | None = None,
        null_values: Names | Mapping[str, Names] | None = None,
        time_format: Mapping[str, str] | None = None,
        rest_in_last: bool | None = None,
        skip_empty_rows: bool | None = None,
        cpu: bool | None = None,
        part_size: int | str | None = None,
        part_mem_fraction: float | None = None,
        npartitions: int | None = None,
    ) -> None:
        if isinstance(source, Contents):  # From one of our own methods.
            self._contents, self._schema = source, Schema(source.schema)
            return
        check_choice("cache", cache, (None, "memory", "disk"))
        ranges = RangeCache(Cache.of(cache_dir, cache_size)) if cache == "disk" else None
        if is_instance(source, "merlin.io", "Dataset"):
            source, engine, storage_options, theirs = unpack_merlin(source)
            schema = theirs if schema is None else schema
        if isinstance(source, Iterator) and not hasattr(source, "__arrow_c_stream__"):
            items = list(source)
            source = items if _datasets(items) else iter(items)  # Paths are then put in order.
        given = source if isinstance(source, list | tuple) else [source]
        parts = list(map(contents_of, _datasets(given)))
        if parts:
            cache_dir = next(filter(None, [cache_dir, *(part.cache_dir for part in parts)]), None)
        types, conditions = parse_dtypes(dtypes), Filters.parse(filters)
        hexes = tuple(name for name, dtype in (dtypes or {}).items() if is_hex(dtype))
        dialect = encoding, decimal, header, skip_rows, quote, escape, cast(Any, null_values), hexes
        layout = time_format or {}, rest_in_last, skip_empty_rows
        text = TextOptions(sep, cast(Any, names), list_sep or {}, types, *dialect, *layout)
        version = None if version is None else check_integer("version", version, -(2**63))
        is_chosen = cache_dir is not None or cache_size != DEFAULT_SIZE
        room = Cache.of(cache_dir, cache_size) if is_chosen else None
        columns, targets = (None if one is None else each_name(one) for one in (columns, targets))
        options = Options(
            engine=engine,
            storage_options=storage_options,
            text=text,
            version=version,
            filters=conditions,
            schema=_loaded(schema),
            columns=columns,
            targets=targets,
            dtypes=types,
            fill_null=fill_null,
            cache_dir=room,
            ranges=ranges,
            keeps_columns=cache == "memory",
        )
        rows = open_joined(parts, options) if parts else open_contents(source, options)
        self._contents = _partitioned(deriving.filtered(rows, conditions), npartitions)
        self._schema = Schema(rows.schema)

    @property
    def schema(self) -> Schema:
        """The columns to read. Edit or replace it before making a loader."""
        return self._schema

    @schema.setter
    def schema(self, schema: Schema) -> None:
        self._schema = _checked_schema(schema)

    @property
    def num_rows(self) -> int:
        """The exact number of rows, after any filters."""
        return sum(self._contents.source.group_rows)

    @property
    def version(self) -> int | None:
        """The `version=` that reads a Delta or Iceberg table's same rows again, and else None."""
        return self._contents.version

    @property
    def npartitions(self) -> int:
        """The number of groups in which the rows are read, unless `repartition` chose one."""
        return self._contents.npartitions or max(1, len(self._contents.source.group_rows))

    def head(self, n: int = 5) -> "Dataset":
        """The first rows, as a data set that shows them when it is printed.

        Args:
            n: How many to keep, at most.

        Examples:
            >>> from merlin.loader import Dataset
            >>> Dataset({"item": range(100)}).head(3)
            Dataset(3 rows, columns ['item'])
            item
               0
               1
               2
        """
        return Dataset(deriving.head(contents_of(self), _count("n", n, 0)))

    def split(
        self,
        fractions: Iterable[float],
        seed: int = 0,
        *,
        by: Names | None = None,
        blind: bool = False,
    ) -> list["Dataset"]:
        """Deal the rows at random into data sets that share none.

        The same data, layout and seed give the same parts, on any machine and in any release.
        Rows from `with_history` can only be split by their histories' key.

        Args:
            fractions: Each part's share of the rows. They add up to 1.
            seed: Chooses which rows go to which part.
            by: The columns of a key whose rows stay together. A hash of the key chooses its part,
                so the shares are approximate, and a key goes to the same part in any data set.
                A part that is split again by the same key draws anew.
            blind: Split even where histories would leak, hash a float key by its bits, and take
                no account of splits that were made before the rows were joined or written.

        Examples:
            >>> from merlin.loader import Dataset
            >>> train, test = Dataset({"item": range(100)}).split([0.8, 0.2], seed=1)
            >>> train.num_rows, test.num_rows
            (80, 20)
        """
        return list(map(Dataset, deriving.split(contents_of(self), fractions, seed, by, blind)))

    def filter(self, filters: Expr | Sequence[Any]) -> "Dataset":
        """The rows that meet conditions, in their order.

        Args:
            filters: An expression that must be true. Or `[(column, operator, value), ...]` that
                must all hold, or a list of such lists of which one must.

        Examples:
            >>> from merlin.loader import Dataset, col
            >>> Dataset({"day": [1, 2, 3]}).filter(col("day") < 3).num_rows
            2
        """
        return Dataset(deriving.filtered(contents_of(self), Filters.parse(filters)))

    def sample(
        self,
        fraction: float | Mapping[Any, float],
        *,
        by: str | None = None,
        weight: str | None = None,
        redraw: bool = False,
        seed: int = 0,
    ) -> "Dataset":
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
        return Dataset(deriving.sample(contents_of(self), fraction, by, weight, redraw, seed))

    def k_core(
        self,
        columns: Names,
        k: int,
        *,
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> "Dataset":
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
        rows, engine = self._to_sort(client, memory_limit)
        return Dataset(deriving.k_core(rows, columns, k, engine))

    def split_last(
        self,
        n: int,
        by: Names,
        order_by: str,
        *,
        blind: bool = False,
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> tuple["Dataset", "Dataset"]:
        """Set each key's latest rows apart, as `(rest, last)`. Both keep this data set's order.

        Args:
            n: How many rows of each key go to `last`. A key with no more than `n` stays in `rest`.
            by: The columns of the key, such as the user.
            order_by: The column of times. Ties go by the order of the original source.
            blind: Split even where histories by another key or time would leak.
            client: A Dask client whose cluster does the sorting, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset
            >>> log = Dataset({"user": [1, 1, 1, 2], "time": [3, 1, 2, 5]})
            >>> train, test = log.split_last(1, by="user", order_by="time")
            >>> train.num_rows, test.num_rows
            (3, 1)
        """
        rows, engine = self._to_sort(client, memory_limit)
        rest, last = deriving.split_last(rows, n, by, order_by, engine, blind)
        return Dataset(rest), Dataset(last)

    def with_history(
        self,
        columns: Names,
        by: Names,
        order_by: str,
        length: int,
        *,
        where: Expr | Sequence[Any] | None = None,
        events: "Dataset | None" = None,
        strict: bool = True,
        suffix: str = "_history",
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> "Dataset":
        """Every row, with lists of the values that its key had earlier, oldest first.

        The events are sorted into the cache once, and the lists are cut as rows are read.

        Args:
            columns: The columns to list.
            by: The columns of the key, such as the user.
            order_by: The column of times.
            length: How many of the latest earlier events a list holds, at most.
            where: Which events count, such as `col("click") == 1`. No row is dropped.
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
        rows, engine = self._to_sort(client, memory_limit)
        other = None if events is None else _other("events", events)
        return Dataset(
            deriving.with_history(
                rows, columns, by, order_by, length, where, other, bool(strict), suffix, engine
            )
        )

    def with_aggregates(
        self,
        columns: Mapping[str, Expr],
        by: Names,
        order_by: str,
        *,
        window: Length | Mapping[str, Length | None] | None = None,
        lag: Length = 0,
        events: "Dataset | None" = None,
        where: Expr | Sequence[Any] | None = None,
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> "Dataset":
        """Every row, with counts, sums and the like of its key's earlier events.

        A row at time `t` sees the events in `[t - lag - window, t - lag)`, so never its own time.

        Args:
            columns: The new columns by name. Each is an expression with `count()`, or with `sum`,
                `mean`, `min`, `max`, `last` or `count` of the events' columns, which skip nulls.
            by: The columns of the key, such as the user.
            order_by: The column of times.
            window: How far back a row sees; by default to the start. It is a `datetime.timedelta`
                for a column of times, and a number for a column of numbers. A dict of several
                makes every column for each, with `_` and that window's name added to its own.
            lag: How long an event takes to reach the server.
            events: Another data set to take the events from, with the same key and time columns.
            where: A condition that says which events count. No row is dropped.
            client: A Dask client whose cluster does the work, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset, col, count
            >>> log = Dataset({"user": [1, 1, 1, 1], "time": [1, 2, 2, 9], "click": [1, 0, 1, 1]})
            >>> columns = {"views": count(), "clicks": col("click").sum()}
            >>> log.with_aggregates(columns, by="user", order_by="time", window=7).head()
            Dataset(4 rows, columns ['user', 'time', 'click', 'views', 'clicks'])
            user  time  click  views  clicks
               1     1      1      0       0
               1     2      0      1       1
               1     2      1      1       1
               1     9      1      2       1
        """
        call = self._to_merge("with_aggregates", events, by, order_by, where, client, memory_limit)
        return Dataset(windows.with_aggregates(call, columns, window, lag))

    def with_labels(
        self,
        columns: Mapping[str, Expr],
        by: Names,
        order_by: str,
        *,
        within: Length,
        events: "Dataset | None" = None,
        where: Expr | Sequence[Any] | None = None,
        until: Moment | None = None,
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> "Dataset":
        """The rows, with targets that are made from their key's events in `(t, t + within]`.

        A row whose window ends after `until` has no known label yet, and is dropped.

        Args:
            columns: The new targets by name, as for `with_aggregates`.
            by: The columns of the key, such as the user and the item.
            order_by: The column of times.
            within: How far ahead a row sees: a `datetime.timedelta`, or a number for numbers.
            events: Another data set to take the events from, with the same key and time columns.
            where: A condition that says which events count.
            until: The time up to which the events are complete; by default that of the last one.
            client: A Dask client whose cluster does the work, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset, count
            >>> views = Dataset({"user": [1, 1, 1], "time": [1, 20, 35]})
            >>> orders = Dataset({"user": [1, 2], "time": [5, 40]})
            >>> label = {"bought": count() > 0}
            >>> views.with_labels(label, "user", "time", within=10, events=orders).head()
            Dataset(2 rows, columns ['user', 'time', 'bought'])
            user  time  bought
               1     1    True
               1    20   False
        """
        call = self._to_merge("with_labels", events, by, order_by, where, client, memory_limit)
        return Dataset(windows.with_labels(call, columns, within, until))

    def join_asof(
        self,
        other: "Dataset",
        by: Names,
        order_by: str,
        *,
        tolerance: Length | None = None,
        lag: Length = 0,
        suffix: str = "",
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> "Dataset":
        """Every row, with the columns of its key's latest earlier row in `other`, or with nulls.

        Args:
            other: A log of changes, such as of prices, with the same key and time columns.
            by: The columns of the key, such as the item.
            order_by: The column of times. A change at a row's own time is not seen.
            tolerance: How old a change may be, not counting `lag`; by default any age.
            lag: How long a change takes to reach the server.
            suffix: What is added to the names of the new columns.
            client: A Dask client whose cluster does the work, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset
            >>> views = Dataset({"item": [7, 7, 7], "time": [1, 5, 6]})
            >>> prices = Dataset({"item": [7, 7], "time": [2, 5], "price": [9.5, 8.5]})
            >>> views.join_asof(prices, by="item", order_by="time").compute()["price"].tolist()
            [nan, 9.5, 8.5]
        """
        _other("other", other)
        call = self._to_merge("join_asof", other, by, order_by, None, client, memory_limit)
        return Dataset(windows.join_asof(call, tolerance, lag, suffix))

    def sequences(
        self,
        by: Names,
        order_by: str | None = None,
        *,
        min_length: int = 1,
        max_length: int | None = None,
        stride: int | None = None,
        gap: Length | None = None,
        constants: Names = (),
        client: Any = None,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> "Dataset":
        """One row for each key, with every other column as a list in time order.

        Args:
            by: The columns of the key, such as the user.
            order_by: The column of times. Ties go by the order of the original source, and so do
                all events if it is None.
            min_length: Sequences with fewer events are dropped.
            max_length: How many of its latest events a sequence keeps, at most.
            stride: Cut a longer sequence into rows of `max_length` events, which end this many
                events apart, rather than drop its early events.
            gap: A longer pause starts a new row. It is a `datetime.timedelta` for a column of
                times, and a number for a column of numbers.
            constants: Columns that stay single values. One that varies in a sequence is an error.
            client: A Dask client whose cluster does the sorting, into a shared `cache_dir`.
            memory_limit: What sorting may use before it spills to the cache folder.

        Examples:
            >>> from merlin.loader import Dataset
            >>> log = Dataset({"user": [1, 1, 1, 2], "item": [7, 8, 9, 7], "time": [1, 2, 90, 5]})
            >>> log.sequences("user", "time", gap=30)
            Dataset(3 rows, columns ['user', 'item', 'time'])
        """
        rows, engine = self._to_sort(client, memory_limit)
        options = min_length, max_length, gap, constants, stride
        return Dataset(deriving.sequences(rows, by, order_by, *options, engine))

    def repartition(
        self, npartitions: int | None = None, partition_size: int | str | None = None
    ) -> "Dataset":
        """The same rows, reporting `npartitions`, for code that was written for Merlin.

        Loaders divide rows among ranks exactly whatever the layout, so nothing has to move.

        Args:
            npartitions: What the result's `npartitions` reports.
            partition_size: Accepted for Merlin's code. It has no effect.

        Examples:
            >>> from merlin.loader import Dataset
            >>> Dataset({"item": range(100)}).repartition(4).npartitions
            4
        """
        return Dataset(_partitioned(contents_of(self), npartitions))

    def to_parquet(
        self,
        path: str | os.PathLike[str],
        *,
        shuffle: bool = False,
        seed: int = 0,
        overwrite: bool = False,
    ) -> "Dataset":
        """Write the rows as Parquet, in row groups that shuffle well, and return the result.

        Values, nulls, types and the schema are kept. Memory does not grow with the data, and the
        result appears whole or not at all.

        Args:
            path: A local folder, or one file if it ends in ".parquet". It must lie apart from
                this data set's own files.
            shuffle: Whether to put all the rows in a uniformly random order.
            seed: Chooses that order. Only the seed and the number of rows decide it.
            overwrite: Whether to replace `path`, if it holds only Parquet and its side files.

        Returns:
            The written data set. It has this one's schema, `fill_null` and `cache`, so it gives a
            loader the same values.

        Examples:
            >>> from merlin.loader import Dataset
            >>> clicks = Dataset({"item": [7, 8, 9], "label": [1, 0, 1]}, targets="label")
            >>> clicks.head(2).to_parquet("train", shuffle=True)
            Dataset(2 rows, columns ['item', 'label'])
        """
        rows = contents_of(self)
        destination = OutputPath.of(path, overwrite, rows.places)
        order = check_integer("seed", seed, -(2**63)) if shuffle else None
        rewrite(rows, destination, order)
        cache = None if rows.shared.cache is None else "memory"
        options: Any = {"schema": rows.schema, "cache": cache, "cache_dir": rows.cache_dir}
        written = contents_of(Dataset(destination.path, "parquet", **options))
        filled = {
            name: replace(spec, fill=own.fill, fill_is_named=own.fill_is_named)
            for name, spec in written.opened.items()
            if (own := rows.specs.get(name))
        }
        return Dataset(written.read_as(filled, written.schema))

    def to_iter(self, columns: Names | None = None) -> Iterator["pandas.DataFrame"]:
        """The rows in order, as pandas frames of at most 65,536 rows each.

        They hold what `to_parquet` would write, so nulls stay null whatever `fill_null` says.

        Args:
            columns: The columns to read; by default all.

        Examples:
            >>> from merlin.loader import Dataset
            >>> [frame.shape for frame in Dataset({"a": [1, 2], "b": [3, 4]}).to_iter(["a"])]
            [(2, 1)]
        """
        rows = contents_of(self)
        chosen = rows.schema if columns is None else rows.schema[expand(rows.fields, columns)]
        return map(_as_frame, StoredRows(rows, chosen))

    def compute(self) -> "pandas.DataFrame":
        """All the rows as one pandas frame, with the values that `to_iter` gives.

        Examples:
            >>> from merlin.loader import Dataset
            >>> Dataset({"item": range(100)}).head(3).compute()["item"].tolist()
            [0, 1, 2]
        """
        rows = StoredRows(contents_of(self), self._schema)
        return _as_frame(pa.concat_tables([rows.schema.empty_table(), *rows]))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The rows in order, as `to_parquet` would write them, read only as they are asked for."""
        reader = StoredRows(contents_of(self), self._schema).reader()
        return reader.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        lines = table_lines(contents_of(self)) if self._is_head else []  # Sure to be quick.
        return "\n".join([self._title, *lines])

    def __str__(self) -> str:
        lines = table_lines(contents_of(self), SHOWN_ROWS if self._is_head else 5, typed=True)
        return "\n".join([self._title, *lines])

    def _repr_html_(self) -> str:
        return table_html(contents_of(self), SHOWN_ROWS if self._is_head else 5)

    @property
    def _is_head(self) -> bool:
        return isinstance(self._contents.source, Head)

    @property
    def _title(self) -> str:
        names = self._schema.column_names
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        return f"Dataset({self.num_rows:,} rows, columns {names[:8]}{more})"

    def _to_sort(self, client: Any, memory_limit: int | str) -> tuple[Contents, EventEngine]:
        return contents_of(self), EventEngine.of(self._contents.cache_dir, client, memory_limit)

    def _to_merge(
        self,
        method: str,
        events: "Dataset | None",
        by: Names,
        order_by: str,
        where: Expr | Sequence[Any] | None,
        client: Any,
        memory_limit: int | str,
    ) -> windows.Merge:
        rows, engine = self._to_sort(client, memory_limit)
        other = None if events is None else _other("events", events)
        return windows.Merge(method, rows, other, by, order_by, Filters.parse(where), engine)


def contents_of(data: Dataset) -> Contents:
    """What `data` holds now. Users may edit its schema in place, so that is copied at each use."""
    return replace(data._contents, schema=Schema(data._schema), earlier=data._contents.known)


def _other(argument: str, data: Dataset) -> Contents:
    if not isinstance(data, Dataset):
        raise TypeError(f"{argument} must be a Dataset, got a {type(data).__name__}.")
    return contents_of(data)


def _partitioned(rows: Contents, count: int | None) -> Contents:
    return replace(rows, npartitions=None if count is None else _count("npartitions", count, 1))


def _as_frame(table: pa.Table) -> "pandas.DataFrame":
    return table.to_pandas(integer_object_nulls=True)  # As floats, large ids would be rounded.


def _datasets(items: Sequence[Any]) -> list[Dataset]:
    found = [item for item in items if isinstance(item, Dataset)]
    if found and len(found) < len(items):
        raise TypeError("To join data sets with other things, first make a Dataset of each.")
    return found


def _loaded(schema: Schema | str | os.PathLike[str] | None) -> Schema | None:
    if isinstance(schema, str | os.PathLike):
        return Schema.load(schema)
    return None if schema is None else _checked_schema(schema)


def _checked_schema(schema: Any) -> Schema:
    schema = adopt_schema(schema)
    if not isinstance(schema, Schema):
        raise TypeError(f"schema must be a Schema, got a {type(schema).__name__}.")
    return schema


def _count(name: str, value: int, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")
    return int(value)
