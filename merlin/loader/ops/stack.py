"""Many columns as one."""

from typing import Any

import numpy as np

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import Backend, backend_of, to_host
from merlin.loader.columns.convert import EXACT_IN_FLOAT64, between
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.columns.rows import nan_under_nulls
from merlin.loader.graph import BoundSelector, Columns, ColumnSelector
from merlin.loader.graph.builtin import Formula
from merlin.loader.kernels.arithmetic import CHECK_RANGE, Instruction
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.ops.base import (
    NAN_UNDER_NULLS,
    ColumnOperator,
    cast_instructions,
    host_values,
    is_fusable,
    schema_of,
)
from merlin.loader.ops.schemas import check_free, check_name, check_numbers
from merlin.loader.schema import ColumnSchema, Schema


class Stack(ColumnOperator, builtin=True):
    """Replaces `k` columns of numbers by one, with a last axis of size `k`.

    Scalars give `(rows, k)`. Lists must have the same lengths, and give lists of `k`-vectors. The
    type is NumPy's common type of the columns; the tags are those that they all have. If any
    has an `int_domain`, the property `"domains"` lists each column's, or None, in their order.

    Args:
        name: the name of the new column.
        columns: the names or tags of the columns to stack; by default all that are selected.
        zero_nulls: whether an integer's null stays 0 as a float, in place of NaN.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = ["a", "b"] >> ops.Stack("both")
        >>> graph.transform({"a": [1, 2], "b": [3, 4]})["both"].to_list()
        [[1, 3], [2, 4]]
    """

    needs_columns = combines = True
    unshown = ("columns", "zero_nulls")

    def __init__(
        self, name: str, *, columns: Columns | None = None, zero_nulls: bool = False
    ) -> None:
        super().__init__(columns, name=name, zero_nulls=zero_nulls)
        self.name = check_name(name)

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        parts = input_schema.select_by_name(self._names(col_selector))
        if not parts:
            raise ValueError(f"No columns are selected to stack as {self.name!r}.")
        for part in parts:
            check_numbers(part)
            if part.shape != parts.first.shape:
                raise ValueError(f"Stacked columns need one shape, got {parts.first} and {part}.")
        schema = input_schema - parts
        check_free(self.name, schema)
        properties: dict[str, Any] = {}
        if any(domains := [part.int_domain for part in parts]):
            properties["domains"] = [domain and domain._asdict() for domain in domains]
        schema[self.name] = ColumnSchema(
            self.name,
            frozenset.intersection(*(part.tags for part in parts)),
            properties,
            _common_type(parts),
            (*parts.first.shape, len(parts)),
        ).with_facts(**_common_facts(parts))
        return schema

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        return {self.name: self._names(col_selector)}

    def formulas(self, selector: BoundSelector) -> dict[str, Formula] | None:
        parts = selector.schema.select_by_name(self._names(selector))
        if (common := _common_type(parts)) is None or parts.first.is_ragged:
            return None
        sources = {}
        for part in parts:
            if part.dtype is None or not is_fusable(part.dtype):
                return None
            sources[part.name] = cast_instructions(part.dtype, common)
            if common.kind == "f" and part.dtype == np.int64:
                exact = Instruction(CHECK_RANGE, (-EXACT_IN_FLOAT64, EXACT_IN_FLOAT64))
                sources[part.name].insert(0, exact)
            if self._gives_nan(part, common):
                sources[part.name].append(NAN_UNDER_NULLS)
        return {self.name: Formula(sources, common, is_stacked=True)}

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        parts, stacked = {name: batch[name] for name in self._names(col_selector)}, None
        if not (backend := backend_of(*parts.values())).on_host:
            with backend.active():
                stacked = _stack_on_device(backend, [backend.move(each) for each in parts.values()])
        if stacked is None:
            stacked = self._stack({name: to_host(column) for name, column in parts.items()})
        if leaf(stacked).valid is not None:
            described = schema_of(col_selector, batch)
            if any(places := [self._gives_nan(described[name], stacked.dtype) for name in parts]):
                stacked = nan_under_nulls(stacked, batch.filler_rows, places)
        others = {name: column for name, column in batch.items() if name not in parts}
        return batch.with_columns(others | {self.name: stacked})

    def _stack(self, columns: dict[str, Column]) -> Column:
        parts = {name: host_values(column) for name, column in columns.items()}
        first = next(iter(parts))
        levels, shape = all_offsets(columns[first]), parts[first].stored.shape
        values = empty((*shape, len(parts)), np.result_type(*{p.dtype for p in parts.values()}))
        valid = None
        for place, (name, part) in enumerate(parts.items()):
            parallel = all(map(np.array_equal, all_offsets(columns[name]), levels))
            if part.stored.shape != shape or not parallel:
                raise ValueError(f"The lists in columns {first!r} and {name!r} differ in length.")
            if values.dtype.kind == "f" and part.dtype.kind in "iu" and part.dtype.itemsize == 8:
                _check_exact(part.numbers, name)
            values[..., place] = part.stored
            if part.valid is not None:
                valid = np.ones(values.shape, bool) if valid is None else valid
                valid[..., place] = valid_values(part)
        return nest(ScalarColumn.unchecked(values, valid), levels)


def _stack_on_device(backend: Backend, columns: list[Column]) -> Column | None:
    """None for columns that cannot be stacked, for which the host then gives the error."""
    xp, device = backend.xp, backend.device
    parts, dtype = [leaf(each) for each in columns], np.result_type(*{c.dtype for c in columns})
    if not all(backend.same_lists(columns[0], other) for other in columns[1:]):
        return None
    for part in parts if dtype.kind == "f" else ():
        wide = part.dtype.kind in "iu" and part.dtype.itemsize == 8
        if wide and not bool(xp.all(between(device, part, -EXACT_IN_FLOAT64, EXACT_IN_FLOAT64))):
            return None
    data, valid = xp.stack([device.cast(part.stored, dtype) for part in parts], axis=-1), None
    if any(part.valid is not None for part in parts):
        valid = xp.stack([backend.valid_values(part) for part in parts], axis=-1)
    return nest(ScalarColumn.unchecked(data, valid), all_offsets(columns[0]))


def _common_facts(parts: Schema) -> dict[str, Any]:
    facts = [part.facts for part in parts]
    layout = max(facts, key=lambda each: each.history is not None).layout
    held = {name: {getattr(each, name) for each in facts} for name in ("fill", "padding")}
    shared = {name: values.pop() for name, values in held.items() if len(values) == 1}
    return layout | shared | {"is_padded": any(each.is_padded for each in facts)}


def _common_type(parts: Schema) -> np.dtype[Any] | None:
    dtypes = [part.dtype for part in parts if part.dtype is not None]
    if len(dtypes) < len(parts):
        return None
    common = np.result_type(*set(dtypes))
    if common.kind == "f" and all(dtype.kind != "f" for dtype in dtypes):
        raise TypeError(f"No integer type holds all of {parts.column_names}. Put Cast first.")
    return common


def _check_exact(integers: HostArray, name: str) -> None:
    if max(int(integers.max(initial=0)), -int(integers.min(initial=0))) > EXACT_IN_FLOAT64:
        raise ValueError(
            f"Column {name!r} has integers that would be rounded beside floats. Stack it "
            "separately, or put Cast first."
        )
