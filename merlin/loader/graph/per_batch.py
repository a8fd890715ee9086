"""Values that belong to a whole batch, such as negatives that all its rows share.

They leave a graph as extras. Within it each is a column with one row for each batch, so that later
operators select, check and transform it like any other, and at the cost of that one row.
"""

from collections.abc import Mapping, Sequence, Set

from merlin.loader.columns import Batch, ScalarColumn
from merlin.loader.columns.leaves import valid_values
from merlin.loader.graph.builtin import BuiltinOperator, Traits, is_builtin, traits_of
from merlin.loader.graph.node import BoundSelector, ColumnSelector, as_selector
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.graph.steps import OperatorStep
from merlin.loader.schema import Schema


class ExtrasAsColumns(BuiltinOperator, builtin=True):
    """Runs `operator`, and makes the columns `extras` of its extras."""

    traits = Traits(rowwise=False)

    def __init__(self, operator: BuiltinOperator, extras: Schema) -> None:
        super().__init__(operator=operator, extras=extras)
        self.operator, self.extras = operator, extras
        self.training_only, self.__name__ = operator.training_only, name_of(operator)

    def lineage(self, col_selector: ColumnSelector) -> Mapping[str, Sequence[str]] | None:
        return self.operator.lineage(col_selector)

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        schema = self.operator.compute_output_schema(input_schema, col_selector)
        return Schema(schema or ()) + self.extras

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        result = Batch(self.operator.transform(col_selector, batch))
        rows = {n: ScalarColumn(result.extras.pop(n)[None]) for n in self.extras.column_names}
        return result.with_columns(result.by_name | rows)


class ColumnsAsExtras(BuiltinOperator, builtin=True):
    traits = Traits(rowwise=False)

    def __init__(self) -> None:
        super().__init__()

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        return {name: [name] for name in col_selector.names}

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        assert isinstance(col_selector, BoundSelector)
        for column in col_selector.schema:
            valid = valid_values(batch[column.name].cpu())
            is_told = column.facts.fill is not None or batch[column.name].dtype.kind in "fO"
            if not (is_told or valid is None or valid.all()):
                raise ValueError(f"{column.name!r} has nulls, which would be 0. Add FillMissing.")
        extras = {name: batch[name].cpu()[0] for name in col_selector.names}
        return Batch.unchecked({}, batch.num_rows, extras=extras)


def lifted(operator: Operator, selector: BoundSelector) -> Operator:
    """What runs in a graph in place of `operator`. A subclass keeps its extras to itself."""
    if not (isinstance(operator, BuiltinOperator) and is_builtin(operator)):
        return operator
    extras = operator.extras_schema(selector)
    return ExtrasAsColumns(operator, extras) if extras else operator


def reaches(operator: Operator, shared: Set[str]) -> bool:
    """Whether it can be given the `shared` columns. Any other may count on the batch's rows."""
    if traits_of(operator).rowwise:
        return True
    if needed := shared & set(as_selector(operator.dependencies or []).names):
        raise _needs_rows(operator, min(needed))
    return False


def shared_after(step: OperatorStep, shared: Set[str]) -> set[str]:
    """Which columns of `step`'s result have a row for each batch, if the `shared` inputs have."""
    operator = step.operator
    if isinstance(operator, ExtrasAsColumns):
        return set(operator.extras.column_names)
    if not shared:
        return set()
    assert isinstance(operator, BuiltinOperator)
    made = operator.lineage(step.selector) or {}
    others = set(as_selector(operator.dependencies or []).names).difference(*made.values())
    for sources in map(set, made.values()):
        if sources & shared and (sources | others) - shared:
            raise _needs_rows(operator, min(sources & shared))
    kept = {name for name in shared if name not in made}
    return kept | {name for name, sources in made.items() if not shared.isdisjoint(sources)}


def _needs_rows(operator: Operator, name: str) -> ValueError:
    return ValueError(
        f"{name_of(operator)} needs {name!r} for each row, but the whole batch shares it. Leave "
        "out per_batch=True, or leave the column out of this operator."
    )
