"""The `Workflow` that users hold."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self, overload

import numpy as np

from merlin.loader import compat
from merlin.loader.columns import Batch
from merlin.loader.dataset.dataset import Dataset
from merlin.loader.graph.binder import as_graph
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.graph.purposes import Purpose
from merlin.loader.ops.categorify import Categorify
from merlin.loader.ops.codes import Coding
from merlin.loader.request.forms import refuse_tracing
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import Names, each_name
from merlin.loader.tables.vocabulary import Vocabulary
from merlin.loader.workflow import saving
from merlin.loader.workflow.as_dataset import transformed
from merlin.loader.workflow.as_transforms import FittedTransforms
from merlin.loader.workflow.fit import Fit
from merlin.loader.workflow.learn import learning_nodes
from merlin.loader.workflow.side_tables import FreshTables


class Workflow:
    """A graph that learns from data, is saved with the model, and serves what training saw.

    Pass it to a loader as `transforms=`, alone or first in a list. The loader keeps the fit that
    it was built with, and fitting never changes the graph's own nodes.

    Args:
        graph: a graph, or a list of operators.

    Examples:
        >>> from merlin.loader import Dataset, Workflow, ops
        >>> train = Dataset({"item": [7, 3, 7], "history": [[], [7], [7, 3]]})
        >>> workflow = Workflow(["item", "history"] >> ops.Categorify(shared="item")).fit(train)
        >>> workflow.save("features")
        >>> batch = Workflow.load("features").transform({"item": [3, 9], "history": [7, 7]})
        >>> batch["item"].to_list(), batch["history"].to_list()
        ([2, 0], [[1, 1], [1, 1]])
    """

    def __init__(self, graph: Any) -> None:
        if graph is None or isinstance(graph, Workflow):
            raise TypeError(f"A workflow is made of a graph or a list of operators, got {graph!r}.")
        self._graph = as_graph(compat.adopt_transforms(graph))
        self._fit: Fit | None = None
        operators = (node.operator for node in learning_nodes(self._graph))
        names = Counter(each.shared for each in operators if isinstance(each, Categorify))
        if twice := [name for name, count in names.items() if name and count > 1]:
            raise ValueError(
                f"Two nodes have Categorify(shared={twice[0]!r}), and would learn different codes. "
                "Join their columns with + and apply it once."
            )

    def fit(self, dataset: Any, *, client: Any = None) -> Self:
        """Learn from `dataset`, forgetting any earlier fit, and return this workflow.

        Args:
            dataset: a `Dataset`, or anything that one can be made from.
            client: a Dask client, whose workers then read the rows. The result is the same.
        """
        data = _as_dataset(dataset)
        if not data.num_rows and learning_nodes(self._graph):
            raise ValueError("The data set has no rows to learn from. Check its files and filters.")
        self._fit = Fit.of(self._graph, data, client)
        return self

    def partial_fit(self, dataset: Any, *, client: Any = None) -> Self:
        """Add data to the vocabularies and encodings, and return this workflow.

        No code ever changes, and moments and boundaries stay as the model learned them. Rows
        of the files and tables that it has counted before are passed over. A workflow that has not
        been fitted is fitted.

        Args:
            dataset: the new rows. They are read with the types of the first fit.
            client: a Dask client, as for `fit`.
        """
        if self._fit is None:
            return self.fit(dataset, client=client)
        if (data := _as_dataset(dataset)).num_rows:
            self._fit = self._fit.updated(data, client)
        return self

    @overload
    def transform(  # type: ignore[overload-overlap]
        self, request: Dataset, columns: Names | None = None, training: bool = False
    ) -> Dataset: ...

    @overload
    def transform(
        self, request: object, columns: Names | None = None, training: bool = False
    ) -> Batch: ...

    def transform(
        self, request: object, columns: Names | None = None, training: bool = False
    ) -> Any:
        """The features of some rows, as a loader gives them. Many threads may call it at once.

        Args:
            request: a dict of columns, one record, a list of records, or a pandas, Polars or
                Arrow table. In a dict, a value with the axes of one row is repeated to the length
                of the others. Targets may be absent.
            columns: the outputs to compute, by default all. Only their inputs are needed.
            training: whether to run the operators that only make training examples.

        Returns:
            A `Batch`. If `request` is a `Dataset`, another one, which is computed as it is read.
        """
        wanted = None if columns is None else tuple(each_name(columns))
        purpose: Purpose = "training" if training else "serving"
        if not isinstance(request, Dataset):
            return self._fitted().server.serve(request, wanted, purpose)
        refuse_tracing()
        fit = self._fitted() if self._needs_fit else self._fit or Fit.of(self._graph, request)
        program, dataset = fit.program_for(request, request.schema, wanted, purpose)
        return transformed(dataset, program)

    def fit_transform(self, dataset: Any, *, client: Any = None) -> Dataset:
        """`fit`, and then `transform` of the same data set.

        Args:
            dataset: a `Dataset`, or anything that one can be made from.
            client: a Dask client, as for `fit`.
        """
        data = _as_dataset(dataset)
        return self.fit(data, client=client).transform(data)

    @property
    def input_schema(self) -> Schema:
        """The columns that the graph reads, as they were when it was fitted."""
        return Schema(each.statement for each in self._fitted().inputs.values())

    @property
    def output_schema(self) -> Schema:
        """The columns that a loader gives. The `int_domain` of codes says how large a table is."""
        return Schema(self._fitted().bound.program.output_schema)

    def vocabulary(self, name: str) -> Vocabulary:
        """The ids that a `Categorify` knows. Those that were given as a list have counts of 0.

        Args:
            name: its `shared` name, or that of a column as `Categorify` saw it.
        """
        return self._coding(name).as_vocabulary()

    def decode(self, name: str, codes: Any) -> Any:
        """The ids that `codes` stand for, in lists of the same shape.

        Padding, nulls and the code for unknown ids give None.

        Args:
            name: as for `vocabulary`.
            codes: an integer, or lists, an array, a tensor or a column of them.

        Examples:
            >>> from merlin.loader import Workflow, ops
            >>> workflow = Workflow(["city"] >> ops.Categorify()).fit({"city": ["Oslo", "Lima"]})
            >>> workflow.decode("city", [[2, 1], [0]])
            [['Oslo', 'Lima'], [None]]
        """
        refuse_tracing()
        if isinstance(codes, int | np.integer) or getattr(codes, "shape", None) == ():
            code = codes.item() if hasattr(codes, "item") else codes
            return self._coding(name).decode(np.array([code]))[0]
        return self._coding(name).decode(codes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph and its fit as a folder, which appears whole or not at all.

        Args:
            path: a local folder. It may hold an earlier workflow, but nothing else.

        Raises:
            TypeError: the graph has a function, a live table, or an operator without `config()`.
        """
        saving.save(self._fitted(), path)

    def to_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Names | None = None,
        model: Any = None,
        require_valid: bool = False,
    ) -> None:
        """Write an ONNX graph that answers as `transform` does, and needs no code of ours.

        Its inputs and outputs are named as in `Batch.to_dict`. An output that has the name of an
        input gets the suffix `__out`. It needs the extra `onnx`.

        Args:
            path: a local file. Tables that take it beyond 2 GB go into a second one beside it.
            columns: the outputs to compute; by default all but targets and weights.
            model: an ONNX model or its path, whose inputs are named as the workflow's outputs.
                The graph then ends in that model, and has its outputs.
            require_valid: make the inputs `name__valid` required, for a client that cannot send
                optional ones, such as Java's.

        Raises:
            TypeError: the graph has a step for which ONNX has no form, such as a function.
        """
        from merlin.loader.export.exporting import export

        wanted = None if columns is None else tuple(each_name(columns))
        export(self._fitted().server, path, wanted, model, require_valid)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        operators: Iterable[type[Operator]] = (),
        tables: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read a saved workflow. Nothing is unpickled or imported.

        Args:
            path: the folder that `save` wrote, in this release or an earlier one.
            operators: the classes of your own operators that it has.
            tables: new side tables, by the `name` of their `JoinExternal`. Each needs the saved
                table's columns, and is read with their types. All that was learned stays.
        """
        fit = saving.load(path, operators, FreshTables(tables))
        workflow = cls(fit.graph)
        workflow._fit = fit
        return workflow

    def __repr__(self) -> str:
        return f"Workflow, {'fitted' if self._fit else 'not fitted'}:\n{self._graph!r}"

    @property
    def _needs_fit(self) -> bool:
        return bool(learning_nodes(self._graph))

    def _fitted(self) -> Fit:
        if self._fit is None:
            names = each_name(name_of(node.operator) for node in learning_nodes(self._graph))
            reason = f"{', '.join(names)} can learn" if names else "it knows the columns' types"
            raise ValueError(
                f"The workflow has not been fitted. Call fit(dataset), so that {reason}."
            )
        return self._fit

    def _coding(self, name: str) -> Coding:
        by_column: dict[str, list[Coding]] = {}
        by_shared: dict[str, list[Coding]] = {}
        for node, applied in self._fitted().bound.nodes.items():
            if isinstance(applied.operator, Categorify):
                for column, coding in applied.operator.codings(applied.selector).items():
                    by_column.setdefault(column, []).append(coding)
                    if node.operator.shared:
                        by_shared[node.operator.shared] = [coding]
        known = by_column | by_shared
        if name not in known:
            raise ValueError(f"There is no vocabulary {name!r}, only {list(known)}.")
        if len(known[name]) > 1:
            raise ValueError(
                f"Several operators encode a column {name!r}. Name their vocabularies with shared=."
            )
        return known[name][0]


def loader_transforms(transforms: Any) -> Any:
    """What a loader keeps of its `transforms`: of a workflow, the fit that it has now."""
    first, *after = (
        transforms if isinstance(transforms, list | tuple) and transforms else [transforms]
    )
    if any(isinstance(each, Workflow) for each in after):
        raise TypeError("A workflow reads the data set's own columns, so it comes first in a list.")
    if not isinstance(first, Workflow):
        return compat.adopt_transforms(transforms)
    if not (first._fit or first._needs_fit or after):
        return first._graph
    return FittedTransforms(first._fitted(), compat.adopt_transforms(after))


def _as_dataset(data: Any) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset(data)
