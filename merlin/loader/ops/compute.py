"""New columns from expressions."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from merlin.loader.arrow.fields import with_times_of
from merlin.loader.expressions import Expr, Term, term_of
from merlin.loader.expressions.lowering import Lowering
from merlin.loader.expressions.operands import Operand
from merlin.loader.expressions.terms import check_rowwise, column_names
from merlin.loader.graph import BoundSelector, Columns
from merlin.loader.ops.base import ColumnOperator
from merlin.loader.ops.schemas import blank_value, check_free, derived
from merlin.loader.program import Emit, Program, Value
from merlin.loader.program.passes import prune
from merlin.loader.schema import ColumnSchema, Tags
from merlin.loader.schema.schema import UnknownColumnError, is_rider


class Compute(ColumnOperator, builtin=True):
    """Makes a column of each expression. One that reads a target is a target too.

    All the expressions see the columns as they come in. One may replace a column that it reads.

    Args:
        columns: the names or tags of the columns to compute from, which then stay beside the new
            ones, as they do in a list of operators. By default the new columns take the place of
            all that are selected.
        **expressions: those of the new columns, by name.

    Examples:
        >>> from merlin.loader import col, ops
        >>> graph = ["clicks", "views"] >> ops.Compute(rate=col("clicks") / (col("views") + 1))
        >>> graph.transform({"clicks": [1, 0], "views": [3, 0]})["rate"].to_list()
        [0.25, 0.0]
    """

    combines = True

    def __init__(self, *, columns: Columns | None = None, **expressions: Expr) -> None:
        if isinstance(columns, Expr):
            raise TypeError("A new column cannot be called 'columns' here. Use Rename afterwards.")
        if not expressions:
            raise TypeError("Compute needs a named expression, as in Compute(y=col('x') + 1).")
        self._terms = {name: term_of(each, repr(name)) for name, each in expressions.items()}
        for term in self._terms.values():
            check_rowwise(term, "Compute")
        super().__init__(columns, **{name: Expr(term) for name, term in self._terms.items()})

    def for_list(self) -> Self:
        """Its expressions name their columns, so the user need not."""
        return self.with_arguments(columns="*") if self._columns is None else self

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        selected = {value.name for value in self._selected(selector, columns)}
        kept = {n: v for n, v in columns.items() if self._columns is not None or n not in selected}
        lowering, made = Lowering(draft := Emit(emit.label), columns), {}
        for name, term in self._terms.items():
            sources = [_source(each, name, columns) for each in column_names(term)]
            if name not in column_names(term):
                check_free(name, kept, "Give the new one another name.")
            result = lowering.operand(term)
            schema = _with_role(_described(name, result), sources)
            rows = _any_column(term, columns) if result.value is None else None
            made[name] = lowering.settled(result, schema, rows)
        emit.steps += prune(Program(columns, tuple(draft.steps), made), made).steps
        return kept | made


def _source(name: str, result: str, columns: Mapping[str, Value]) -> ColumnSchema:
    if name not in columns:
        error = UnknownColumnError(name, columns)
        error.add_note(
            f"{result!r} can read only the columns that are selected before the >>. To read a "
            "column that this Compute makes, add another Compute. In then(), otherwise() and "
            "as a bound, a string names a column, so text needs lit()."
        )
        raise error
    if (ignored := (column := columns[name].schema).facts.ignored) is not None:
        raise ValueError(
            f"The {ignored} in the target {name!r} stands for no label, and is no number to "
            "compute with. Put Compute before MaskItems."
        )
    return column


def _described(name: str, result: Operand) -> ColumnSchema:
    kind, lists = result.type, result.lists
    column = ColumnSchema(name, dtype=kind.dtype)
    if lists is not None:
        column = derived(lists, name, kind.dtype).with_tags(lists.tags & {Tags.SEQUENCE})
    if result.items is not None:
        column = column.with_facts(is_padded=True, padding=blank_value(kind.dtype))
    return with_times_of(column, kind.arrow)


def _with_role(column: ColumnSchema, sources: Sequence[ColumnSchema]) -> ColumnSchema:
    """What is computed from a target or a sample's weight gives the label away, as they do."""
    weights = [each.name for each in sources if each.facts.is_weight]
    if column.name in weights:
        return column.with_facts(is_weight=True)
    if any(Tags.TARGET in each.tags for each in sources):
        return column.with_tags(Tags.TARGET)
    if weights:
        raise ValueError(
            f"{column.name!r} reads the sample's weight {weights[0]!r}, so as a feature it would "
            f"give the label away. To change the weight, call the result {weights[0]!r}."
        )
    return column.with_tags(Tags.CONTINUOUS) if np.issubdtype(column.dtype, np.floating) else column


def _any_column(term: Term, columns: Mapping[str, Value]) -> Value:
    """One that has the rows of a constant, in a request too."""
    features = [v for v in columns.values() if not (is_rider(v.schema) or v.per_batch)]
    if not features:
        raise ValueError(f"{term} reads no column. Select one, so that it has rows.")
    return min(features, key=lambda value: value.schema.is_list)
