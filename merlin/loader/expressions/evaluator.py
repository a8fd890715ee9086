"""Evaluates a row-wise term over Arrow's tables, with the steps that a graph would run."""

from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from merlin.loader.arrow.cast import cast
from merlin.loader.arrow.fields import Field, fields_of
from merlin.loader.arrow.flatten import column_array
from merlin.loader.arrow.nested import map_values
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.expressions.lowering import Lowering
from merlin.loader.expressions.terms import Term, check_rowwise, column_names
from merlin.loader.expressions.types import Type
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Emit, Program, Value
from merlin.loader.program.passes import prune
from merlin.loader.program.runner import Runner
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.schema import UnknownColumnError

Rows: TypeAlias = pa.Table | pa.RecordBatch


class Evaluator:
    """`term`, checked against `schema`. It reads the columns `names`, and gives the Arrow `type`.

    Many threads may use it at once. `name` is what errors call its result.
    """

    def __init__(self, term: Term, schema: pa.Schema, name: str = "the result") -> None:
        check_rowwise(term, name)
        self.names = column_names(term)
        self._fields = {each: _field(schema, each) for each in self.names}
        inputs = {
            each: Value(ColumnSchema(each, dtype=field.dtype, shape=field.shape))
            for each, field in self._fields.items()
        }
        types = {each: Type.of_arrow(field.arrow_type) for each, field in self._fields.items()}
        result = (lowering := Lowering(emit := Emit(), inputs, types)).operand(term)
        self._kind = result.type.arrow
        self.type = Field(self._kind, result.shape).column_type()
        if term.function == "col":
            output = inputs[term.value]
        else:
            inputs = inputs or {"": Value(ColumnSchema("", dtype=bool))}
            described = ColumnSchema(name, dtype=result.type.dtype, shape=result.shape)
            output = lowering.settled(result, described, next(iter(inputs.values())))
        outputs = {"": output}
        self._runner = Runner(prune(Program(inputs, tuple(emit.steps), outputs), outputs))

    def column(self, table: Rows) -> Column:
        """Times are their integers. It may share the table's memory."""
        columns: dict[str, Column] = {
            name: from_arrow(table[name], None, partial(cast, kind=field.arrow_type))
            for name, field in self._fields.items()
        } or {"": ScalarColumn.unchecked(np.zeros(table.num_rows, bool))}
        return self._runner.run(Batch.unchecked(columns, table.num_rows)).by_name[""]

    def arrow(self, table: Rows) -> pa.Array:
        return map_values(column_array(self.column(table)), self._typed)

    def mask(self, table: Rows) -> HostArray:
        """The rows for which a condition is true, and neither false nor null."""
        column = self.column(table)
        flags: HostArray = column.values.astype(bool, copy=False)
        return flags if column.valid is None else flags & column.valid

    def _typed(self, values: pa.Array) -> pa.Array:
        if pa.types.is_null(kind := self._kind):
            return pa.nulls(len(values))
        is_short = pa.types.is_temporal(kind) and kind.bit_width == 32
        return (values.cast(pa.int32()) if is_short else values).cast(kind)


def _field(schema: pa.Schema, name: str) -> Field:
    if name not in schema.names:
        raise UnknownColumnError(name, schema.names)
    field = fields_of(pa.schema([schema.field(name).with_name("")])).get("")
    if field is None or field.problem:
        raise TypeError(f"Column {name!r} holds {schema.field(name).type}, not plain values.")
    return field
