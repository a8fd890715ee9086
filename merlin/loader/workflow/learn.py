"""Fits a graph's learning operators, with one pass over the data for each level of them.

What a column is made from is known only once the graph is bound, and it can be bound only with
fitted operators. So stand-ins take their places, and an operator is ready to learn when no
stand-in lies on the way to its columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.fields import Field
from merlin.loader.columns import Batch
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.dataset.to_column import empty_column
from merlin.loader.graph.binder import Binder, Bindings, Sampler
from merlin.loader.graph.builtin import is_builtin
from merlin.loader.graph.learning import LearningOperator, needs_fit
from merlin.loader.graph.narrowing import Lineage, dependencies_of, lineage_of
from merlin.loader.graph.node import Apply, BoundSelector, ColumnSelector, Node, all_nodes
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.graph.program import Program
from merlin.loader.graph.steps import OperatorStep
from merlin.loader.graph.summaries import Learner, summarize
from merlin.loader.schema import Schema
from merlin.loader.sources.specs import ColumnSpec


@dataclass(frozen=True)
class Lesson:
    """What one node's operator has learned, and the operator that runs in its place."""

    learned: Any
    operator: Operator


class _NotFittedYet(Exception):
    """A user's operator has no stand-in, so nothing after it can be bound."""


@dataclass
class _StandIns(Bindings):
    earlier: Mapping[Apply, Lesson] = field(default_factory=dict)
    waiting: dict[Apply, OperatorStep] = field(default_factory=dict)
    used: dict[Apply, Operator] = field(default_factory=dict)

    def operator_for(self, node: Apply, step: OperatorStep) -> Operator:
        operator = step.operator
        if node in self.operators or not needs_fit(operator):
            return super().operator_for(node, step)
        assert isinstance(operator, LearningOperator)
        self.waiting.setdefault(node, step)
        if node in self.earlier:
            return self.used.setdefault(node, self.earlier[node].operator)
        if not is_builtin(operator):
            raise _NotFittedYet
        selector = _selector(step, operator.learns_from(step.selector), step.selector.schema)
        nothing = operator.summarize(selector, blank_batch(selector.schema))
        return self.used.setdefault(node, operator.fitted(operator.finish(nothing)))


def learning_nodes(graph: Node) -> list[Apply]:
    return [n for n in all_nodes(graph) if isinstance(n, Apply) and needs_fit(n.operator)]


def learn(
    graph: Node,
    schema: Schema,
    dataset: Dataset,
    samplers: tuple[Sampler, Sampler],
    client: Any,
    earlier: Mapping[Apply, Lesson],
    tried: Mapping[Apply, Schema],
) -> dict[Apply, Lesson]:
    """A lesson for each learning node. The `earlier` ones are updated, or else kept.

    With those, the graph has been `tried` and needs no samples.
    """
    lessons = {node: lesson for node, lesson in earlier.items() if not node.operator.updates}
    for level in count(1):
        if len(lessons) == len(learning_nodes(graph)):
            break
        operators = {node: lesson.operator for node, lesson in lessons.items()}
        bindings = _StandIns(operators, dict(tried), bool(earlier), earlier)
        ready = _ready(graph, schema, Binder(schema, *samplers, bindings, graph), bindings)
        names = {name for each in ready.values() for name in each.program.input_schema.column_names}
        if absent := sorted(names - set(dataset.schema.column_names)):
            raise ValueError(f"The data set lacks the columns {absent}, which fitting needs.")
        reader = contents_of(dataset).reader(Schema(each for each in schema if each.name in names))
        label = "Fitting" if level == 1 else f"Fitting, pass {level}"
        summaries = summarize(reader, list(ready.values()), label, client)
        for node, learner in ready.items():
            with learner.named_in_errors():
                lessons[node] = _lesson(learner.operator, summaries.pop(0), earlier.get(node))
                _check_coverage(bindings.waiting[node], lessons[node].operator)
    return lessons


def blank_batch(schema: Schema) -> Batch:
    specs = [ColumnSpec.of(each, Field(pa.null(), each.shape)) for each in schema]
    return Batch.unchecked({spec.name: empty_column(spec) for spec in specs}, 0)


def _ready(
    graph: Node, schema: Schema, binder: Binder, bindings: _StandIns
) -> dict[Apply, Learner]:
    nodes = all_nodes(graph)
    # The graph's inputs come first, so that a wrong name is found before any pass.
    inputs = [each for node in nodes for each in node.parents() if isinstance(each, ColumnSelector)]
    for node in [*inputs, *(node for node in nodes if node.parents())]:
        try:
            binder.bind(node)
        except Exception:
            if not bindings.waiting:
                raise  # Otherwise a stand-in may be the cause. If not, a later level raises it.
    lineage = Lineage(Program(schema, Schema(), tuple(binder.steps), {}), "fitting")
    stand_ins, ready = set(map(id, bindings.used.values())), {}
    for node, step in bindings.waiting.items():
        learner = _learner(step, lineage)
        steps = [each for each in learner.program.steps if isinstance(each, OperatorStep)]
        if not any(id(each.operator) in stand_ins for each in steps):
            ready[node] = learner
    return ready


def _learner(step: OperatorStep, lineage: Lineage) -> Learner:
    operator = step.operator
    assert isinstance(operator, LearningOperator)
    try:
        names = operator.learns_from(step.selector)
        step.selector.schema.select_by_name(names)
    except Exception as error:
        error.add_note(f"In operator {step.name}, on columns {step.selector.names}.")
        raise
    sources = {name: step.inputs[name] for name in [*names, *dependencies_of(step)]}
    real = {name: at for name, at in sources.items() if lineage.origin(name, at).step is not None}
    if names and not real.keys() & set(names):
        raise _only_examples(operator, names)
    program = lineage.narrowed(real, step.selector.schema)
    kept = [name for name in names if name in real]
    return Learner(operator, _selector(step, kept, program.output_schema), program)


def _selector(step: OperatorStep, names: list[str], schema: Schema) -> BoundSelector:
    others = [name for name in dependencies_of(step) if name in schema]
    return BoundSelector(names, schema.select_by_name([*names, *others]), is_partial=True)


def _lesson(operator: LearningOperator, summary: Any, earlier: Lesson | None) -> Lesson:
    learned = operator.update(earlier.learned, summary) if earlier else operator.finish(summary)
    if learned is None:
        raise TypeError(f"{name_of(operator)} learned None. Its methods must return their results.")
    return Lesson(learned, operator.fitted(learned))


def _check_coverage(step: OperatorStep, fitted: Operator) -> None:
    """An operator that learns by column would pass over one that fitting never sees."""
    before, after = (lineage_of(each, step.selector) for each in (step.operator, fitted))
    if before is not None and after is not None and (lost := [n for n in before if n not in after]):
        raise _only_examples(step.operator, lost)


def _only_examples(operator: Operator, names: list[str]) -> ValueError:
    return ValueError(
        f"{name_of(operator)} has nothing to learn {names} from, since fitting skips the operators "
        "that make training examples. Put it before them, or give Categorify shared=."
    )
