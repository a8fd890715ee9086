"""How rows are kept in the cache, so that they come back with the same types and bits.

DuckDB and Parquet each lack some of Arrow's types, and change others. So they see only integers,
booleans, bytes and lists of them.
"""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

from merlin.loader.arrow.fields import is_list, is_text
from merlin.loader.arrow.nested import items_of, ragged, with_items
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.parquet.footers import Footers
from merlin.loader.sources.parquet.source import ParquetSource
from merlin.loader.sources.parquet.writer import TUNED, write_file
from merlin.loader.sources.source import Source
from merlin.loader.sources.views.chain import Chain
from merlin.loader.storage.file import File

_SAMPLE_ROWS = 2**13


def encode(array: pa.Array) -> pa.Array:
    kind = array.type
    if is_list(kind):
        lists = ragged(array)
        return with_items(lists, encode(items_of(lists)))
    if pa.types.is_null(kind):
        return pa.nulls(len(array), pa.bool_())
    if is_text(kind):
        return array.view(pa.large_binary())
    if pa.types.is_decimal(kind):
        return array.view(pa.binary(kind.byte_width)).cast(pa.large_binary())
    return array if kind == pa.bool_() else array.view(pa.type_for_alias(f"int{kind.bit_width}"))


def decode(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if is_list(kind):
        return with_items(array, decode(items_of(array), kind.value_type)).cast(kind)
    if pa.types.is_null(kind):
        return pa.nulls(len(array))
    if pa.types.is_decimal(kind):
        array = array.cast(pa.binary(kind.byte_width))
    return array.view(kind)


def is_bare_numbers(values: pa.Array | pa.ChunkedArray) -> bool:
    """Whether there are some, and `bits_of` says all about them."""
    kind = values.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(len(values) and not values.null_count and (is_number or pa.types.is_temporal(kind)))


def bits_of(array: pa.Array) -> HostArray:
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"u{width}", len(array), width * array.offset)


def of_bits(bits: HostArray, kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, len(bits), [None, pa.py_buffer(bits)])


def write_groups(path: Path, schema: pa.Schema, groups: Iterator[pa.Table]) -> None:
    """Write each table as a row group."""
    first = list(islice(groups, 1))
    varied = [name for name in schema.names if first and _is_varied(first[0][name])]
    options = TUNED | {
        "use_dictionary": [name for name in schema.names if name not in varied],
        "column_encoding": dict.fromkeys(varied, "DELTA_BINARY_PACKED"),
        "write_statistics": False,
    }
    write_file(path, schema, chain(first, groups), options=options)


def _is_varied(column: pa.ChunkedArray) -> bool:
    """Such integers are smaller as differences than with a dictionary, and thrice as quick."""
    sample = column[:_SAMPLE_ROWS]
    return bool(pa.types.is_integer(column.type) and 8 * len(sample.unique()) > len(sample))


def open_groups(folder: Path) -> Source:
    """The row groups of a folder's Parquet files, in the order of their names."""
    footers, local = Footers({}), fsspec.filesystem("file")
    paths = sorted(map(str, folder.glob("*.parquet")))
    return Chain([ParquetSource(File.at(local, path), footers) for path in paths], paths)
