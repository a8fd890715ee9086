"""The forms that a request can take, and the rows that it stands for."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader import arrays
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.arrow.fields import fields_of, is_text
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.columns import Column
from merlin.loader.columns.flat import flat_names, unflatten
from merlin.loader.columns.leaves import nest
from merlin.loader.columns.nesting import check_nesting
from merlin.loader.columns.reshape import newest
from merlin.loader.request.inputs import Input
from merlin.loader.request.values import (
    as_arrow,
    as_column,
    axes_of,
    from_python,
    holds_only_nulls,
)
from merlin.loader.sources.frames import to_arrow

_REFUSALS = ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException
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


class Rows(NamedTuple):
    """Each of `columns` has `num_rows`, but for the `singles`, whose one row goes with all."""

    columns: dict[str, Column]
    singles: frozenset[str]
    num_rows: int


class Request:
    """What `data` has for each of `inputs`, in `values`. It is converted only if it is needed."""

    def __init__(self, data: Any, inputs: Iterable[Input]) -> None:
        refuse_tracing()
        if is_instance(data, "pandas", "Series"):  # A row of a frame.
            data = [data.astype(object).where(data.notna(), None).to_dict()]
        self._data = data
        is_records = isinstance(data, list | tuple) and all(isinstance(r, Mapping) for r in data)
        entries = data if is_records or isinstance(data, Mapping) else _Columns(data)
        # In a dict, each value may be a column or one row.
        self._rows = None if isinstance(data, Mapping) else len(data)
        self.values = {}
        for each in inputs:
            try:
                if is_records:
                    value = _gather([_find(row, each) for row in data])
                else:
                    value = _find(entries, each)
            except _REFUSALS as error:
                raise _refusal(each, error) from None
            if value is not _ABSENT:
                self.values[each.name] = value

    def rows(self, inputs: Iterable[Input]) -> Rows:
        columns: dict[str, Column] = {}
        lengths: dict[int, str] = {} if self._rows is None else {self._rows: ""}
        singles: list[str] = []
        waiting: list[tuple[Input, pa.Array | None]] = [(each, None) for each in inputs]
        for each, unclear in waiting:
            try:
                if unclear is None:
                    column, is_single = self._column(each, self.values[each.name])
                else:
                    is_single = self._is_one_row(each, unclear, lengths, singles)
                    column = as_column(each, _one_row(unclear) if is_single else unclear)
            except _REFUSALS as error:
                raise _refusal(each, error) from None
            if is_single is None:  # The other columns decide.
                waiting.append((each, column))
                continue
            columns[each.name] = column
            if is_single:
                singles.append(each.name)
            else:
                lengths.setdefault(len(column), each.name)
        if len(lengths) > 1:
            found = ", ".join(f"{name!r} has {rows}" for rows, name in list(lengths.items())[:4])
            raise ValueError(
                f"The columns of a request must have the same number of rows: {found}. To repeat "
                "one row, give its value without a list around it."
            )
        rows = next(iter(lengths), 1)
        return Rows(columns, frozenset(() if rows == 1 else singles), rows)

    def _column(self, each: Input, value: Any) -> tuple[Column, bool] | tuple[pa.Array, None]:
        """The column, and whether `value` was one row. If it could be either, just its items."""
        if not each.row_axes:
            is_list = type(value) is list
            if (column := from_python(each, value if is_list else [value])) is not None:
                return column, not is_list
        elif type(value) is list and value and value[0] is not None:
            is_column = set(map(type, value)) == {list}
            rows = value if is_column else [value]
            if is_column or self._rows is None:
                items = from_python(each, [*chain.from_iterable(rows)])
                if items is not None:
                    offsets = np.array([0, *accumulate(map(len, rows))], np.int64)
                    return newest(nest(items, [offsets]), each.spec.length), not is_column
        if not _has_rows(value):
            return as_column(each, as_arrow(each, [_scalar(value)])), True
        array = as_arrow(each, value)
        is_column = self._rows is not None or isinstance(value, Column)
        if is_column or axes_of(array.type) >= each.row_axes:
            return as_column(each, array), False
        if len(array) and (holds_only_nulls(array.type) or _separator(each, array)):
            return array, None
        return as_column(each, _one_row(array)), True

    def _is_one_row(
        self, each: Input, items: pa.Array, lengths: Mapping[int, str], singles: Sequence[str]
    ) -> bool:
        """For nulls, or strings for a `list_sep` column, which are as good rows as items."""
        if not (sep := _separator(each, items)):
            if lengths:
                return len(items) not in lengths
            return bool(singles) or not all(map(_has_rows, self._data.values()))
        are_cells = bool(pc.match_substring(items, sep).true_count)
        if len(items) in lengths and (are_cells or len(items) == 1):
            return False
        if len(items) in lengths or are_cells:
            raise ValueError(
                "A flat list of strings could be one row's items, or a cell for each row. Send "
                f"one row as 'a{sep}b', and several as [['a', 'b'], ['c']], records or a frame."
            )
        return True


def refuse_tracing() -> None:
    if not (torch := sys.modules.get("torch")):
        return
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    is_recorded = getattr(proxies, "get_proxy_mode", bool)()  # By `make_fx`, as in `torch.export`.
    if is_recorded or torch.jit.is_tracing() or getattr(torch.compiler, "is_exporting", bool)():
        raise RuntimeError(
            "PyTorch cannot trace a workflow or a graph, and would keep this example's result for "
            "every later input. Call it outside the traced model. To serve both from one file, "
            "export the model alone, and pass it to workflow.to_onnx(path, model=)."
        )


def _refusal(each: Input, error: Exception) -> ValueError:
    """Short, whatever the request holds: the message may go to a log or back to its sender."""
    cause = str(error).removesuffix(" Choose another type with dtypes=.")
    cause = cause if len(cause) <= 600 else f"{cause[:400]} ... {cause[-200:]}"
    return ValueError(f"Column {each.name!r} of the request: {cause}")


def _one_row(items: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays([0, len(items)], items)


def _separator(each: Input, array: pa.Array) -> str | None:
    cells = each.spec.cells
    return cells.list_sep if cells and is_text(array.type) else None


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
    root, *members = each.spec.stored.path
    if members and (value := entries.get(root, _ABSENT)) is not _ABSENT:
        check_nesting([value])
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
    if isinstance(value, str | bytes | bytearray | memoryview | Mapping | pa.Scalar):
        return False
    return hasattr(value, "__len__") and getattr(value, "shape", None) != ()


def _scalar(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return arrays.to_numpy(value)[()] if getattr(value, "shape", None) == () else value
