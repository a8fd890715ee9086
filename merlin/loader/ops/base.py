"""What the built-in operators share: `columns=`, and arguments that differ by column."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays.device import Device
from merlin.loader.columns import Batch, Column, ScalarColumn, on_device
from merlin.loader.columns.convert import DType
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.graph import ColumnSelector, Operator
from merlin.loader.graph.node import as_selector
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import ColumnSchema, Schema, Tags

Setting = TypeVar("Setting")


class ColumnOperator(Operator):
    """Works on `columns`, or else on the selected ones, and passes the others through."""

    def __init__(self, columns: Any, **arguments: Any) -> None:
        self._columns = None if columns is None else as_selector(columns)
        self._needs_selection = columns is None
        shown = arguments if columns is None else arguments | {"columns": columns}
        self._shown = ", ".join(f"{key}={_brief(value)}" for key, value in shown.items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"

    def _names(self, selector: ColumnSelector) -> list[str]:
        columns = self._columns
        if columns is None or "*" in columns.names:
            return selector.names
        if not columns.tags:
            return columns.names
        if names := columns._resolve(selector._schema or Schema(columns.names)):
            return names
        raise ValueError(
            f"No column here has the tags {columns.tags}. Tags come from the Dataset's schema, or "
            "from the schema passed to transform()."
        )


class ValueOperator(ColumnOperator, Generic[Setting]):
    """Maps each column's innermost values. Any argument may be a dict, which names the columns."""

    def __init__(self, columns: Any, **arguments: Any) -> None:
        super().__init__(columns, **arguments)
        dicts = [value for value in arguments.values() if isinstance(value, Mapping)]
        self._settings: dict[str | None, Setting] = {}
        if not dicts:
            self._settings[None] = self._settle(**arguments)
            return
        names = [name for by_column in dicts for name in by_column]
        if columns is None:
            self._columns, self._needs_selection = ColumnSelector(names), False
        for name in dict.fromkeys(names):
            own = {k: v.get(name) if isinstance(v, Mapping) else v for k, v in arguments.items()}
            try:
                self._settings[name] = self._settle(**own)
            except Exception as error:
                error.add_note(f"In the arguments for column {name!r}.")
                raise

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        selected = input_schema.select_by_name(self._names(col_selector))
        return input_schema + Schema(
            self._describe(column, self._setting(column.name)) for column in selected
        )

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        columns = dict(batch._columns)
        for name in self._names(col_selector):
            columns[name] = self._map_column(batch[name], self._setting(name), name)
        return batch._with(columns)

    _settle: Callable[..., Setting]
    """Checks one column's arguments, and prepares what `_describe` and `_map` need."""

    def _describe(self, column: ColumnSchema, setting: Setting) -> ColumnSchema:
        """Checks the column. Its dtype is None in a request that holds no valid value for it."""
        raise NotImplementedError

    def _map(self, values: ScalarColumn, setting: Setting, name: str) -> ScalarColumn:
        raise NotImplementedError

    def _map_on_device(
        self, device: Device, values: ScalarColumn, setting: Setting
    ) -> ScalarColumn | None:
        """The twin of `_map`. None leaves the values to that, on the host."""
        return None

    def _map_column(self, column: Column, setting: Setting, name: str) -> Column:
        if device := on_device.device_of(column):
            with device.active():
                values = self._map_on_device(device, leaf(column), setting)
            if values is not None:
                return nest(values, all_offsets(column))
            column = column.cpu()
        return nest(self._map(host_values(column), setting, name), all_offsets(column))

    def _setting(self, name: str) -> Setting:
        key = None if None in self._settings else name
        if key not in self._settings:
            raise ValueError(
                f"The arguments have no entry for column {name!r}, only for {list(self._settings)}."
            )
        return self._settings[key]


def host_values(column: Column) -> ScalarColumn:
    """The innermost values. A lookup may have left them on its table's device, or for later."""
    values = leaf(column)
    return values if arrays.on_host(values._data) else values.cpu()


def map_valid(values: ScalarColumn, function: Callable[[HostArray], HostArray]) -> ScalarColumn:
    """`function` makes a new array of the valid values. The others keep what they hold."""
    data, valid = values._data, valid_values(values)
    if valid is None:
        return ScalarColumn._of(function(data))
    absent, harmless = np.flatnonzero(~valid), data.copy()  # Faster than np.where, which branches.
    harmless.ravel()[absent] = 0
    result = function(harmless).ravel()
    result[absent] = data.take(absent)
    return ScalarColumn._of(result.reshape(data.shape), values.valid)


def as_codes(codes: HostArray, valid: HostArray | None, absent: int = 0) -> ScalarColumn:
    """A column of the new int64 array `codes`, holding `absent` where it is not valid."""
    if valid is not None:
        codes[~valid] = absent
    return ScalarColumn._of(codes, valid)


def check_numbers(column: ColumnSchema) -> None:
    if column.dtype is not None and column.dtype.kind not in "biuf":
        kind = "strings" if column.dtype.kind == "O" else column.dtype
        raise TypeError(
            f"Column {column.name!r} holds {kind}, not plain numbers. Leave it out with "
            "columns=, or put Cast first."
        )


def float_type(dtype: DType | None) -> DType:
    """What arithmetic gives: float64 for float64, and float32 for everything else."""
    return np.dtype(np.float64 if dtype is not None and dtype == np.float64 else np.float32)


def with_new_values(column: ColumnSchema, dtype: DType | None) -> ColumnSchema:
    """`column` without the properties that described its old values."""
    stale = ("domain", "embedding_sizes")
    properties = {key: value for key, value in column.properties.items() if key not in stale}
    return replace(column, dtype=dtype, properties=properties)


def with_codes(column: ColumnSchema, least: int, most: int) -> ColumnSchema:
    codes = with_new_values(column, np.dtype(np.int64)).with_tags(Tags.CATEGORICAL)
    return codes.with_properties({"domain": {"min": least, "max": most, "name": column.name}})


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A column's name must be a string, got {name!r}.")
    return name


def check_free(name: str, schema: Schema) -> None:
    if name in schema:
        raise ValueError(f"There is already a column {name!r}. Rename or drop one of the two.")


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        entries = [f"{key!r}: {_brief(value[key])}" for key in list(value)[:4]]
        return "{" + ", ".join(entries + ["..."] * (len(value) > 4)) + "}"
    if isinstance(value, list | tuple | range):
        return reprlib.repr(value)
    if not isinstance(value, type) and len(getattr(value, "shape", ())):
        return f"<{value.shape[0]:,} values>"
    return str(getattr(value, "__name__", None) or repr(value).partition("\n")[0])
