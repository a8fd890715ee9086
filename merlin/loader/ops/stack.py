"""Many columns as one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from merlin.loader.columns.convert import EXACT_IN_FLOAT64
from merlin.loader.graph import BoundSelector, Columns
from merlin.loader.ops.base import (
    ColumnOperator,
)
from merlin.loader.ops.schemas import check_free, check_name, check_numbers
from merlin.loader.program import Emit, Value
from merlin.loader.program.numbers import CheckRange
from merlin.loader.program.stacking import StackColumns
from merlin.loader.schema import ColumnSchema, Schema

_EXACT = CheckRange(
    "which would be rounded beside floats", remedy="Stack it separately, or put Cast first."
)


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

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        values = self._selected(selector, columns)
        if not (parts := Schema(value.schema for value in values)):
            raise ValueError(f"No columns are selected to stack as {self.name!r}.")
        for part in parts:
            check_numbers(part)
            if part.shape != values[0].schema.shape:
                raise ValueError(f"Stacked columns need one shape, got {parts.first} and {part}.")
        others = {name: value for name, value in columns.items() if name not in parts}
        check_free(self.name, others)
        properties: dict[str, Any] = {}
        if any(domains := [part.int_domain for part in parts]):
            properties["domains"] = [domain and domain._asdict() for domain in domains]
        schema = ColumnSchema(
            self.name,
            frozenset.intersection(*(part.tags for part in parts)),
            properties,
            _common_type(parts),
            (*parts.first.shape, len(parts)),
        ).with_facts(**_common_facts(parts))
        return others | {self.name: emit.typed(partial(self._lower, schema), values, schema)}

    def _lower(self, schema: ColumnSchema, emit: Emit, *values: Value) -> Value:
        dtype, parts = np.result_type(*{x.dtype for x in values}), []
        for x in values:
            if dtype.kind == "f" and x.dtype.kind in "iu" and x.dtype.itemsize == 8:
                least = -EXACT_IN_FLOAT64 if x.dtype.kind == "i" else 0
                x = emit(_EXACT, x, least, EXACT_IN_FLOAT64)
            parts.append(self._converted(x, dtype, emit))
        return emit.step(StackColumns(), parts, [schema.with_dtype(dtype)])[0]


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
