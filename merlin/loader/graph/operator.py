"""The base class of operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from merlin.loader.columns import Batch
from merlin.loader.graph.node import ColumnSelector, Node, as_node
from merlin.loader.schema import Schema


class Operator:
    """Turns one batch into another with the same rows.

    Operators run ahead of the training loop on several threads at once, so `transform` should
    depend only on its arguments and draw from `batch.rng`. Its input is read-only.
    """

    # For the built-in operators only; see `is_builtin`.
    _rowwise = True
    """Each row's result depends on that row alone, so several batches can be run as one."""
    _defers = False
    """It adds a column whose values exist only at the hand-over."""
    _uses_device = False
    """It adds a column on a device, wherever its input is."""
    _needs_selection = False
    """It would change every column, so it cannot stand in a list, which selects them all."""

    @property
    def dependencies(self) -> Any:
        """Names, tags or a selector of the columns that it reads besides the selected ones."""
        return vars(self).get("dependencies", ())

    @dependencies.setter
    def dependencies(self, columns: Any) -> None:
        vars(self)["dependencies"] = columns

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Mapping[str, Any]:
        """The output columns. `batch` holds `col_selector.names`, dependencies and targets."""
        raise NotImplementedError(f"{type(self).__name__} must define transform().")

    def compute_output_schema(
        self, input_schema: Schema, col_selector: ColumnSelector
    ) -> Schema | None:
        """The schema of what `transform` returns. None has it found by a trial on a few rows."""
        return None

    def __rrshift__(self, columns: Any) -> Node:
        return as_node(columns) >> self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@dataclass
class FunctionOperator(Operator):
    function: Callable[[Batch], Mapping[str, Any]]

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Mapping[str, Any]:
        return self.function(batch)


def as_operator(value: Any) -> Operator:
    if isinstance(value, Operator):
        return value
    if not callable(value):
        raise TypeError(f"{value!r} must subclass merlin.loader.Operator, or be a function.")
    return FunctionOperator(value)


def name_of(operator: Operator) -> str:
    named = operator.function if isinstance(operator, FunctionOperator) else operator
    return str(getattr(named, "__name__", type(named).__name__))


def is_builtin(operator: Operator) -> bool:
    """Whether its results need no checks and no copies. A user's subclass gets both.

    A built-in operator declares its whole schema, accepts a batch of no rows, returns the very
    column that it was given where it passes one through, and new arrays everywhere else.
    """
    return type(operator).__module__.startswith("merlin.loader.ops.")
