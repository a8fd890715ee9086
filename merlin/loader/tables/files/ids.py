"""Lists of ids, such as vocabularies, that are kept in files."""

import os
import re
from typing import TypeVar

import pyarrow as pa

from merlin.loader.arrow.fields import named_range
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.errors import TextError
from merlin.loader.kernels.memory import HostArray
from merlin.loader.lakehouse import find_snapshot
from merlin.loader.storage.file import File
from merlin.loader.storage.formats import NPY, PARQUET, format_by_start, suffix_of
from merlin.loader.storage.listing import list_files
from merlin.loader.storage.text import BLOCK_BYTES, TextFile, split_lines
from merlin.loader.storage.urls import secrets_hidden
from merlin.loader.tables.adapters.numpy import load_npy
from merlin.loader.tables.files.parquet import open_parquet
from merlin.loader.tables.vocabulary import Vocabulary

Ids = TypeVar("Ids")


@secrets_hidden()
def read_ids(source: Ids) -> Ids | HostArray | pa.Array | pa.ChunkedArray:
    """The ids in `.npy`, Parquet or `.txt` files, or in a `Vocabulary`. Others stay as they are."""
    if isinstance(source, Vocabulary):
        return source.to_arrow()
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.fsdecode(source)
    if NPY.has_suffix(path):
        return load_npy(path)
    if find_snapshot(path, None, None):
        return _read_parquet(path)
    files = list_files([path], PARQUET.name, None).files
    if len(files) == 1 and suffix_of(files[0].path) == ".txt":
        return _read_lines(files[0])
    if not (PARQUET.has_suffix(files[0].path) or format_by_start(files[0], [PARQUET])):
        raise ValueError(
            f"Cannot read ids from {path}. Give a .npy file, Parquet files, or a .txt file. The "
            "name of a compressed one ends like .txt.gz or .txt.zip."
        )
    try:
        return _read_parquet(path)
    except (TypeError, ValueError) as error:
        error.add_note(f"While reading the ids in {path}.")
        raise


def _read_parquet(path: str) -> pa.ChunkedArray:
    source = contents_of(open_parquet(path)).source
    index = next((named_range(file.stored_schema) for file in source.files()), None)
    names = [name for name in source.fields if not index or name != index[0]] or list(source.fields)
    if len(names) != 1:
        raise ValueError(
            f"A file of ids has one column, but {path} has {names}. Read the one that you mean "
            "and pass it as an array."
        )
    kind = source.fields[names[0]].column_type()
    columns = (source.read(group, names)[0] for group, rows in enumerate(source.group_rows) if rows)
    return pa.chunked_array([chunk for one in columns for chunk in one.cast(kind).chunks], kind)


def _read_lines(file: File) -> pa.Array:
    text = TextFile(file, remedy="Save it as UTF-8.")
    with text.named_in_errors():
        content = b"".join(block.data for block in text.blocks(BLOCK_BYTES)).rstrip(b"\r\n")
        if not content:
            raise TextError("it holds no ids. For an empty vocabulary, pass an empty list.")
        if padded := re.search(rb"[^\r\n][ \t](?![^\r\n])", content):
            raise TextError(
                f"line {len(content[: padded.end()].splitlines()):,} ends in a space, so its id "
                "may never match. Remove the space, or if it belongs there, pass the ids as a list."
            )
    return split_lines(content)
