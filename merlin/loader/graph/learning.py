"""Operators that learn from data."""

from typing import Any

from merlin.loader.columns import Batch
from merlin.loader.graph.node import ColumnSelector
from merlin.loader.graph.operator import Operator, name_of


class LearningOperator(Operator):
    """An operator that a `Workflow` fits: it summarizes batches, merges summaries and finishes.

    Fitting never changes the operator. The workflow runs a copy, whose `learned` is what `finish`
    returned. Summaries are merged in the order of the rows, whatever the threads or the cluster.

    Examples:
        >>> from merlin.loader import Dataset, LearningOperator, Workflow
        >>> class ShareOfLargest(LearningOperator):
        ...     def summarize(self, col_selector, batch):
        ...         return {name: batch[name].values.max() for name in col_selector.names}
        ...     def merge(self, first, second):
        ...         return {name: max(first[name], second[name]) for name in first}
        ...     def transform(self, col_selector, batch):
        ...         return {n: batch[n].values / self.learned[n] for n in col_selector.names}
        >>> workflow = Workflow(["price"] >> ShareOfLargest()).fit(Dataset({"price": [2, 8]}))
        >>> workflow.transform({"price": 4})["price"].to_list()
        [0.5]
    """

    learned: Any = None
    """What `finish` returned, in the copy that a fitted workflow runs."""

    @property
    def needs_fit(self) -> bool:
        """Whether it must be fitted before it can run."""
        return self.learned is None

    def summarize(self, col_selector: ColumnSelector, batch: Batch) -> Any:
        """What one batch contributes. It is called on several threads, or on a cluster's workers.

        Args:
            col_selector: its `names` are the columns to learn from.
            batch: those columns and the dependencies. Nulls and padding are marked in `valid`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define summarize().")

    def merge(self, first: Any, second: Any) -> Any:
        """The summary of the rows of both. It may change and return `first`.

        Args:
            first: the summary of the earlier rows.
            second: the summary of the rows after them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define merge().")

    def finish(self, summary: Any) -> Any:
        """What is learned: by default, the summary itself.

        To be saved, it must be made of numbers, strings, lists, tuples, dicts, NumPy or Arrow
        arrays and vocabularies.

        Args:
            summary: the summary of all the rows.
        """
        return summary

    def update(self, learned: Any, summary: Any) -> Any:
        """What is learned after `partial_fit`. An operator that does not define it stays as it is.

        Args:
            learned: what was learned before. Loaders may be using it, so it must not be changed.
            summary: the summary of the new rows.
        """
        return learned

    @property
    def updates(self) -> bool:
        """Whether `partial_fit` has anything to give it."""
        return type(self).update is not LearningOperator.update

    def learns_from(self, col_selector: ColumnSelector) -> list[str]:
        """The selected columns that `summarize` needs. Fitting does not read the others.

        Args:
            col_selector: its `names` are the selected columns.
        """
        return col_selector.names

    def fitted(self, learned: Any) -> Operator:
        """The operator that runs in this one's place: by default, a copy that has `learned`.

        Args:
            learned: what `finish` or `update` returned.
        """
        other = object.__new__(type(self))
        vars(other).update(vars(self), learned=learned)
        return other


def needs_fit(operator: object) -> bool:
    return isinstance(operator, LearningOperator) and operator.needs_fit


def check_fitted(operator: Operator) -> None:
    if needs_fit(operator):
        raise ValueError(
            f"{name_of(operator)} learns from data, and has not been fitted. Use "
            "Workflow(graph).fit(dataset) in place of the graph."
        )
