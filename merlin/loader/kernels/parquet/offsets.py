"""Reads the offset index, in which some writers say where the pages of each chunk are."""

import numpy as np

from merlin.loader.kernels.machine import record_type
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.parquet.marks import MARK
from merlin.loader.kernels.parquet.thrift import (
    I32,
    I64,
    LIST_OF,
    STRUCT,
    Keep,
    read_records,
    rules_for,
)

_PLACE = record_type("start", "size", "following")
_ROW_GROUP = {1: Keep(LIST_OF + STRUCT, "following", {4: Keep(I64, "start"), 5: Keep(I32, "size")})}
_FOOTER_RULES = rules_for(_PLACE, {4: Keep(LIST_OF + STRUCT, fields=_ROW_GROUP)})

_LOCATION = record_type("start", "size", "first_row", "following")
_PAGE = {1: Keep(I64, "start"), 2: Keep(I32, "size"), 3: Keep(I64, "first_row")}
_INDEX_RULES = rules_for(_LOCATION, {1: Keep(LIST_OF + STRUCT, "following", _PAGE)})


def find_indexes(footer: bytes, groups: int, columns: int, file_size: int) -> HostArray:
    """The `start` and `size` of the index of each row group and column, or zeros."""
    places = np.zeros((groups, columns), _PLACE)
    if (found := read_records(footer, _FOOTER_RULES, _PLACE, places.size)) is not None:
        start, size = (found := found.reshape(places.shape))["start"], found["size"]
        np.copyto(places, found, where=(start > 0) & (size > 0) & (start <= file_size - size))
    return places


def read_marks(index: bytes, chunk: np.void, rows: int) -> HostArray | None:
    """A `CHUNK`'s `MARK`s, or None if `index` does not fit it.

    An index counts no levels, and does not say which pages need the dictionary.
    """
    pages = read_records(index, _INDEX_RULES, _LOCATION, len(index) // 4)
    if pages is None or not len(pages := pages[pages["following"] >= 0]):
        return None
    marks = np.zeros(len(pages) + 1, MARK)
    marks["rows"], marks["coded"] = np.append(pages["first_row"], rows), np.arange(len(marks))
    marks["bytes"] = np.append(pages["start"] - chunk["start"], chunk["stored_size"])
    are_rising = marks["rows"][0] == 0 <= marks["bytes"][0] and (np.diff(marks["rows"]) > 0).all()
    are_whole = (np.diff(marks["bytes"]) == pages["size"]).all() and (pages["size"] > 0).all()
    return marks if are_rising and are_whole else None
