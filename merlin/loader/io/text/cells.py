"""Turn cells of text into values."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.io.text.kinds import MISSING, first_invalid
from merlin.loader.io.text.marking import LITERAL_MARK, STRING_MARK
from merlin.loader.io.text.options import TextError, excerpt

_SPACES = " \t\xa0"


@dataclass(frozen=True)
class Spelling:
    """How values are written. Cells from JSON are marked as strings or literals."""

    decimal: str | None = None
    is_marked: bool = False

    def text(self, cells: pa.Array) -> pa.Array:
        """Return the cells as they were written."""
        if not self.is_marked:
            return cells
        return pc.binary_replace_slice(cells, 0, 1, "")

    def strings(self, cells: pa.Array, plain: pa.Array) -> int:
        """Count the cells that the file declares to be strings, apart from missing values."""
        if not self.is_marked:
            return 0
        return int(pc.and_(pc.starts_with(cells, STRING_MARK), plain.is_valid()).true_count)

    def plain(self, cells: pa.Array) -> pa.Array:
        """Return the cells trimmed, null where missing, and with numbers written as 1234.5."""
        cells = self.text(cells)
        if pc.ascii_is_decimal(cells).false_count == 0:
            return cells
        cells = pc.utf8_trim(cells, _SPACES)
        is_missing = pc.is_in(cells, pa.array(MISSING))
        if is_missing.true_count:
            cells = pc.if_else(is_missing, None, cells)
        return cells if self.decimal is None else _with_point(cells, self.decimal)

    def split(self, cells: pa.Array, sep: str, name: str) -> pa.ListArray:
        """Return a list for each cell."""
        cells = self.text(cells)
        if pc.starts_with(cells, "[").true_count:
            cells = _without_brackets(cells, sep, name)
        if sep == " ":
            cells = pc.ascii_trim_whitespace(cells)
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        lists = pc.ascii_split_whitespace(cells) if sep == " " else pc.split_pattern(cells, sep)
        items = pc.ascii_trim(lists.values, " ")
        if self.is_marked:
            items = pc.binary_join_element_wise(LITERAL_MARK, items, "")
        return pa.ListArray.from_arrays(lists.offsets, items)

    def parse(self, cells: pa.Array, type: pa.DataType, name: str) -> pa.Array:
        if type == pa.string():
            return self.text(cells)
        cells = self.plain(cells)
        try:
            return cells.cast(type)
        except pa.ArrowInvalid:
            cells = pc.ascii_ltrim(cells, "+")
        if pa.types.is_integer(type):
            cells = pc.replace_substring_regex(cells, r"^-(0)$|(\d)\.0*$", r"\1\2")
            cells = pc.if_else(pc.equal(pc.ascii_lower(cells), "nan"), None, cells)
        if (invalid := first_invalid(cells, type)) is not None:
            raise TextError(
                f"column {name!r} holds {excerpt(invalid)}, which is not {type}. Mend that value, "
                f"or pass dtypes={{{name!r}: 'string'}}."
            )
        return cells.cast(type)


def requested_type(dtype: Any) -> pa.DataType | None:
    """Return the Arrow type of the values that `dtype` asks for, or None if it is unknown here."""
    if isinstance(dtype, pa.DataType):
        while hasattr(dtype, "value_type"):
            dtype = dtype.value_type
        return pa.string() if dtype == pa.large_string() else dtype
    if str(dtype) in ("string", "large_string", "utf8"):
        return pa.string()
    try:
        dtype = np.dtype(dtype)
        return pa.string() if dtype.kind in "OSTU" else pa.from_numpy_dtype(dtype)
    except (TypeError, pa.ArrowNotImplementedError):
        return None


def _without_brackets(cells: pa.Array, sep: str, name: str) -> pa.Array:
    """Rewrite `[1, 2]` and `['a', 'b']`, as pandas saves lists, without brackets and quotes."""
    cells = pc.replace_substring_regex(cells, r"^\[\s*((?:[-+.,\deE\s]|nan|None)*?)\s*\]$", r"\1")
    is_quoted = pc.match_substring_regex(cells, r"""(?s)^\[['"].*['"]\]$""")
    if not is_quoted.true_count:
        return cells
    word = rf"""['"][^'"\\{re.escape(sep)}]*['"]"""
    is_simple = pc.match_substring_regex(cells, rf"^\[{word}({re.escape(sep)}\s*{word})*\]$")
    if len(others := cells.filter(pc.and_not(is_quoted, is_simple))):
        raise TextError(
            f"column {name!r} holds {excerpt(others[0].as_py())}, which cannot be split at {sep!r} "
            "safely. Save such lists as Parquet or JSON Lines."
        )
    return pc.if_else(
        is_simple, pc.replace_substring_regex(cells, r"""^\[|['"]\]$|['"]""", ""), cells
    )


def _with_point(cells: pa.Array, decimal: str) -> pa.Array:
    group = r"[.'\p{Zs}]" if decimal == "," else r"[,'\p{Zs}]"
    number = rf"^[-+]?([1-9]\d{{0,2}}({group}\d{{3}})+|\d*)([{decimal}]\d+)?([eE][-+]?\d+)?$"
    is_number = pc.match_substring_regex(cells, number)
    plain = pc.replace_substring(pc.replace_substring_regex(cells, group, ""), decimal, ".")
    if decimal == ",":  # Where 1.234 is above a thousand, 2.5 must not pass for a number.
        cells = pc.replace_substring_regex(cells, r"^[-+]?\d*\.\d+$", r"\0 ")
    return pc.if_else(is_number, plain, cells)
