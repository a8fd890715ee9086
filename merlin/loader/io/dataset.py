"""`Dataset`: where the rows are, and what their columns mean."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from merlin.loader.arguments import check_choice, check_integer, parse_bytes
from merlin.loader.arrays.device import Device
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.io import describe
from merlin.loader.io.deriving import Derivable
from merlin.loader.io.device_reader import DeviceReader
from merlin.loader.io.opening import Options, open_source
from merlin.loader.io.reader import Reader, Shared, known_field
from merlin.loader.io.settings import join
from merlin.loader.io.source import Source
from merlin.loader.io.sources.merlin import unpack_merlin
from merlin.loader.io.text import CellRules, TextOptions, as_detected
from merlin.loader.io.types.fields import Field
from merlin.loader.io.views import subsets
from merlin.loader.io.views.filters import Filters
from merlin.loader.io.writing.destination import OutputPath, local_places
from merlin.loader.io.writing.rewrite import rewrite
from merlin.loader.io.writing.stored import StoredRows
from merlin.loader.schema import Schema
from merlin.loader.schema.merlin import adopt_schema
from merlin.loader.schema.schema import Names, each_name
from merlin.loader.storage.cache import cache_folder
from merlin.loader.storage.formats import CSV, JSONL
from merlin.loader.storage.listing import Listing
from merlin.loader.storage.ranges import RangeCache

if TYPE_CHECKING:
    import pandas


class Dataset(Derivable):
    """Rows that loaders can read, with a schema and an exact length.

    A data set holds no position and can serve many loaders. It can be pickled to pass to another
    process of the same release, but a pickle is not a way to store it.

    Args:
        source: A file, folder or glob, local or an fsspec URL; a pandas, Polars, cuDF or Dask
            frame; an Arrow table; a Hugging Face data set; a dict of arrays; a Delta table; or an
            Iceberg table or its metadata file. A list of paths, or of the others, is read end to
            end. So is a list of data sets, each with its own options.
        engine: The files' format, when their names and contents do not say: "parquet", "arrow",
            "orc", "csv" or "jsonl". "cudf" decodes Parquet on the GPU.
        schema: A `Schema` or the path of one. It selects the columns that it lists, and its types,
            shapes and tags apply. By default, a schema file beside the data is used.
        columns: The columns to read, in order. The name of a struct or a map means all its members.
        targets: The columns to predict. They are tagged `TARGET`, and read even if `columns` or
            `schema` leaves them out.
        filters: `[(column, operator, value), ...]` that must all hold, or a list of such lists
            of which one must.
        dtypes: Types to read columns as, by name. A value that does not fit is an error. "hex"
            reads a text file's hexadecimal ids as integers.
        fill_null: What nulls hold: one value, or a dict by column. By default floats hold NaN, and
            other columns 0, False or "", with a warning.
        version: The version of a Delta table, or the id of an Iceberg table's snapshot. By default,
            the latest when the data set is made.
        cache: "memory" keeps decoded columns for later epochs, with no limit on their size. "disk"
            keeps what is fetched from remote files, in `cache_dir`.
        cache_size: The most that `cache="disk"` keeps there, in bytes or as text.
        cache_dir: Where converted text, sorted events and remote bytes are kept. By default, the
            user's cache folder.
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
        filters: Sequence[Any] | None = None,
        dtypes: Mapping[str, DTypeLike] | None = None,
        fill_null: Any = None,
        version: int | None = None,
        cache: str | None = None,
        cache_size: int | str = "100GB",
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
        cpu: bool | None = None,
        part_size: int | str | None = None,
        part_mem_fraction: float | None = None,
        npartitions: int | None = None,
    ) -> None:
        check_choice("cache", cache, (None, "memory", "disk"))
        limit = parse_bytes("cache_size", cache_size)
        ranges = RangeCache(cache_folder(cache_dir) / "ranges", limit) if cache == "disk" else None
        if is_instance(source, "merlin.io", "Dataset"):
            source, engine, storage_options, theirs = unpack_merlin(source)
            schema = theirs if schema is None else schema
        if isinstance(source, Iterator) and not hasattr(source, "__arrow_c_stream__"):
            items = list(source)
            source = items if _datasets(items) else iter(items)  # Paths are then put in order.
        given = source if isinstance(source, list | tuple) else [source]
        self._places = local_places(given)
        if parts := _datasets(given):
            if ranges:
                raise ValueError("Give cache='disk' to each of the data sets that are joined.")
            joined = join(parts, own_fills=fill_null is None)
            if schema is None and columns is None:
                joined.refuse_odd_columns()
            source, schema = joined.source, joined.schema if schema is None else schema
            fill_null = joined.fills if fill_null is None else fill_null
            cache_dir = next(filter(None, [cache_dir, *(part._cache_dir for part in parts)]), None)
            cache = "memory" if all(part._shared.cache is not None for part in parts) else cache
            self._places = [place for part in parts for place in part._places]
        types, conditions = describe.parse_dtypes(dtypes), Filters.parse(filters)
        hexes = tuple(name for name, dtype in (dtypes or {}).items() if describe.is_hex(dtype))
        dialect = encoding, decimal, header, skip_rows, quote, escape, cast(Any, null_values), hexes
        text = TextOptions(sep, cast(Any, names), list_sep or {}, types, *dialect)
        columns, targets = (None if one is None else each_name(one) for one in (columns, targets))
        chosen = None if columns is None else [*columns, *(targets or ())]
        version = None if version is None else check_integer("version", version, -(2**63))
        options = Options(
            engine, storage_options, cache_dir, text, types, conditions, version, ranges, chosen
        )
        self._source, listing = open_source(source, options)
        self._text: TextOptions | None = parts[0]._text if parts else None
        self._is_json: bool = parts[0]._is_json if parts else False
        if listing and listing.format in (CSV.name, JSONL.name):
            self._text = as_detected(text, self._source.files()[0].file)
            self._is_json = listing.format == JSONL.name
        self._version = listing.version if listing else None
        self._device = self._source.device
        self._places += [file.name for file in listing.files] if listing else []
        self._dtypes = types
        self._cache_dir = None if cache_dir is None else cache_folder(cache_dir)
        self._chosen_by_file: set[str] | None = None
        self._fields = describe.with_declared_kinds(self._source.fields, types)
        self._fill_null = _checked_fill(fill_null, self._fields)
        self._shared = Shared({} if cache == "memory" else None)
        self._npartitions = None if npartitions is None else _count("npartitions", npartitions, 1)
        self._digest: str | None = None
        self._schema = self._describe(schema, listing, columns, targets)
        self._source = self._filtered(conditions)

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
        return sum(self._source.group_rows)

    @property
    def version(self) -> int | None:
        """The `version=` that reads a Delta or Iceberg table's same rows again, and else None."""
        return self._version

    @property
    def npartitions(self) -> int:
        """The number of groups in which the rows are read, unless `repartition` chose one."""
        return self._npartitions or max(1, len(self._source.group_rows))

    def head(self, n: int = 5) -> Self:
        """The first rows, as a data set.

        Args:
            n: How many to keep, at most.

        Examples:
            >>> from merlin.loader import Dataset
            >>> Dataset({"item": range(100)}).head(3)
            Dataset(3 rows, columns ['item'])
        """
        self._refuse_redraws("head")
        return self._derive(subsets.Head(self._source, _count("n", n, 0)))

    def repartition(
        self, npartitions: int | None = None, partition_size: int | str | None = None
    ) -> Self:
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
        dataset = self._derive(self._source)
        if npartitions is not None:
            dataset._npartitions = _count("npartitions", npartitions, 1)
        return dataset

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
        destination = OutputPath.of(path, overwrite, self._places)
        rows = StoredRows(self._source, self._fields, self._columns_to_write())
        order = check_integer("seed", seed, -(2**63)) if shuffle else None
        fields = rewrite(rows, self._schema, destination, order)
        cache = None if self._shared.cache is None else "memory"
        written = Dataset(destination.path, "parquet", schema=self._schema, cache=cache)
        written._fields, written._fill_null = fields, self._fill_null
        written._schema = describe.describe(
            fields, self._schema.column_names, self._schema, None, {}
        )
        written._cache_dir = self._cache_dir
        return written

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
        names = (
            self._schema.column_names if columns is None else describe.expand(self._fields, columns)
        )
        rows = StoredRows(self._source, self._fields, self._schema.select_by_name(names))
        return map(_as_frame, rows)

    def compute(self) -> "pandas.DataFrame":
        """All the rows as one pandas frame, with the values that `to_iter` gives.

        Examples:
            >>> from merlin.loader import Dataset
            >>> Dataset({"item": range(100)}).head(3).compute()["item"].tolist()
            [0, 1, 2]
        """
        rows = StoredRows(self._source, self._fields, self._schema)
        return _as_frame(pa.concat_tables([rows.schema.empty_table(), *rows]))

    def __repr__(self) -> str:
        names = self._schema.column_names
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        return f"Dataset({self.num_rows:,} rows, columns {names[:8]}{more})"

    def _reader(self, schema: Schema) -> Reader:
        arguments = self._source, self._fields, schema, self._fill_null, self._shared
        return DeviceReader(self._device, *arguments) if self._device else Reader(*arguments)

    def _fingerprint(self) -> str:
        """Saved loader states hold it, so it must never change."""
        if self._digest is None:
            facts = [list(self._source.group_rows), self._source.identity()]
            text = json.dumps(facts, sort_keys=True, default=str)
            self._digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._digest

    def _columns_to_write(self) -> Schema:
        """A schema file goes along with the rows, and so do the columns that it omits."""
        chosen = self._chosen_by_file
        if chosen is None or not chosen.issubset(self._schema.column_names):
            return self._schema
        names = describe.default_names(self._source)
        stored = describe.describe(self._fields, names, Schema(), None, self._dtypes)
        return Schema({**stored.column_schemas, **self._schema.column_schemas}.values())

    def _describe(
        self,
        schema: Schema | str | os.PathLike[str] | None,
        listing: Listing | None,
        columns: Names | None,
        targets: Names | None,
    ) -> Schema:
        if isinstance(schema, str | os.PathLike):
            schema = Schema.load(schema)
        elif schema is not None:
            schema = _checked_schema(schema)
        elif listing is not None and listing.files:
            schema = describe.schema_beside(listing, self._source, selects=columns is None)
            if schema is not None and columns is None:
                self._chosen_by_file = set(schema.column_names)
        if columns is not None:
            names = describe.expand(self._fields, columns)
        else:
            names = describe.default_names(self._source) if schema is None else schema.column_names
        labels = None if targets is None else describe.expand(self._fields, targets)
        return describe.describe(self._fields, names, schema or Schema(), labels, self._dtypes)


class Contents(NamedTuple):
    """What the rest of the package may know of a `Dataset`, and users need not.

    Attributes:
        source: Its rows, after any filter or split.
        fields: The source's fields, with the units of time and the text that `dtypes` asked for.
        device: Where its readers leave numbers and lists, or None for the host.
        reader: Makes a reader of a schema's columns, with the types and shapes that they declare.
        fingerprint: Names the rows and their layout in saved loader states.
        cell_rules: Tells how a column's cells were read, or None if the source is not text.
        fill_null: What its nulls hold, as the user gave it.
    """

    source: Source
    fields: Mapping[str, Field]
    device: Device | None
    reader: Callable[[Schema], Reader]
    fingerprint: Callable[[], str]
    cell_rules: Callable[[str], CellRules | None]
    fill_null: Any


def contents_of(data: Dataset) -> Contents:
    def rules(name: str) -> CellRules | None:
        return replace(data._text.rules(name), is_json=data._is_json) if data._text else None

    return Contents(
        data._source,
        data._fields,
        data._device,
        data._reader,
        data._fingerprint,
        rules,
        data._fill_null,
    )


def _as_frame(table: pa.Table) -> "pandas.DataFrame":
    return table.to_pandas(integer_object_nulls=True)  # As floats, large ids would be rounded.


def _datasets(items: Sequence[Any]) -> list[Dataset]:
    found = [item for item in items if isinstance(item, Dataset)]
    if found and len(found) < len(items):
        raise TypeError("To join data sets with other things, first make a Dataset of each.")
    return found


def view_of(data: Dataset, schema: Schema, fields: Mapping[str, Field], fill_null: Any) -> Dataset:
    """The rows of `data`, read with other types."""
    view = data._derive(data._source)
    view._schema, view._fields, view._fill_null = schema, dict(fields), fill_null
    return view


def computed_from(data: Dataset, source: Source, schema: Schema) -> Dataset:
    """The columns of a `source` that makes them from those of `data`."""
    computed = data._computed(source, schema, {})
    computed._text = None
    return computed


def _checked_schema(schema: Any) -> Schema:
    schema = adopt_schema(schema)
    if not isinstance(schema, Schema):
        raise TypeError(f"schema must be a Schema, got a {type(schema).__name__}.")
    return schema


def _checked_fill(fill_null: Any, fields: Mapping[str, Any]) -> Any:
    if isinstance(fill_null, Mapping):
        for name in fill_null:
            known_field(fields, name)
        return dict(fill_null)
    if not isinstance(fill_null, int | float | str | bytes | np.generic | None):
        raise TypeError(f"fill_null is a number, a string or a dict of them, got {fill_null!r}.")
    return fill_null


def _count(name: str, value: int, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")
    return int(value)
