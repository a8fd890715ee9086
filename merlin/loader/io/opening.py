"""Recognises what a user has passed, and opens it as a `Source`."""

import os
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa

from merlin.loader.io.device_reader import find_device
from merlin.loader.io.files.file import File
from merlin.loader.io.files.formats import ENGINES
from merlin.loader.io.files.hive import partition_columns
from merlin.loader.io.files.listing import Listing, list_files, natural_key
from merlin.loader.io.files.remote import OPENING_CONCURRENCY
from merlin.loader.io.filters import Filters
from merlin.loader.io.source import Source
from merlin.loader.io.sources.chain import Chain
from merlin.loader.io.sources.device_arrays import DeviceArraySource, are_on_device
from merlin.loader.io.sources.footers import Footers
from merlin.loader.io.sources.frames import from_mapping, from_pandas, from_polars
from merlin.loader.io.sources.ipc import IpcSource
from merlin.loader.io.sources.memory import MemorySource
from merlin.loader.io.sources.parquet import ParquetSource
from merlin.loader.io.text import TextOptions, convert_text
from merlin.loader.io.threads import map_in_threads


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
    if isinstance(data, Iterator | set) and not hasattr(data, "__arrow_c_stream__"):
        data = list(data)
        if all(isinstance(item, str | os.PathLike) for item in data):
            data.sort(key=lambda path: natural_key(str(path)))  # `Path.glob` has no order.
    items = list(data) if isinstance(data, list | tuple) else [data]
    if not items:
        raise ValueError("The list of files is empty.")
    if all(isinstance(item, str | os.PathLike) for item in items):
        listing = list_files(items, ENGINES.get(options.engine or ""), options.storage_options)
        return _open_files(listing, options), listing
    _refuse_text_options(options.text, f"a {type(items[0]).__name__}")
    parts = [_open_object(item) for item in items]
    if options.engine == "cudf" and not any(map(find_device, parts)):
        raise ValueError("engine='cudf' reads Parquet files. Pass a cuDF frame, or leave it out.")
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
        return DeviceArraySource(data) if are_on_device(data) else MemorySource(*from_mapping(data))
    if hasattr(data, "__arrow_c_stream__"):
        return MemorySource(pa.table(data))
    raise TypeError(
        "A Dataset reads a path, a list of paths, a pandas, Polars or Dask frame, an Arrow table, "
        f"a Hugging Face data set or a dict of arrays, got a {type(data).__name__}."
    )


def _open_cudf(frame: Any) -> Source:
    from merlin.loader.io.sources.cudf import CudfFrameSource

    return CudfFrameSource(frame)


def _parquet_opener(engine: str | None) -> Callable[[File, Footers], Source]:
    if engine != "cudf":
        return ParquetSource
    from merlin.loader.io.sources.cudf import CudfParquetSource, current_gpu

    return partial(CudfParquetSource, device=current_gpu())


def _open_dask(frame: Any) -> Source:
    from merlin.loader.io.sources.dask import open_dask

    return open_dask(frame)


def _open_hugging_face(rows: Any) -> Source:
    if rows.format["type"] == "custom":
        warnings.warn(
            "The stored rows are read, without this data set's transform. Apply it with map(), "
            "or pass transforms= to the loader.",
            stacklevel=5,
        )
    return MemorySource(rows.with_format("arrow"))


def _refuse_series(_: Any) -> Source:
    raise TypeError("A series is one column. Pass series.to_frame(), or a dict {name: series}.")


def _refuse_splits(splits: Any) -> Source:
    raise TypeError(f"Choose one of the splits {list(splits)}, as in Dataset(splits['train']).")


def _refuse_stream(_: Any) -> Source:
    raise TypeError("A streamed data set has no length. Load it whole, or pass its Parquet files.")


# A library that has not been imported cannot have made the object, so none is imported here.
_FOREIGN: dict[tuple[str, str], Callable[[Any], Source]] = {
    ("pandas", "DataFrame"): lambda frame: MemorySource(*from_pandas(frame)),
    ("polars", "DataFrame"): lambda frame: MemorySource(*from_polars(frame)),
    ("polars", "LazyFrame"): lambda frame: MemorySource(*from_polars(frame.collect())),
    ("datasets", "Dataset"): _open_hugging_face,
    ("pandas", "Series"): _refuse_series,
    ("polars", "Series"): _refuse_series,
    ("datasets", "DatasetDict"): _refuse_splits,
    ("datasets", "IterableDataset"): _refuse_stream,
    ("datasets", "IterableDatasetDict"): _refuse_stream,
    ("cudf", "DataFrame"): _open_cudf,
    ("dask.dataframe", "DataFrame"): _open_dask,
}


def _open_files(listing: Listing, options: Options) -> Source:
    files = listing.files
    constants = partition_columns([file.path for file in files], listing.root, options.dtypes)
    if listing.format in ("csv", "jsonl"):
        # Every file is converted, so that neither types nor the cache depend on the filters.
        stored = _convert(listing, options, partitions=constants.keys())
    else:
        _refuse_text_options(options.text, files[0].name)
        stored = files
    wanted = list(range(len(files)))
    if options.filters and constants:
        # Even when no file can match, one is needed for its schema.
        wanted = options.filters.possible_rows(pa.table(constants)) or [0]
        constants = {name: values.take(wanted) for name, values in constants.items()}
    footers, open_parquet = Footers(options.dtypes), _parquet_opener(options.engine)

    def open_file(number: int) -> Source:
        file = stored[number]
        try:
            return IpcSource(file) if listing.format == "arrow" else open_parquet(file, footers)
        except Exception as error:
            if file.name not in str(error):
                error.add_note(f"While opening {file.name}.")
            raise

    parts = map_in_threads(open_file, wanted, 1 if stored[0].is_local else OPENING_CONCURRENCY)
    return Chain(parts, [files[number].name for number in wanted], constants)


def _convert(listing: Listing, options: Options, partitions: Container[str]) -> list[File]:
    dtypes = {name: dtype for name, dtype in options.dtypes.items() if name not in partitions}
    text, paths = replace(options.text, dtypes=dtypes), [file.path for file in listing.files]
    filesystem = listing.files[0].filesystem
    converted = convert_text(filesystem, paths, listing.format, text, options.cache_dir)
    return [File.at(fsspec.filesystem("file"), str(path)) for path in converted]


def _refuse_text_options(text: TextOptions, what: str) -> None:
    if given := [
        name for name, value in vars(text).items() if value not in (None, {}) and name != "dtypes"
    ]:
        raise ValueError(f"{given[0]}= is for CSV and JSON Lines files, not for {what}.")
