"""Recognises what a user has passed, opens it as a `Source`, and settles its columns."""

import os
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa

from merlin.loader.arrays.libraries import is_instance
from merlin.loader.arrow.fields import pandas_notes
from merlin.loader.dataset.contents import Contents, Fingerprint
from merlin.loader.dataset.inferred_schema import first_schema, opened_specs
from merlin.loader.dataset.joining import join
from merlin.loader.dataset.reader import Shared
from merlin.loader.dataset.stored_schema import notes_of, stored_schema
from merlin.loader.dataset.writing.destination import local_places
from merlin.loader.errors import PerformanceWarning
from merlin.loader.extras import install_command
from merlin.loader.lakehouse import find_snapshot
from merlin.loader.schema import Schema
from merlin.loader.sources.frames import from_mapping, from_pandas, from_polars
from merlin.loader.sources.ipc import IpcSource
from merlin.loader.sources.memory import DeviceArraySource, MemorySource, are_on_device
from merlin.loader.sources.orc import OrcSource
from merlin.loader.sources.parquet.footers import Footers
from merlin.loader.sources.parquet.notes import with_units
from merlin.loader.sources.parquet.source import ParquetSource
from merlin.loader.sources.source import FileSource, Source
from merlin.loader.sources.streams import open_lazy_frame, open_stream
from merlin.loader.sources.text import (
    CellRules,
    TextOptions,
    cell_rules,
    convert_text,
    text_checksums,
)
from merlin.loader.sources.views.chain import Chain
from merlin.loader.sources.views.earlier_splits import Splits
from merlin.loader.sources.views.filters import Filters
from merlin.loader.sources.views.hive import partition_columns, possible_files
from merlin.loader.sources.views.pandas_index import with_range_index
from merlin.loader.storage.file import File
from merlin.loader.storage.formats import ARROW, CSV, JSONL, ORC, PARQUET, Format
from merlin.loader.storage.listing import Listing, list_files, natural_key
from merlin.loader.storage.range_cache import RangeCache
from merlin.loader.storage.remote import OPENING_CONCURRENCY, without_query
from merlin.loader.storage.room import Cache
from merlin.loader.threads import map_in_threads


@dataclass(frozen=True)
class Options:
    """`Dataset`'s arguments, checked. `ranges` and `keeps_columns` stand for its `cache`."""

    engine: str | None
    storage_options: Mapping[str, Any] | None
    text: TextOptions
    version: int | None
    filters: Filters | None
    schema: Schema | None
    columns: list[str] | None
    targets: list[str] | None
    dtypes: Mapping[str, np.dtype[Any]]
    fill_null: Any
    cache_dir: Cache | None
    ranges: RangeCache | None
    keeps_columns: bool


def open_contents(data: Any, options: Options) -> Contents:
    """The filters have only skipped files here. They are still to be applied to the rows."""
    given = data if isinstance(data, list | tuple) else [data]
    places = local_places(given)
    rows, listing = _open_source(data, options)
    columns, targets = options.columns, options.targets
    noted, declared, by_file = notes_of(rows, listing), options.schema, None
    if declared is None and listing and listing.files:
        declared = stored_schema(
            rows, listing, noted, has_columns=columns is not None, has_targets=targets is not None
        )
        by_file = frozenset(declared.column_names) if declared and columns is None else None
    notes = list({id(one): one for _, one in noted}.values())
    cells = _cells(options.text, listing, rows)
    specs = opened_specs(with_units(rows.fields, notes), options.dtypes, options.fill_null, cells)
    return Contents(
        rows,
        specs,
        first_schema(rows, specs, declared, columns, targets),
        Fingerprint(rows),
        device=rows.device,
        shared=Shared({} if options.keeps_columns else None),
        cache_dir=options.cache_dir,
        places=[*places, *(file.name for file in (listing.files if listing else ()))],
        version=listing.version if listing else None,
        chosen_by_file=by_file,
        splits=Splits.joined([one.splits for one in notes]),
        nan_is_null=_is_from_pandas(given, rows),
        earlier={one.name: one for one in declared or ()},
    )


def open_joined(parts: Sequence[Contents], options: Options) -> Contents:
    """Data sets end to end. What `options` leave open is taken from them."""
    if options.ranges:
        raise ValueError("Give cache='disk' to each of the data sets that are joined.")
    joined = join(parts)
    if options.schema is None:
        if options.columns is None:
            joined.refuse_odd_columns()
        options = replace(options, schema=joined.schema)
    if all(part.shared.cache is not None for part in parts):
        options = replace(options, keeps_columns=True)
    rows = open_contents(joined.source, options)
    return replace(
        rows,
        opened=joined.with_options(rows.opened, rows.schema, own_fills=options.fill_null is None),
        places=[place for part in parts for place in part.places],
        splits=Splits.joined([part.splits for part in parts]),
        nan_is_null=rows.nan_is_null or any(part.nan_is_null for part in parts),
        earlier={name: one for part in (*parts, rows) for name, one in part.known.items()},
    )


def _open_source(data: Any, options: Options) -> tuple[Source, Listing | None]:
    """The source, and its files if it has any."""
    engines = [engine for format in _FORMATS for engine in format.engines]
    if options.engine is not None and options.engine not in engines:
        raise ValueError(f"engine must be None or one of {engines}, got {options.engine!r}.")
    if options.engine in (None, *PARQUET.engines) and (
        snapshot := find_snapshot(data, options.version, options.storage_options)
    ):
        _refuse_text_options(options.text, f"the table {snapshot.root}")
        # The table says what its files' types are, and `dtypes` applies to those.
        open_files = partial(_open_table_files, replace(options, dtypes={}))
        return snapshot.open(options.filters, options.dtypes, open_files)
    if options.version is not None:
        raise ValueError(
            "version= is for a Delta table's folder, or an Iceberg table or its metadata file. "
            f"To read them, run: {install_command('delta')}, or {install_command('iceberg')}"
        )
    if isinstance(data, Iterator | set) and not hasattr(data, "__arrow_c_stream__"):
        data = list(data)
        if all(isinstance(item, str | os.PathLike) for item in data):
            data.sort(key=lambda path: natural_key(str(path)))  # `Path.glob` has no order.
    items = list(data) if isinstance(data, list | tuple) else [data]
    if not items:
        raise ValueError("The list of files is empty.")
    if all(isinstance(item, str | os.PathLike) for item in items):
        default = CSV if options.text.given else None
        listing = list_files(items, options.engine, options.storage_options, [*_FORMATS], default)
        return _open_files(listing, options), listing
    what = "joined data sets" if isinstance(data, Chain) else f"a {type(items[0]).__name__}"
    _refuse_text_options(options.text, what)
    parts = [_open_object(item, options.cache_dir) for item in items]
    if options.engine == "cudf" and not any(part.device for part in parts):
        raise ValueError("engine='cudf' reads Parquet files. Pass a cuDF frame, or leave it out.")
    if len(parts) == 1:
        return parts[0], None
    return Chain(parts, [f"item {number} of the list" for number in range(len(parts))]), None


def _open_object(data: Any, cache_dir: Cache | None) -> Source:
    if isinstance(data, Chain):  # Data sets that were joined.
        return data
    if isinstance(data, pa.Table):
        return with_range_index(MemorySource(data))
    for (module, name), convert in _OBJECTS.items():
        if is_instance(data, module, name):
            return convert(data)
    if is_instance(data, "polars", "LazyFrame"):
        return open_lazy_frame(data, cache_dir)
    if isinstance(data, Mapping):
        return DeviceArraySource(data) if are_on_device(data) else MemorySource(*from_mapping(data))
    if hasattr(data, "__arrow_c_stream__"):
        return open_stream(data, cache_dir)
    raise TypeError(
        "A Dataset reads a path, a list of paths, a pandas, Polars or Dask frame, an Arrow table, "
        f"a Hugging Face data set or a dict of arrays, got a {type(data).__name__}."
    )


def _open_cudf(frame: Any) -> Source:
    from merlin.loader.sources.cudf import CudfFrameSource

    return CudfFrameSource(frame)


def _open_dask(frame: Any) -> Source:
    from merlin.loader.sources.dask import open_dask

    return open_dask(frame)


def _open_hugging_face(rows: Any) -> Source:
    if rows.format["type"] == "custom":
        raise ValueError(
            "This data set has a transform, which its stored rows lack. Pass "
            "rows.with_format(None).map(transform, batched=True) to apply it, or "
            "rows.with_format(None) to read the rows without it."
        )
    return MemorySource(rows.with_format("arrow"))


def _refuse_series(_: Any) -> Source:
    raise TypeError("A series is one column. Pass series.to_frame(), or a dict {name: series}.")


def _refuse_splits(splits: Any) -> Source:
    raise TypeError(f"Choose one of the splits {list(splits)}, as in Dataset(splits['train']).")


def _refuse_stream(_: Any) -> Source:
    raise TypeError("A streamed data set has no length. Load it whole, or pass its Parquet files.")


# The objects of other libraries, by module and class. One line here adds a source.
_OBJECTS: dict[tuple[str, str], Callable[[Any], Source]] = {
    ("pandas", "DataFrame"): lambda frame: MemorySource(*from_pandas(frame)),
    ("polars", "DataFrame"): lambda frame: MemorySource(*from_polars(frame)),
    ("datasets", "Dataset"): _open_hugging_face,
    ("pandas", "Series"): _refuse_series,
    ("polars", "Series"): _refuse_series,
    ("datasets", "DatasetDict"): _refuse_splits,
    ("datasets", "IterableDataset"): _refuse_stream,
    ("datasets", "IterableDatasetDict"): _refuse_stream,
    ("cudf", "DataFrame"): _open_cudf,
    ("dask.dataframe", "DataFrame"): _open_dask,
}


def _parquet_opener(options: Options) -> Callable[[File], FileSource]:
    footers = Footers(options.dtypes)
    if options.engine != "cudf":
        return partial(ParquetSource, footers=footers)
    from merlin.loader.sources.cudf import CudfParquetSource, current_gpu

    return partial(CudfParquetSource, footers=footers, device=current_gpu())


# What opens the files of one data set, by format. One line here adds a format.
# Text is opened once it has been converted to Parquet.
_FORMATS: dict[Format, Callable[[Options], Callable[[File], FileSource]]] = {
    PARQUET: _parquet_opener,
    ARROW: lambda _: IpcSource,
    CSV: _parquet_opener,
    JSONL: _parquet_opener,
    ORC: lambda _: OrcSource,
}


def _open_files(listing: Listing, options: Options) -> Source:
    files, format = listing.files, next(one for one in _FORMATS if one.name == listing.format)
    paths = [without_query(file.path) for file in files]
    constants = partition_columns(paths, listing.root, options.dtypes)
    if format.is_text:
        # Every file is converted, so that neither types nor the cache depend on the filters.
        stored = _convert(listing, options, partitions=constants.keys())
    else:
        _refuse_text_options(options.text, files[0].name)
        stored = _with_cache(files, options.ranges)
    opener, wanted = cache(_FORMATS[format](options)), list(range(len(files)))
    if options.filters and constants:
        [first] = _open_each(opener, [stored[possible_files(options.filters, constants, {})[0]]])
        fields = {name: one for name, one in first.fields.items() if name not in options.dtypes}
        wanted = possible_files(options.filters, constants, fields)
        constants = {name: values.take(wanted) for name, values in constants.items()}
    parts = _open_each(opener, [stored[number] for number in wanted])
    if format.is_text:  # Types change with the options, and a loader's state outlasts that.
        checksums = text_checksums(stored[0])
        parts = [
            one.copy_with(text_checksum=checksums[at])
            for one, at in zip(parts, wanted, strict=True)
        ]
    labels = [files[number].name for number in wanted]
    return Chain(list(map(with_range_index, parts)), labels, constants)


def _open_table_files(options: Options, files: list[File]) -> list[FileSource]:
    return _open_each(_parquet_opener(options), _with_cache(files, options.ranges))


def _open_each(opener: Callable[[File], FileSource], files: list[File]) -> list[FileSource]:
    def open_file(file: File) -> FileSource:
        try:
            return opener(file)
        except Exception as error:
            if file.name not in str(error):
                error.add_note(f"While opening {file.name}.")
            raise

    return map_in_threads(open_file, files, 1 if files[0].is_local else OPENING_CONCURRENCY)


def _with_cache(files: list[File], ranges: RangeCache | None) -> list[File]:
    if ranges is None:
        return files
    if unknown := [file.name for file in files if not (file.is_local or file.is_versioned)]:
        warnings.warn(
            f"The store gives no version for {unknown[0]}, so a copy could be out of date, and "
            "none is kept. Use cache='memory', or download the data.",
            PerformanceWarning,
            stacklevel=6,
        )
    return [replace(file, ranges=ranges) if file.is_versioned else file for file in files]


def _convert(listing: Listing, options: Options, partitions: Container[str]) -> list[File]:
    dtypes = {name: dtype for name, dtype in options.dtypes.items() if name not in partitions}
    text = replace(options.text, dtypes=dtypes)
    chosen = None if options.columns is None else [*options.columns, *(options.targets or ())]
    converted = convert_text(listing.files, listing.format, text, options.cache_dir, chosen)
    return [File.at(fsspec.filesystem("file"), str(path)) for path in converted]


def _refuse_text_options(text: TextOptions, what: str) -> None:
    if text.given:
        raise ValueError(f"{text.given[0]} is for CSV and JSON Lines files, not for {what}.")


def _cells(
    text: TextOptions, listing: Listing | None, rows: Source
) -> Callable[[str], CellRules | None]:
    if not (listing and listing.format in (CSV.name, JSONL.name)):
        return lambda _: None
    return cell_rules(text, listing.format, rows.files()[0].file)


def _is_from_pandas(given: Sequence[Any], rows: Source) -> bool:
    """For a frame, a dict of series, or what pandas wrote."""
    first = given[0]
    values = first.values() if isinstance(first, Mapping) else ()
    return (
        any(is_instance(first, library, "DataFrame") for library in ("pandas", "dask.dataframe"))
        or any(is_instance(each, "pandas", "Series") for each in values)
        or any(pandas_notes(leaf.stored_schema) for leaf in rows.leaves()[:1])
    )
