"""Recognises what a user has passed, and opens it as a `Source`."""

import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa

from merlin.loader.io.files.file import File
from merlin.loader.io.files.formats import ENGINES
from merlin.loader.io.files.hive import partition_columns
from merlin.loader.io.files.listing import Listing, list_files
from merlin.loader.io.filters import Filters
from merlin.loader.io.source import Source
from merlin.loader.io.sources.chain import Chain
from merlin.loader.io.sources.footers import Footers
from merlin.loader.io.sources.frames import from_mapping, from_pandas
from merlin.loader.io.sources.memory import MemorySource
from merlin.loader.io.sources.parquet import ParquetSource
from merlin.loader.io.text import TextOptions, convert_text

_REMOTE_FOOTERS = 32


@dataclass(frozen=True)
class Options:
    engine: str | None
    storage_options: Mapping[str, Any] | None
    cache_dir: str | os.PathLike[str] | None
    text: TextOptions
    dtypes: Mapping[str, np.dtype[Any]]
    filters: Filters | None


def open_source(data: Any, options: Options) -> tuple[Source, Listing | None]:
    """The source, and its files if it has any."""
    if options.engine is not None and options.engine not in ENGINES:
        raise ValueError(f"engine must be None or one of {list(ENGINES)}, got {options.engine!r}.")
    items = list(data) if isinstance(data, list | tuple) else [data]
    if not items:
        raise ValueError("The list of files is empty.")
    if all(isinstance(item, str | os.PathLike) for item in items):
        listing = list_files(items, ENGINES.get(options.engine or ""), options.storage_options)
        return _open_files(listing, options), listing
    _refuse_text_options(options.text, f"a {type(items[0]).__name__}")
    parts = [_open_object(item) for item in items]
    if len(parts) == 1:
        return parts[0], None
    return Chain(parts, [f"item {number} of the list" for number in range(len(parts))]), None


def _open_object(data: Any) -> Source:
    if isinstance(data, pa.Table):
        return MemorySource(data)
    for (module, name), convert in _FOREIGN.items():
        if isinstance(data, getattr(sys.modules.get(module), name, ())):
            return convert(data)
    if isinstance(data, Mapping):
        return MemorySource(*from_mapping(data))
    if hasattr(data, "__arrow_c_stream__"):
        return MemorySource(pa.table(data))
    raise TypeError(
        "A Dataset reads a path, a list of paths, a pandas, Polars or Dask frame, an Arrow table, "
        f"a Hugging Face data set or a dict of arrays, got a {type(data).__name__}."
    )


def _open_dask(frame: Any) -> Source:
    from merlin.loader.io.sources.dask import DaskSource

    return DaskSource(frame)


def _refuse_splits(splits: Any) -> Source:
    raise TypeError(f"Choose one of the splits {list(splits)}, as in Dataset(splits['train']).")


def _refuse_stream(_: Any) -> Source:
    raise TypeError("A streamed data set has no length. Load it whole, or pass its Parquet files.")


# A library that has not been imported cannot have made the object, so none is imported here.
_FOREIGN: dict[tuple[str, str], Callable[[Any], Source]] = {
    ("pandas", "DataFrame"): lambda frame: MemorySource(*from_pandas(frame)),
    ("polars", "DataFrame"): lambda frame: MemorySource(frame.to_arrow()),
    ("polars", "LazyFrame"): lambda frame: MemorySource(frame.collect().to_arrow()),
    ("datasets", "Dataset"): lambda rows: MemorySource(rows.with_format("arrow")),
    ("datasets", "DatasetDict"): _refuse_splits,
    ("datasets", "IterableDataset"): _refuse_stream,
    ("datasets", "IterableDatasetDict"): _refuse_stream,
    ("dask.dataframe", "DataFrame"): _open_dask,
}


def _open_files(listing: Listing, options: Options) -> Source:
    files, is_text = listing.files, listing.format in ("csv", "jsonl")
    constants = partition_columns([file.path for file in files], listing.root, options.dtypes)
    if options.filters and constants:
        # Even when no file can match, one is needed for its schema.
        wanted = options.filters.possible_rows(pa.table(constants)) or [0]
        files = [files[number] for number in wanted]
        constants = {name: values.take(wanted) for name, values in constants.items()}
    labels = [file.name for file in files]
    if is_text:
        paths = [file.path for file in files]
        converted = convert_text(
            files[0].filesystem, paths, listing.format, options.text, options.cache_dir
        )
        files = [File.at(fsspec.filesystem("file"), str(path)) for path in converted]
    else:
        _refuse_text_options(options.text, labels[0])
    footers = Footers(options.dtypes)

    def open_file(file: File) -> Source:
        try:
            if listing.format == "arrow":
                from merlin.loader.io.sources.ipc import open_ipc

                return open_ipc(file)
            return ParquetSource(file, footers)
        except Exception as error:
            if file.name not in str(error):
                error.add_note(f"While opening {file.name}.")
            raise

    if len(files) == 1 or (files[0].is_local and len(files) < 64):
        return Chain(list(map(open_file, files)), labels, constants)
    pool = ThreadPoolExecutor(4 if files[0].is_local else _REMOTE_FOOTERS, "merlin-footers")
    try:
        return Chain(list(pool.map(open_file, files)), labels, constants)
    finally:
        pool.shutdown(cancel_futures=True)


def _refuse_text_options(text: TextOptions, what: str) -> None:
    if given := [name for name, value in vars(text).items() if value and name != "dtypes"]:
        raise ValueError(f"{given[0]}= is for CSV and JSON Lines files, not for {what}.")
