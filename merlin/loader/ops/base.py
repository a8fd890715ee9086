"""What the built-in operators share: `columns=`, and arguments that differ by column."""

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import Backend, backend_of
from merlin.loader.columns.convert import DType, integer_range
from merlin.loader.columns.leaves import all_offsets, describe, leaf, nest, spread, valid_values
from merlin.loader.columns.rows import nan_under_nulls
from merlin.loader.graph import BoundSelector, BuiltinOperator, Columns, ColumnSelector, Traits
from merlin.loader.graph.builtin import Formula
from merlin.loader.graph.node import as_selector
from merlin.loader.kernels.arithmetic import (
    BLANK,
    CHECK_RANGE,
    ROUND,
    TO_FLOAT32,
    TO_FLOAT64,
    TRUNCATE,
    TYPES,
    Instruction,
)
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.schemas import check_free
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import target_names
from merlin.loader.tables.vocabulary import Vocabulary

Setting = TypeVar("Setting")

OutDType = DTypeLike | Mapping[str, DTypeLike] | None

Instructions = list[Instruction] | None

NAN_UNDER_NULLS = Instruction(BLANK, (int(np.float64(np.nan).view(np.int64)), 0))

_COPIED_BYTES = 1 << 20


class ColumnOperator(BuiltinOperator):
    """Works on `columns`, or else on the selected ones, and passes the others through."""

    unshown: ClassVar[tuple[str, ...]] = ("columns",)
    needs_columns: ClassVar[bool] = False  # See `Traits`. It is moot once `columns` names them.
    handles_nulls: ClassVar[bool] = False
    fills_nulls: ClassVar[bool] = False
    combines: ClassVar[bool] = False  # So it passes over a target that an earlier operator made.

    def __init__(self, columns: Columns | None, **arguments: Any) -> None:
        super().__init__(**_snapshot(arguments | {"columns": columns}))
        self._columns = None if columns is None else as_selector(columns)
        self._zero_nulls: bool = arguments.get("zero_nulls", False)
        self._is_literal = self._columns is not None and self._columns.literal
        if self._columns == ColumnSelector(literal=True):
            self._columns = None

    @property
    def traits(self) -> Traits:
        needs_columns = self.needs_columns and self._columns is None
        return Traits(
            needs_columns=needs_columns,
            handles_nulls=self.handles_nulls or self._zero_nulls,
            fills_nulls=self.fills_nulls,
        )

    def learns_from(self, col_selector: ColumnSelector) -> list[str]:
        """For a subclass that is also a `LearningOperator`."""
        return self._names(col_selector)

    def _names(self, selector: ColumnSelector) -> list[str]:
        columns, bound = self._columns, selector if isinstance(selector, BoundSelector) else None
        if bound and bound.is_partial:
            return selector.names
        if columns is None or columns.names == ["*"]:
            return self._default_names(bound) if bound else selector.names
        if not columns.tags and "*" not in columns.names:
            return columns.names
        if names := columns.resolve(bound.schema if bound else Schema(columns.names)):
            return names
        raise ValueError(
            f"No column here has the tags {columns.tags}. Tags come from the Dataset's schema, or "
            "from the schema passed to transform(). Only Tags.TARGET selects a target."
        )

    def _gives_nan(self, column: ColumnSchema, result: DType | None) -> bool:
        """Whether nulls that hold 0 become NaN. Among padding they cannot be told apart."""
        if result is None or result.kind != "f" or column.dtype is None or column.dtype.kind == "f":
            return False
        facts = column.facts
        return not (self._zero_nulls or facts.fill is not None or facts.is_padded)

    def _default_names(self, selector: BoundSelector) -> list[str]:
        if self._is_literal:
            return list(selector.chosen)
        if not self.combines:
            return selector.names
        chosen, schema = selector.chosen, selector.schema
        return [
            n for n in selector.names if chosen[n] != "made" or Tags.TARGET not in schema[n].tags
        ]


class ValueOperator(ColumnOperator, Generic[Setting]):
    """Maps each column's innermost values. Any argument may be a dict, which names the columns.

    A subclass gives `_prepare`, `_output_schema` and `_compute`, each for one column.
    """

    needs_columns = True

    def __init__(self, columns: Columns | None, **arguments: Any) -> None:
        super().__init__(columns, **arguments)
        arguments.pop("zero_nulls", None)
        dicts = [value for value in arguments.values() if isinstance(value, Mapping)]
        self._settings: dict[str | None, Setting] = {}
        if not dicts:
            self._settings[None] = self._prepare(**arguments)
            return
        names = [name for by_column in dicts for name in by_column]
        if self._columns is None:
            self._columns = ColumnSelector(names)
        for name in dict.fromkeys(names):
            own = {k: v.get(name) if isinstance(v, Mapping) else v for k, v in arguments.items()}
            try:
                self._settings[name] = self._prepare(**own)
            except Exception as error:
                error.add_note(f"In the arguments for column {name!r}.")
                raise

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        selected = input_schema.select_by_name(self._names(col_selector))
        return input_schema + Schema(
            self._output_schema(column, self._setting(column.name)) for column in selected
        )

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        columns = dict(batch.by_name)
        for name in self._names(col_selector):
            columns[name] = result = self._compute_column(batch[name], self._setting(name), name)
            if result.dtype != batch[name].dtype and leaf(result).valid is not None:
                described = schema_of(col_selector, batch)[name]
                if self._gives_nan(described, result.dtype):
                    columns[name] = nan_under_nulls(result, batch.filler_rows)
        return batch.with_columns(columns)

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        return {name: [name] for name in self._names(col_selector)}

    def formulas(self, selector: BoundSelector) -> dict[str, Formula] | None:
        formulas = {}
        for name in self._names(selector):
            column, setting = selector.schema[name], self._setting(name)
            before, after = column.dtype, self._output_schema(column, setting).dtype
            if before is None or after is None or not (is_fusable(before) and is_fusable(after)):
                return None
            if (instructions := self._instructions(before, after, setting)) is None:
                return None
            last = [NAN_UNDER_NULLS] if self._gives_nan(column, after) else []
            formulas[name] = Formula({name: instructions + last}, after)
        return formulas

    _prepare: Callable[..., Setting]
    """Checks one column's arguments, and prepares what `_output_schema` and `_compute` need."""

    def _output_schema(self, column: ColumnSchema, setting: Setting) -> ColumnSchema:
        """Checks the column. Its dtype is None in a request that holds no valid value for it."""
        raise NotImplementedError

    def _compute(self, values: ScalarColumn, setting: Setting, name: str) -> ScalarColumn:
        """New values in place of those of the column `name`, on the host."""
        raise NotImplementedError

    def _compute_on_device(
        self, backend: Backend, values: ScalarColumn, setting: Setting
    ) -> ScalarColumn | None:
        """The twin of `_compute`, with the device active.

        It returns None for values that it cannot take. `_compute` then works on a copy on the
        host, which gives the result, or the error in its usual words.
        """
        return None

    def _instructions(self, before: DType, after: DType, setting: Setting) -> Instructions:
        """What gives the same as `_compute` in the fused kernel, from one type to the other."""
        return None

    def _compute_column(self, column: Column, setting: Setting, name: str) -> Column:
        values = leaf(column)
        if not arrays.on_host(values.stored):  # Asked first, because it is the cheaper question.
            if not (backend := backend_of(column)).on_host:
                with backend.active():
                    result = self._compute_on_device(backend, values, setting)
                if result is not None:
                    return nest(result, all_offsets(column))
                column = column.cpu()
            values = host_values(column)
        return nest(self._compute(values, setting, name), all_offsets(column))

    def _for_columns(self, names: Container[str], **changes: Any) -> Self:
        """`with_arguments`, less the dicts' entries for columns that nothing was learned of."""
        dicts = {
            key: {name: each for name, each in value.items() if name in names}
            for key, value in self._builtin_arguments.items()
            if isinstance(value, Mapping)
        }
        return self.with_arguments(**dicts | changes)

    def _setting(self, name: str) -> Setting:
        key = None if None in self._settings else name
        if key not in self._settings:
            raise ValueError(
                f"The arguments have no entry for column {name!r}, only for {list(self._settings)}."
            )
        return self._settings[key]


class DerivingOperator(ColumnOperator):
    """Makes new columns from the selected ones. A subclass gives `_describe` and `_derive`.

    They take the place of their sources, so that another branch can output those in another form.
    A list of operators has no branches, so sources that `columns` names stay.
    """

    needs_columns = combines = True

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        selected = input_schema.select_by_name(self._names(col_selector))
        schema = input_schema - selected if self._columns is None else Schema(input_schema)
        described, targets = self._describe(selected), set(target_names(selected))
        sources = self.lineage(col_selector) if targets and not self._is_literal else None
        for column in described:
            check_free(column.name, schema)
            is_target = sources and targets.issuperset(sources[column.name])
            schema[column.name] = column.with_tags(Tags.TARGET) if is_target else column
        return schema

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        selected = schema_of(col_selector, batch).select_by_name(self._names(col_selector))
        replaced = selected if self._columns is None else ()
        kept = {name: column for name, column in batch.items() if name not in replaced}
        return batch.with_columns(kept | self._derive(selected, batch))

    def _describe(self, selected: Schema) -> list[ColumnSchema]:
        """Checks the selected columns, and describes the new ones."""
        raise NotImplementedError

    def _derive(self, selected: Schema, batch: Batch) -> dict[str, Column]:
        raise NotImplementedError


def is_fusable(dtype: DType) -> bool:
    """Whether int64 or float64 holds every value of it, and rounds as it does."""
    return dtype in TYPES or (dtype.kind in "iu" and dtype.itemsize < 8)


def cast_instructions(before: DType, after: DType) -> list[Instruction]:
    """They fail for any value that `after` cannot hold."""
    if after.kind == "f":
        if before.kind != "f":
            return [Instruction(TO_FLOAT32 if after == np.float32 else TO_FLOAT64)]
        return [Instruction(ROUND)] if after.itemsize < before.itemsize else []
    whole = [Instruction(TRUNCATE)] if before.kind == "f" else []
    fits = np.can_cast(before, after)
    return whole if fits else [*whole, Instruction(CHECK_RANGE, integer_range(after))]


def schema_of(selector: ColumnSelector, batch: Batch) -> Schema:
    """That of an operator's input. A user's operator may call ours with a plain selector."""
    if isinstance(selector, BoundSelector):
        return selector.schema
    return Schema(describe(name, column) for name, column in batch.items())


def host_values(column: Column) -> ScalarColumn:
    """The innermost values. A lookup may have left them on its table's device, or for later."""
    values = leaf(column)
    return values if arrays.on_host(values.stored) else values.cpu()


def row_numbers(column: Column) -> HostArray:
    """The row of each innermost value of a host column, in the shape of those values."""
    rows = np.arange(len(column))
    for offsets in all_offsets(column):
        rows = np.repeat(rows, np.diff(offsets))
    return np.asarray(spread(rows, leaf(column).stored.shape))


def map_valid(values: ScalarColumn, function: Callable[[HostArray], HostArray]) -> ScalarColumn:
    """`function` makes a new array of the valid values. The others keep what they hold."""
    data, valid = values.numbers, valid_values(values)
    if valid is None:
        return ScalarColumn.unchecked(function(data))
    absent, harmless = np.flatnonzero(~valid), data.copy()  # Faster than np.where, which branches.
    harmless.ravel()[absent] = 0
    result = function(harmless).ravel()
    result[absent] = data.take(absent)
    return ScalarColumn.unchecked(result.reshape(data.shape), values.valid)


def as_codes(backend: Backend, codes: Array, valid: Array | None, absent: int = 0) -> ScalarColumn:
    """A column of the new integer array `codes`, holding `absent` where it is not valid."""
    if valid is not None:
        codes = backend.fill(codes, ~valid, absent)
    return ScalarColumn.unchecked(codes, valid)


def portable_ids(given: Any, ids: HostArray | Strings) -> Any:
    """The `ids` that were read from the argument `given`, in a form that needs no file."""
    if isinstance(given, list | tuple | range | Vocabulary):
        return given
    return ids.to_arrow() if isinstance(ids, Strings) else ids


def _snapshot(value: Any) -> Any:
    """An argument that the caller may go on to change. Large arrays are shared, as tables are."""
    if isinstance(value, Mapping):
        return {key: _snapshot(each) for key, each in value.items()}
    is_small = isinstance(value, np.ndarray) and value.nbytes <= _COPIED_BYTES
    return copy.copy(value) if is_small or isinstance(value, list) else value
