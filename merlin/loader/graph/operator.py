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

    An output with a target's name replaces that target. Unless the schema is declared, an output
    with an input's name keeps that column's tags and properties. You can subclass a built-in
    operator too: it is pickled as the arguments that it passed on, and its own attributes.

    Examples:
        >>> from merlin.loader import Operator
        >>> class Double(Operator):
        ...     def transform(self, col_selector, batch):
        ...         return {name: 2 * batch[name].values for name in col_selector.names}
        >>> (["age"] >> Double()).transform({"age": [3, 4]})["age"].to_list()
        [6, 8]
    """

    training_only: bool = False
    """Whether it only makes training examples. Fitting then skips it, and so does serving."""

    @property
    def dependencies(self) -> Any:
        """Names, tags or a selector of the columns that it reads besides the selected ones.

        They come from the loader's input, and are left out of the output.
        """
        return vars(self).get("dependencies", ())

    @dependencies.setter
    def dependencies(self, columns: Any) -> None:
        vars(self)["dependencies"] = columns

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Mapping[str, Any]:
        """The output columns, as a `Batch` or a mapping of columns, arrays or lists.

        Args:
            col_selector: its `names` are the columns to work on.
            batch: those columns, the dependencies and the targets.
        """
        raise NotImplementedError(f"{type(self).__name__} must define transform().")

    def compute_output_schema(
        self, input_schema: Schema, col_selector: ColumnSelector
    ) -> Schema | None:
        """The schema of what `transform` returns. None has it found by a trial on a few rows.

        Args:
            input_schema: the columns of the batches that `transform` will be given.
            col_selector: its `names` are the columns to work on.
        """
        return None

    def for_serving(self) -> "Operator | None":
        """What serving runs in place of a `training_only` operator: by default nothing."""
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
