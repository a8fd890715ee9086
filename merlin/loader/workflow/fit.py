"""The result of fitting, which never changes: loaders, requests and files all use one."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from merlin.loader.arrays.deferred import resolved
from merlin.loader.columns import Batch
from merlin.loader.columns.leaves import map_arrays
from merlin.loader.graph.binder import Bindings, Sampler
from merlin.loader.graph.narrowing import Lineage, Purpose
from merlin.loader.graph.node import Apply, Node
from merlin.loader.graph.nulls import run_request, with_request_checks
from merlin.loader.graph.program import Program
from merlin.loader.graph.samples import samplers, typed_schema
from merlin.loader.io.dataset import Dataset, contents_of
from merlin.loader.schema import Schema, Tags
from merlin.loader.schema.schema import UnknownColumnError, rider_names
from merlin.loader.workflow.folds import check_folds, require_folds
from merlin.loader.workflow.inputs import Input, read_as
from merlin.loader.workflow.learn import Lesson, blank_batch, learn
from merlin.loader.workflow.ledger import Ledger
from merlin.loader.workflow.request import Request
from merlin.loader.workflow.riders import with_riders

_MOST_PLANS = 256


class _RequestPlan(NamedTuple):
    program: Program
    inputs: list[Input]
    defers: bool


@dataclass(frozen=True, eq=False)
class Fit:
    graph: Node
    schema: Schema  # That of the whole data set, since a graph can name columns that it drops.
    inputs: Mapping[str, Input]
    lessons: Mapping[Apply, Lesson]
    tried: Mapping[Apply, Schema]  # The schemas of users' operators that declare none.
    program: Program
    counted: Ledger
    # Threads that miss together each make a plan, and either will do.
    _plans: dict[object, _RequestPlan] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, graph: Node, dataset: Dataset, client: Any = None) -> Self:
        schema = typed_schema(dataset, Schema(dataset.schema))
        sources = samplers(dataset, schema)
        lessons = learn(graph, schema, dataset, sources, client, {}, {})
        bindings = Bindings({node: lesson.operator for node, lesson in lessons.items()})
        program = Program.bind(graph, schema, *sources, bindings)
        inputs = {each.name: Input.of(dataset, each) for each in program.input_schema}
        counted = Ledger()
        if _updates(lessons):
            counted, _ = counted.add(contents_of(dataset), client)
        return cls(graph, schema, inputs, lessons, bindings.schemas, program, counted)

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
        program = Program.bind(graph, schema, blanks, blanks, bindings)
        return cls(graph, schema, inputs, lessons, bindings.schemas, program, counted)

    def updated(self, dataset: Dataset, client: Any) -> Self:
        """`dataset` need have only the columns that are learned from."""
        check_folds(self.program, self.lessons)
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

    def serve(self, data: Any, columns: tuple[str, ...] | None, purpose: Purpose) -> Batch:
        request = Request(data, self._candidates(columns, purpose))
        plan = self._plan(columns, purpose, tuple(request.values))
        batch = run_request(plan.program, request.batch(plan.inputs))
        if not plan.defers:
            return batch
        return batch.with_columns({name: map_arrays(c, resolved) for name, c in batch.items()})

    def program_for(
        self,
        dataset: Dataset,
        schema: Schema,
        columns: tuple[str, ...] | None = None,
        purpose: Purpose = "training",
    ) -> tuple[Program, Dataset]:
        """The program for `schema`'s columns of `dataset`, and the data set to read them from."""
        program, absent = self.program, self.inputs.keys() - set(schema.column_names)
        if absent or columns is not None or purpose != "training":
            program = self._narrowed(columns, purpose, absent, "data set")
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}}

    def _refuse_codes(self, schema: Schema) -> None:
        for column in schema:
            fitted = self.inputs.get(column.name)
            if fitted and column.facts.is_coded and not self.schema[column.name].facts.is_coded:
                raise ValueError(
                    f"Column {column.name!r} holds the codes of Categorify, but the workflow was "
                    "fitted on raw ids. Give it the raw data, or load what it has transformed "
                    "without transforms=."
                )

    def _candidates(self, columns: tuple[str, ...] | None, purpose: Purpose) -> list[Input]:
        return self._plan(columns, purpose, None).inputs

    def _plan(
        self, columns: tuple[str, ...] | None, purpose: Purpose, present: tuple[str, ...] | None
    ) -> _RequestPlan:
        if (plan := self._plans.get(key := (columns, purpose, present))) is None:
            absent = set() if present is None else self.inputs.keys() - set(present)
            program = self._narrowed(columns, purpose, absent, "request")
            if purpose == "training":
                require_folds(program, "request")
            inputs = [self.inputs[name] for name in program.input_schema.column_names]
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _RequestPlan(
                with_request_checks(program), inputs, program.defers
            )
        return plan

    def _narrowed(
        self, columns: tuple[str, ...] | None, purpose: Purpose, absent: Set[str], what: str
    ) -> Program:
        """For `columns`, or else for all that does not need what only training has."""
        lineage, schema = Lineage(self.program, purpose, absent), self.program.output_schema
        steps = self.program.outputs | lineage.extras
        outputs, extras, lacking = {}, [], set[str]()
        for name in steps if columns is None else columns:
            if name not in steps:
                raise UnknownColumnError(name, schema.column_names)
            origin = lineage.origin(name, steps[name])
            if origin.step is None:
                is_target = name in schema and Tags.TARGET in schema[name].tags
                if columns is None and (is_target or lineage.may_lack(origin)):
                    continue
                if origin.is_example and not origin.inputs & absent:
                    raise ValueError(f"Column {name!r} is made only with training=True.")
                lacking |= origin.inputs & absent
            elif name in lineage.extras:
                extras.append(name)
            else:
                outputs[name] = steps[name]
        if lacking:
            raise ValueError(
                f"The {what} lacks the columns {[n for n in self.inputs if n in lacking]}, which "
                "the workflow needs. Add them, with None for a value that is missing, or ask "
                "transform for other outputs with columns=."
            )
        return lineage.narrowed(outputs, schema, extras)


def _updates(lessons: Mapping[Apply, Lesson]) -> bool:
    return any(node.operator.updates for node in lessons)


def _blanks(schema: Schema) -> Sampler:
    return lambda names: [blank_batch(schema.select_by_name(names))]
