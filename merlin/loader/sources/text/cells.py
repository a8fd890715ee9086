"""Turn cells of text into values of a given type."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrow.times import times_in_format
from merlin.loader.errors import TextError
from merlin.loader.schema.column_schema import value_dtype
from merlin.loader.sources.text.lists import split_cells
from merlin.loader.storage.text import excerpt

_SPACES = " \t\xa0"

# These mean "no value" among numbers, dates and booleans. Among words they are words.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaT", "NULL", "null", "None", "\\N")


@dataclass(frozen=True)
class CellRules:
    """How the cells of one column are written. Every field can be saved as JSON."""

    list_sep: str | None = None
    null_values: tuple[str, ...] = ()
    decimal: str | None = None
    is_hex: bool = False
    is_json: bool = False  # There, "" is a string and not an empty cell.
    time_format: str | None = None
    currency: str | None = None
    is_inferred: bool = False  # No type was asked for, so 007 would have made the column text.

    def convert(self, cells: pa.Array, type: pa.DataType, name: str) -> pa.Array:
        """Return what a file's `cells` in column `name` give: values of `type`, or lists of it."""
        cells = cells.cast(pa.string())
        if self.list_sep or not self.is_json:
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if self.list_sep is None:
            return self.parse(cells, type, name)
        lists = self.without_missing(self.split(cells, name), type)
        return pa.ListArray.from_arrays(lists.offsets, self.parse(lists.values, type, name))

    def blanked(self, cells: pa.Array) -> pa.Array:
        """Return the cells, null where they are among `null_values`."""
        if not self.null_values:
            return cells
        nulls = pa.array([value.strip(_SPACES) for value in self.null_values])
        return pc.if_else(pc.is_in(pc.utf8_trim(cells, _SPACES), nulls), None, cells)

    def plain(self, cells: pa.Array) -> pa.Array:
        """Return the cells trimmed, null where missing, and with numbers written as 1234.5."""
        cells = pc.utf8_trim(cells, _SPACES)
        is_missing = pc.is_in(cells, pa.array(MISSING))
        if is_missing.true_count:
            cells = pc.if_else(is_missing, None, cells)
        if self.currency:
            sign = rf"\p{{Zs}}*[{self.currency}]\p{{Zs}}*"
            cells = pc.replace_substring_regex(cells, rf"^([-+]?){sign}(.)|(\d){sign}$", r"\1\2\3")
        has_mark = not (self.time_format or self.is_hex)
        return _with_point(cells, self.decimal) if self.decimal and has_mark else cells

    def split(self, cells: pa.Array, name: str) -> pa.ListArray:
        assert self.list_sep
        return split_cells(self.blanked(cells), self.list_sep, self.decimal, name)

    def without_missing(self, lists: pa.ListArray, type: pa.DataType) -> pa.ListArray:
        """Make the lists of cells such as NA empty, unless the items are words."""
        if _is_text(type):
            return lists
        offsets = lists.offsets.to_numpy()
        alone = np.flatnonzero(np.diff(offsets) == 1)
        is_missing = pc.is_in(lists.values.take(offsets[alone]), pa.array(MISSING))
        if not is_missing.true_count:
            return lists
        dropped = offsets[alone[is_missing.to_numpy(zero_copy_only=False)]]
        items = lists.values.take(np.delete(np.arange(len(lists.values)), dropped))
        return pa.ListArray.from_arrays(offsets - np.searchsorted(dropped, offsets), items)

    def parse(self, cells: pa.Array, type: pa.DataType, name: str) -> pa.Array:
        """Return single values, or the items of lists, as `type`."""
        values = self._parse(cells, type, name)
        if type == pa.float32() and (infinite := pc.is_inf(values)).true_count:
            wide = self._parse(cells.filter(infinite), pa.float64(), name)
            if len(finite := wide.filter(pc.is_finite(wide))):  # Arrow overflows in silence.
                raise TextError(
                    f"column {name!r} holds {finite[0]}, which is too large for float32. Mend that "
                    f"value, or pass dtypes={{{name!r}: 'float64'}}."
                )
        return values

    def _parse(self, cells: pa.Array, type: pa.DataType, name: str) -> pa.Array:
        cells = self.blanked(cells)
        if _is_text(type):
            return cells.cast(type)
        if pa.types.is_null(type):
            return pa.nulls(len(cells))
        if self.time_format:
            times = times_in_format(cells := self.plain(cells), self.time_format)
            for cell in cells.filter(times.is_null()).drop_null():
                raise _unlike(name, cell.as_py(), f"a time like {self.time_format!r}")
            return times.cast(type)
        if self.is_inferred and pa.types.is_integer(type):
            for cell in cells.filter(pc.match_substring_regex(cells, r"^\s*[-+]?0\d")):
                raise TextError(f"{cell.as_py()!r} may be another id. {leading_zeros(name)}")
        if self.is_hex:
            return self._parse_hex(cells, name).cast(type)
        if self.decimal is None:
            with suppress(pa.ArrowInvalid):
                return cells.cast(type)
        cells = self.plain(cells)
        try:
            return cells.cast(type)
        except pa.ArrowInvalid:
            cells = pc.ascii_ltrim(cells, "+")
        if pa.types.is_integer(type):
            cells = pc.replace_substring_regex(cells, r"^-(0)$|(\d)\.0*$", r"\1\2")
            cells = pc.if_else(pc.equal(pc.ascii_lower(cells), "nan"), None, cells)
        if (invalid := first_invalid(cells, type)) is not None:
            times = f" For other times, pass time_format={{{name!r}: ...}}."
            raise _unlike(name, invalid, str(type), times * pa.types.is_temporal(type))
        return cells.cast(type)

    def _parse_hex(self, cells: pa.Array, name: str) -> pa.Array:
        with suppress(pa.ArrowInvalid):
            return pc.binary_replace_slice(cells, 0, 0, "0x").cast(pa.uint64())
        cells = pc.replace_substring_regex(self.plain(cells), "^(?:0[xX])?", "0x")
        if (invalid := first_invalid(cells, pa.uint64())) is not None:
            raise _unlike(name, invalid[2:], "a hexadecimal number of up to 16 digits")
        return cells.cast(pa.uint64())


def leading_zeros(name: str) -> str:
    return (
        f"The integers of column {name!r} had no leading zeros in training. Fit with "
        f"dtypes={{{name!r}: str}} to tell 007 from 7, or use dtypes={{{name!r}: 'int64'}}."
    )


def _unlike(name: str, cell: str, expected: str, more: str = "") -> TextError:
    return TextError(
        f"column {name!r} holds {excerpt(cell)}, which is not {expected}. Mend that value, list it "
        f"in null_values=, or pass dtypes={{{name!r}: 'string'}}.{more}"
    )


def first_invalid(cells: pa.Array, type: pa.DataType) -> str | None:
    """Return the first cell that Arrow cannot read as `type`, found by halving."""
    try:
        cells.cast(type)
    except pa.ArrowInvalid:
        if len(cells) == 1:
            return str(cells[0].as_py())
        middle = len(cells) // 2
        return first_invalid(cells[:middle], type) or first_invalid(cells[middle:], type)
    return None


def requested_type(dtype: Any) -> pa.DataType | None:
    """Return the Arrow type of the values that `dtype` asks for, or None if it is unknown here."""
    try:
        dtype = value_dtype(dtype)
        return pa.string() if dtype.kind == "O" else pa.from_numpy_dtype(dtype)
    except (TypeError, pa.ArrowNotImplementedError):
        return None


def _is_text(type: pa.DataType) -> bool:
    return type in (pa.string(), pa.large_string())


def _with_point(cells: pa.Array, decimal: str) -> pa.Array:
    group = r"[.'\p{Zs}]" if decimal == "," else r"[,'\p{Zs}]"
    number = rf"^[-+]?([1-9]\d{{0,2}}({group}\d{{3}})+|\d*)([{decimal}]\d+)?([eE][-+]?\d+)?$"
    is_number = pc.match_substring_regex(cells, number)
    plain = pc.replace_substring(pc.replace_substring_regex(cells, group, ""), decimal, ".")
    if decimal == ",":  # Where 1.234 is above a thousand, 2.5 must not pass for a number.
        cells = pc.replace_substring_regex(cells, r"^[-+]?\d*\.\d+$", r"\0 ")
    return pc.if_else(is_number, plain, cells)
