"""What the built-in operators share: `columns=`, and arguments that differ by column."""

import copy
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader import arrays
from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.convert import DType
from merlin.loader.columns.leaves import all_offsets, describe, leaf, spread
from merlin.loader.graph import (
    BoundSelector,
    BuiltinOperator,
    Columns,
    ColumnSelector,
    OperatorTraits,
)
from merlin.loader.graph.node import as_selector
from merlin.loader.kernels.memory import HostArray
from merlin.loader.ops.schemas import check_free
from merlin.loader.program import Emit, Nulls, Value
from merlin.loader.program.numbers import Convert
from merlin.loader.program.text import ConvertText
from merlin.loader.program.values import by_name
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.tables.vocabulary import Vocabulary

Setting = TypeVar("Setting")

OutDType = DTypeLike | Mapping[str, DTypeLike] | None

Derived = tuple[Value, Sequence[Value]]
"""A new column, and the selected ones that it is made from."""

_COPIED_BYTES = 1 << 20


class ColumnOperator(BuiltinOperator):
    """Works on `columns`, or else on the selected ones, and passes the others through."""

    unshown: ClassVar[tuple[str, ...]] = ("columns",)
    # Its traits. `needs_columns` is moot once `columns` names them.
    rowwise: ClassVar[bool] = True
    nulls: ClassVar[Nulls] = Nulls.KEPT
    needs_columns: ClassVar[bool] = False
    combines: ClassVar[bool] = False  # So it passes over a target that an earlier operator made.

    def __init__(self, columns: Columns | None, **arguments: Any) -> None:
        super().__init__(**_snapshot(arguments | {"columns": columns}))
        self._columns = None if columns is None else as_selector(columns)
        self._is_literal = self._columns is not None and self._columns.literal
        if self._columns == ColumnSelector(literal=True):
            self._columns = None

    @property
    def traits(self) -> OperatorTraits:
        needs_columns = self.needs_columns and self._columns is None
        return OperatorTraits(self.rowwise, nulls=self.nulls, needs_columns=needs_columns)

    def learns_from(self, col_selector: ColumnSelector) -> list[str]:
        """For a subclass that is also a `LearningOperator`."""
        return self._names(col_selector)

    def _names(self, selector: ColumnSelector) -> list[str]:
        columns, bound = self._columns, selector if isinstance(selector, BoundSelector) else None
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

    def _selected(self, selector: BoundSelector, columns: Mapping[str, Value]) -> list[Value]:
        names = selector.schema.select_by_name(self._names(selector)).column_names
        return [columns[name] for name in names]

    def _converted(
        self, x: Value, dtype: DType, emit: Emit, remedy: str = "", *, copies: bool = False
    ) -> Value:
        """Nulls that hold 0 become NaN as floats, unless they cannot be told from padding."""
        facts, keeps_zero = x.schema.facts, self._builtin_arguments.get("zero_nulls")
        if x.dtype == dtype and not (keeps_zero or copies):
            return x
        is_chosen = keeps_zero or facts.fill is not None or facts.is_padded
        blank = np.nan if dtype.kind == "f" != x.dtype.kind and not is_chosen else None
        kind = ConvertText if "O" in (x.dtype.kind, dtype.kind) else Convert
        nulls = Nulls.CHOSEN if keeps_zero else Nulls.KEPT
        return emit(kind(dtype, nulls, blank=blank, remedy=remedy), x)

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

    A subclass gives `_output_schema` and `_lower`, and `_prepare` if it has arguments. Each is for
    one column.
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

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        made = dict(columns)
        for x in self._selected(selector, columns):
            setting = self._setting(x.name)
            schema = self._output_schema(x.schema, setting)
            made[x.name] = emit.typed(partial(self._lower, setting), [x], schema)
        return made

    def _prepare(self, *arguments: Any, **named: Any) -> Setting:
        """Checks one column's arguments, and prepares what `_output_schema` and `_lower` need."""
        return cast(Setting, None)

    def _output_schema(self, column: ColumnSchema, setting: Setting) -> ColumnSchema:
        """Checks the column. Its dtype is None in a request that holds no valid value for it."""
        raise NotImplementedError

    def _lower(self, setting: Setting, emit: Emit, x: Value) -> Value:
        """The new value in place of `x`, whose type is known."""
        raise NotImplementedError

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
    """Makes new columns from the selected ones. A subclass gives `_derive`.

    They take the place of their sources, so that another branch can output those in another form.
    A list of operators has no branches, so sources that `columns` names stay.
    """

    needs_columns = combines = True

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        selected = by_name(*self._selected(selector, columns))
        made = {n: v for n, v in columns.items() if self._columns is not None or n not in selected}
        for value, sources in self._derive(selected, columns, emit):
            check_free(value.name, made)
            if not self._is_literal and all(Tags.TARGET in each.schema.tags for each in sources):
                value = value.described_as(value.schema.with_tags(Tags.TARGET))
            made[value.name] = value
        return made

    def _derive(
        self, selected: Mapping[str, Value], columns: Mapping[str, Value], emit: Emit
    ) -> Iterable[Derived]:
        """Checks the `selected` ones among the `columns`, and emits the steps for the new ones."""
        raise NotImplementedError


def selector_schema(selector: ColumnSelector, batch: Batch) -> Schema:
    """That of the rows to learn from. A user's operator may call ours with a plain selector."""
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


def as_codes(codes: HostArray, valid: HostArray | None, absent: int) -> ScalarColumn:
    """A column of the new integer array `codes`, holding `absent` where it is not valid."""
    if valid is not None:
        codes[~valid] = absent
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
