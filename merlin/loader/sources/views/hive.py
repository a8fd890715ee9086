"""Columns that are written in the names of folders, as in `day=3/country=NZ/`."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.cast import cast, declared_kind
from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.times import are_iso_times
from merlin.loader.sources.views.filters import Filters

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")


def partition_columns(
    paths: Sequence[str], root: str, dtypes: Mapping[str, np.dtype[Any]]
) -> dict[str, pa.Array]:
    """For each key, one value a path."""
    rows = [folder_values(path[len(root) :]) for path in paths]
    for path, row in zip(paths, rows, strict=True):
        if row.keys() != rows[0].keys():
            raise ValueError(
                f"{paths[0]} lies in the partitions {list(rows[0])}, but {path} in {list(row)}. "
                "Choose files that are partitioned alike, with a glob or a list."
            )
    return typed_columns(rows, root, dtypes)


def typed_columns(
    rows: Sequence[Mapping[str, str | None]], root: str, dtypes: Mapping[str, np.dtype[Any]]
) -> dict[str, pa.Array]:
    """The partition values of each file, as text, become a column for each key."""
    columns = {}
    for name in rows[0]:
        texts = pa.array([row[name] for row in rows], pa.large_string())
        if name in dtypes:
            kind = declared_kind(name, Field(texts.type), dtypes[name])
        else:
            kind = _infer({row[name] or "" for row in rows if row[name] is not None})
        try:
            columns[name] = cast(texts, kind)
        except ValueError as error:
            error.add_note(f"In the partition column {name!r} under {root}.")
            raise
    return columns


def possible_files(
    filters: Filters, partitions: Mapping[str, pa.Array], stored: Mapping[str, Field]
) -> list[int]:
    """The files that their folders do not rule out, or else the first, for its schema.

    Where the files have a partition's column among their `stored` ones, its type is theirs.
    """
    columns = {}
    for name in partitions.keys() & filters.names:
        values = partitions[name]
        with contextlib.suppress(ValueError):  # Then only the file can tell.
            columns[name] = cast(values, stored[name].arrow_type) if name in stored else values
    times = [name for name in columns.keys() - stored.keys() if are_iso_times(columns[name])]
    count = len(next(iter(partitions.values())))
    return filters.with_times(times).possible_rows(columns, count) or [0]


def folder_values(relative: str) -> dict[str, str | None]:
    pairs = [folder.split("=", 1) for folder in relative.split("/")[:-1] if "=" in folder[1:]]
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _infer(texts: set[str]) -> pa.DataType:
    """A type other than text only if it loses nothing: `007` is not 7."""
    if all(map(_INTEGER.fullmatch, texts)):
        low, high = min(map(int, texts), default=0), max(map(int, texts), default=0)
        if low >= -(2**63) and high < 2**63:
            return pa.int64()
        return pa.uint64() if low >= 0 and high < 2**64 else pa.large_string()
    if all(_DECIMAL.fullmatch(text) and repr(float(text)) in (text, f"{text}.0") for text in texts):
        return pa.float64()
    return (
        pa.bool_() if {text.lower() for text in texts} <= {"true", "false"} else pa.large_string()
    )
