"""The forms that a request can take, and the batch that it stands for."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader import arrays
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.flat import flat_names, unflatten
from merlin.loader.columns.leaves import nest
from merlin.loader.io.sources.frames import to_arrow
from merlin.loader.io.types.fields import fields_of, is_plain, is_text
from merlin.loader.io.types.flatten import flat_table
from merlin.loader.workflow.inputs import Input, axes_of

_ABSENT: Any = object()
_SPARK_VECTOR = pa.struct(  # A sparse one is read as a dense one.
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
_SPARK_MEMBERS = {member.name for member in _SPARK_VECTOR}


class Request:
    """What `data` has for each of `inputs`, in `values`. It is converted only if it is needed."""

    def __init__(self, data: Any, inputs: Iterable[Input]) -> None:
        self._rows: int | None = None  # In a dict, each value may be a column or one row.
        if is_instance(data, "pandas", "Series"):  # A row of a frame.
            data = [data.astype(object).where(data.notna(), None).to_dict()]
        if isinstance(data, Mapping):
            found = {each.name: _find(data, each) for each in inputs}
        elif isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
            self._rows = len(data)
            found = {each.name: _gather([_find(row, each) for row in data]) for each in inputs}
        else:
            columns = _Columns(data)
            self._rows = len(data)
            found = {each.name: _find(columns, each) for each in inputs}
        self.values = {name: value for name, value in found.items() if value is not _ABSENT}

    def batch(self, inputs: Iterable[Input]) -> Batch:
        columns: dict[str, Column] = {}
        lengths: dict[int, str] = {} if self._rows is None else {self._rows: ""}
        singles = []
        for each in inputs:
            try:
                columns[each.name], is_single = self._column(each, self.values[each.name])
            except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
                cause = str(error).removesuffix(" Choose another type with dtypes=.")
                raise ValueError(f"Column {each.name!r} of the request: {cause}") from None
            if is_single:
                singles.append(each.name)
            else:
                lengths.setdefault(len(columns[each.name]), each.name)
        if len(lengths) > 1:
            found = ", ".join(f"{name!r} has {rows}" for rows, name in lengths.items())
            raise ValueError(
                f"The columns of a request must have the same number of rows: {found}. To repeat "
                "one row, give its value without a list around it."
            )
        if (rows := next(iter(lengths), 1)) != 1:
            first = np.zeros(rows, np.int64)
            columns |= {name: columns[name].take(first) for name in singles}
        return Batch.unchecked(columns, rows)

    def _column(self, each: Input, value: Any) -> tuple[Column, bool]:
        """The column, and whether `value` was one row."""
        if not each.row_axes:
            is_list = type(value) is list
            if (column := each.from_python(value if is_list else [value])) is not None:
                return column, not is_list
        elif type(value) is list and value:
            is_column = set(map(type, value)) == {list}
            rows = value if is_column else [value]
            if is_column or self._rows is None:
                items = each.from_python([*chain.from_iterable(rows)])
                if items is not None:
                    offsets = np.array([0, *accumulate(map(len, rows))], np.int64)
                    return nest(items, [offsets]), not is_column
        if not _has_rows(value):
            return each.from_arrow(_as_arrow([_scalar(value)], each)), True
        array = _as_arrow(value, each)
        is_column = self._rows is not None or isinstance(value, Column)
        if is_column or axes_of(array.type) >= each.row_axes or _are_cells(array, each):
            return each.from_arrow(array), False
        return each.from_arrow(pa.LargeListArray.from_arrays([0, len(array)], array)), True


class _Columns:
    """A table's columns by name, as a mapping gives them."""

    def __init__(self, table: Any) -> None:
        self._table, self._levels = table, []
        if is_instance(table, "pandas", "DataFrame"):
            self._names = {str(name): name for name in table.columns}
            self._levels = table.index.names  # A named index counts as columns.
        elif is_instance(table, "polars", "DataFrame"):
            self._names = {name: name for name in table.columns}
        elif isinstance(table, pa.Table | pa.RecordBatch):
            self._names = {name: name for name in table.schema.names}
        else:
            raise TypeError(
                "A request is a dict of columns, a record, a list of records, a pandas, Polars or "
                f"Arrow table, or a Dataset; got a {type(table).__name__}."
            )

    def get(self, name: str, default: Any) -> Any:
        if name in self._names:
            return self._table[self._names[name]]
        return self._table.index.get_level_values(name) if name in self._levels else default


def _find(entries: Mapping[str, Any] | _Columns, each: Input) -> Any:
    """A column by its whole name, as a member of a struct, or in the flat layout of lists."""
    if (value := entries.get(each.name, _ABSENT)) is not _ABSENT:
        return value
    root, *members = each.stored.path
    if members and (value := entries.get(root, _ABSENT)) is not _ABSENT:
        return _member(value, members, each)
    if each.row_axes and isinstance(entries, Mapping):
        flat = {key: entries[key] for key in flat_names(each.name, each.row_axes) if key in entries}
        return unflatten(flat).get(each.name, _ABSENT)
    return _ABSENT


def _member(value: Any, members: Sequence[str], each: Input) -> Any:
    if not members or value is None or value is _ABSENT:
        return value
    first, *rest = members
    is_map = each.row_axes > 0 and first in ("key", "value")
    if isinstance(value, Mapping):
        if value.keys() == _SPARK_MEMBERS and each.row_axes and value["type"] in (0, 1):
            return _member(pa.array([value], _SPARK_VECTOR), members, each)[0].as_py()
        if is_map and first not in value:
            return _member(list(value.items()), members, each)
        return _member(value.get(first, _ABSENT), rest, each)
    if is_map and isinstance(value, tuple) and len(value) == 2 and not _has_rows(value[0]):
        return _member(value[first == "value"], rest, each)
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) is np.dtype(object):
        return _gather([_member(item, members, each) for item in value])
    if not _has_rows(value):
        return None if value != value else _ABSENT  # NaN is how pandas writes a null.
    table, name = pa.table({"": to_arrow(value)}), ".".join(["", *members])
    fields = fields_of(table.schema)
    return flat_table(table, fields, [name])[name] if name in fields else _ABSENT


def _gather(values: list[Any]) -> Any:
    """A key that only some records have is null in the others, as in JSON Lines."""
    if values and all(value is _ABSENT for value in values):
        return _ABSENT
    return [None if value is _ABSENT else value for value in values]


def _has_rows(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping | pa.Scalar) or getattr(value, "shape", None) == ():
        return False
    return hasattr(value, "__len__")


def _scalar(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return arrays.to_numpy(value)[()] if getattr(value, "shape", None) == () else value


def _as_arrow(values: Any, each: Input) -> pa.Array:
    if isinstance(values, set | frozenset):
        raise TypeError("A set has no order. Send a list.")
    is_objects = isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    if is_objects or isinstance(values, list | tuple):
        values = [None if _is_missing(value, each) else value for value in values]
    array = to_arrow(values)
    if not is_plain(array.type):
        table = pa.table({"": array})
        if "" not in (fields := fields_of(table.schema)):
            raise TypeError(f"It holds numbers, strings or lists of them, but got {array.type}.")
        array = flat_table(table, fields, [""])[""]
    if isinstance(array, pa.ChunkedArray):
        array = pa.concat_arrays(array.chunks or [pa.nulls(0, array.type)])
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _is_missing(value: Any, each: Input) -> bool:
    """The records of a pandas frame have NaN, NaT and NA for nulls. Among floats, NaN stays."""
    if type(value) is float:
        return value != value and each.decoder.dtype.kind != "f"
    return type(value).__name__ in ("NaTType", "NAType")


def _are_cells(array: pa.Array, each: Input) -> bool:
    """Whether strings are cells of `list_sep`, one for each row, and not the items of one row."""
    sep = each.cells and each.cells.list_sep
    return bool(sep and is_text(array.type) and pc.match_substring(array, sep).true_count)
