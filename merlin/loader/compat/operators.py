"""merlin-core's operators and graphs as one operator of ours, run by Merlin's own executor."""

import copy
from typing import Any

import numpy as np

import merlin.dag
from merlin.dag.executors import Device, LocalExecutor
from merlin.dag.ops import SelectionOp, SubtractionOp
from merlin.loader.columns import Batch, Column, ListColumn, ScalarColumn
from merlin.loader.columns.backends import to_host
from merlin.loader.graph import ColumnSelector, Operator
from merlin.loader.schema import Schema
from merlin.loader.schema.merlin import from_merlin, to_merlin
from merlin.loader.schema.schema import target_names
from merlin.table import NumpyColumn, TensorTable


class MerlinOperator(Operator):
    """Runs `wrapped`: an operator on the selected columns, or a graph on those that it selects.

    Merlin's loader hides the targets from operators, so `[Rename(...)]` must not reach them here
    either. With `hide_targets`, only those that a graph asks for by name or tag are passed.
    """

    def __init__(self, wrapped: Any, *, hide_targets: bool) -> None:
        self._wrapped = getattr(wrapped, "output_node", wrapped)
        self._hide_targets = hide_targets
        is_graph = isinstance(self._wrapped, merlin.dag.Node)
        self.__name__ = "Graph" if is_graph else type(wrapped).__name__  # For errors and stats.
        self._inputs: list[str] = []
        self._bound: Any = None
        self._dtypes: dict[str, Any] = {}
        self.selection = _selection(self._output_node([]))
        if not is_graph:
            self.dependencies = self.selection

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        hidden = target_names(input_schema) if self._hide_targets else []
        selected = [name for name in col_selector.names if name not in hidden]
        node = self._output_node(selected)
        wanted = _selection(node)
        available = input_schema.select_by_name(selected if "*" in wanted.names else [])
        available += input_schema.select_by_name(name for name in wanted.names if name != "*")
        available += input_schema.select_by_tag(wanted.tags)
        self._bound, self._inputs = _bind(node, to_merlin(available)), available.column_names
        declared = from_merlin(self._bound.output_schema)
        self._dtypes = {column.name: column.dtype for column in declared}
        # Merlin never checks the types that operators declare, so the trial run finds them.
        return Schema(column.with_dtype(None) for column in declared)

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> dict[str, Column]:
        lent = _LentColumns({name: to_host(batch[name]) for name in self._inputs})
        columns = lent.take_back(LocalExecutor(Device.CPU).transform(lent.table(), self._bound))
        return {name: self._typed(name, column) for name, column in columns.items()}

    def _typed(self, name: str, column: Column) -> Column:
        """Lists that are all empty come back from pandas as floats, whatever the others were."""
        if len(column.stored):
            self._dtypes[name] = column.dtype
        elif (dtype := self._dtypes[name]) is not None and dtype != column.dtype:
            return column.with_values(column.values.astype(dtype))
        return column

    def _output_node(self, selected: list[str]) -> Any:
        if isinstance(self._wrapped, merlin.dag.Node):
            return self._wrapped
        return merlin.dag.ColumnSelector(selected) >> self._wrapped

    def __repr__(self) -> str:
        return f"merlin.dag.{self.__name__}"


def our_selector(selector: Any) -> ColumnSelector:
    tags = [tag for part in (selector, *selector.subgroups) for tag in part.tags]
    return ColumnSelector("*" if selector.all else selector.names, tags)


def _selection(output: Any) -> ColumnSelector:
    """The input columns that a graph starts from."""
    names, tags = [], []
    for node in merlin.dag.postorder_iter_nodes(output):
        if isinstance(node.op, SelectionOp):
            found = our_selector(node.op.selector)
            names += found.names
            tags += found.tags
    return ColumnSelector(names, tags)


def _bind(output: Any, schema: Any) -> Any:
    """A copy of the graph that knows its columns.

    Merlin writes them into the nodes, which another loader, with other columns, may share.
    """
    nodes = list(merlin.dag.postorder_iter_nodes(output))
    selectors = [node.selector for node in nodes]
    try:
        merlin.dag.Graph(output).construct_schema(schema)
        copies = {node: copy.copy(node) for node in nodes}
    finally:
        for node, selector in zip(nodes, selectors, strict=True):
            node.selector = selector
    for node in copies.values():
        upstream = [copies[other] for other in node.parents_with_dependencies]
        count = len(node.parents)
        node.parents, node.dependencies, node.children = upstream[:count], upstream[count:], []
        if type(node.op) is SubtractionOp:  # In 23.8 it keeps the very columns that it should drop.
            node.op = SubtractionOp()
    return copies[output]


class _LentColumns:
    """A `TensorTable` of copies, because Merlin lets operators write into their input."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self._columns = columns
        self._copies = {name: _copy(name, column) for name, column in columns.items()}
        self._names = {id(lent): name for name, lent in self._copies.items()}

    def table(self) -> Any:
        return TensorTable(self._copies, _unsafe=True)

    def take_back(self, table: Any) -> dict[str, Column]:
        """An unchanged column is the original again, which knows its nulls and padding."""
        columns: dict[str, Column] = {}
        for name, result in table.items():
            source = self._columns.get(self._names.get(id(result), name))
            if source is not None and _is_unchanged(source, result):
                columns[name] = source
            elif result.offsets is None:
                columns[name] = ScalarColumn(result.values)
            else:
                columns[name] = ListColumn(result.values, result.offsets)
        return columns


def _copy(name: str, column: Column) -> Any:
    if isinstance(column.values, Column):
        raise TypeError(
            f"Column {name!r} holds lists of lists, which merlin-core's operators cannot take. "
            "Select the other columns for this operator, in a graph."
        )
    offsets = None if column.offsets is None else column.offsets.copy()
    return NumpyColumn(column.values.copy(), offsets, _unsafe=True)


def _is_unchanged(source: Column, result: Any) -> bool:
    return (
        source.dtype == result.values.dtype
        and np.array_equal(source.offsets, result.offsets)
        and np.array_equal(source.values, result.values, equal_nan=source.dtype.kind == "f")
    )
