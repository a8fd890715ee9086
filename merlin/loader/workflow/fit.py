"""The result of fitting, which never changes: loaders, requests and files all use one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.graph.binder import Bindings, Bound, bind
from merlin.loader.graph.node import Apply, Node
from merlin.loader.graph.purposes import Purpose
from merlin.loader.graph.samples import samplers, typed_schema
from merlin.loader.graph.server import Server
from merlin.loader.graph.trial import Sampler
from merlin.loader.program import Program
from merlin.loader.request import Input
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import rider_names
from merlin.loader.workflow.folds import check_folds, require_folds
from merlin.loader.workflow.inputs import inputs_of, read_as
from merlin.loader.workflow.learn import Lesson, blank_batch, learn
from merlin.loader.workflow.ledger import Ledger
from merlin.loader.workflow.riders import with_riders


@dataclass(frozen=True, eq=False)
class Fit:
    graph: Node
    schema: Schema  # That of the whole data set, since a graph can name columns that it drops.
    inputs: Mapping[str, Input]
    lessons: Mapping[Apply, Lesson]
    tried: Mapping[Apply, Schema]  # The schemas of users' operators that declare none.
    bound: Bound
    counted: Ledger

    @classmethod
    def of(cls, graph: Node, dataset: Dataset, client: Any = None) -> Self:
        schema = typed_schema(dataset, Schema(dataset.schema))
        sources = samplers(dataset, schema)
        lessons = learn(graph, schema, dataset, sources, client, {}, {})
        bindings = Bindings({node: lesson.operator for node, lesson in lessons.items()})
        bound = bind(graph, schema, *sources, bindings)
        inputs = inputs_of(dataset, bound.program.input_schema)
        counted = Ledger()
        if _updates(lessons):
            counted, _ = counted.add(contents_of(dataset), client)
        return cls(graph, schema, inputs, lessons, bindings.schemas, bound, counted)

    @classmethod
    def restored(
        cls,
        graph: Node,
        schema: Schema,
        inputs: Mapping[str, Input],
        lessons: Mapping[Apply, Lesson],
        tried: Mapping[Apply, Schema],
        counted: Ledger,
    ) -> Self:
        """Bound without any rows."""
        operators = {node: lesson.operator for node, lesson in lessons.items()}
        bindings, blanks = Bindings(operators, dict(tried), is_complete=True), _blanks(schema)
        bound = bind(graph, schema, blanks, blanks, bindings)
        return cls(graph, schema, inputs, lessons, bindings.schemas, bound, counted)

    def updated(self, dataset: Dataset, client: Any) -> Self:
        """`dataset` need have only the columns that are learned from."""
        check_folds(self.bound, self.lessons)
        graph, schema, blanks = self.graph, self.schema, _blanks(self.schema)
        self._refuse_codes(dataset.schema)
        if not _updates(self.lessons):
            return self
        contents = contents_of(dataset)
        counted, new = self.counted.add(contents, client)
        if not new.group_rows:
            return self
        dataset = read_as(self.inputs.values(), Dataset(contents.with_rows(new)))
        lessons = learn(graph, schema, dataset, (blanks, blanks), client, self.lessons, self.tried)
        return self.restored(graph, schema, self.inputs, lessons, self.tried, counted)

    @cached_property
    def server(self) -> Server:
        (program, nodes), check = self.bound, partial(require_folds, what="request")
        return Server(program, list(nodes.values()), self.inputs, check)

    def program_for(
        self,
        dataset: Dataset,
        schema: Schema,
        columns: tuple[str, ...] | None = None,
        purpose: Purpose = "training",
    ) -> tuple[Program, Dataset]:
        """The program for `schema`'s columns of `dataset`, and the data set to read them from."""
        program, absent = self.bound.program, self.inputs.keys() - set(schema.column_names)
        if absent or columns is not None or purpose != "training":
            program = self.server.narrowed(columns, purpose, absent, "data set")
            require_folds(program, "data set")
        self._refuse_codes(schema.select_by_name(program.input_schema.column_names))
        dataset = dataset.repartition()  # A copy.
        dataset.schema = schema
        read = (self.inputs[name] for name in program.input_schema.column_names)
        dataset = read_as(read, dataset)
        riders, known = [] if columns is not None else rider_names(schema), rider_names(self.schema)
        new = [name for name in riders if name not in known]
        extra = typed_schema(dataset, schema.select_by_name(new))
        return with_riders(self.graph, program, extra), dataset

    def _refuse_codes(self, schema: Schema) -> None:
        for column in schema:
            fitted = self.inputs.get(column.name)
            if fitted and column.facts.is_coded and not self.schema[column.name].facts.is_coded:
                raise ValueError(
                    f"Column {column.name!r} holds the codes of Categorify, but the workflow was "
                    "fitted on raw ids. Give it the raw data, or load what it has transformed "
                    "without transforms=."
                )


def _updates(lessons: Mapping[Apply, Lesson]) -> bool:
    return any(node.operator.updates for node in lessons)


def _blanks(schema: Schema) -> Sampler:
    return lambda names: [blank_batch(schema.select_by_name(names))]
