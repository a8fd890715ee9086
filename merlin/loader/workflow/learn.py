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
from merlin.loader.graph.binder import Applied, Binder, Bindings, Bound
from merlin.loader.graph.builtin import is_builtin
from merlin.loader.graph.learning import LearningOperator, needs_fit
from merlin.loader.graph.node import (
    Apply,
    BoundSelector,
    ColumnSelector,
    Node,
    all_nodes,
    as_selector,
)
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.graph.purposes import program_for
from merlin.loader.graph.summaries import Learner, summarize
from merlin.loader.graph.trial import Sampler
from merlin.loader.program import Program, Value
from merlin.loader.program.passes import prune, without
from merlin.loader.program.runner import Runner
from merlin.loader.program.values import schema_of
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
    waiting: dict[Apply, Applied] = field(default_factory=dict)

    def operator_for(self, node: Apply, applied: Applied) -> Operator:
        operator, selector = applied.operator, applied.selector
        if node in self.operators or not needs_fit(operator):
            return super().operator_for(node, applied)
        assert isinstance(operator, LearningOperator)
        self.waiting.setdefault(node, applied)
        if node in self.earlier:
            return self.earlier[node].operator
        if not is_builtin(applied.operator):
            raise _NotFittedYet
        selector = _selector(applied, operator.learns_from(selector), selector.schema)
        nothing = operator.summarize(selector, blank_batch(selector.schema))
        return operator.fitted(operator.finish(nothing))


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
        ready, bound = _ready(graph, Binder(graph, schema, *samplers, bindings), bindings)
        names = {name for each in ready.values() for name in each.runner.program.inputs}
        if absent := sorted(names - set(dataset.schema.column_names)):
            raise ValueError(f"The data set lacks the columns {absent}, which fitting needs.")
        reader = contents_of(dataset).reader(Schema(each for each in schema if each.name in names))
        label = "Fitting" if level == 1 else f"Fitting, pass {level}"
        summaries = summarize(reader, list(ready.values()), label, client)
        for node, learner in ready.items():
            with learner.named_in_errors():
                lessons[node] = _lesson(learner.operator, summaries.pop(0), earlier.get(node))
                if node in bound.nodes:
                    _check_coverage(learner, bound.nodes[node], lessons[node].operator)
    return lessons


def blank_batch(schema: Schema) -> Batch:
    specs = [ColumnSpec.of(each, Field(pa.null(), each.shape)) for each in schema]
    return Batch.unchecked({spec.name: empty_column(spec) for spec in specs}, 0)


def _ready(graph: Node, binder: Binder, bindings: _StandIns) -> tuple[dict[Apply, Learner], Bound]:
    nodes = all_nodes(graph)
    # The graph's inputs come first, so that a wrong name is found before any pass.
    inputs = [each for node in nodes for each in node.parents() if isinstance(each, ColumnSelector)]
    for node in [*inputs, *(node for node in nodes if node.parents())]:
        try:
            binder.bind(node)
        except Exception:
            if not bindings.waiting:
                raise  # Otherwise a stand-in may be the cause. If not, a later level raises it.
    waiting = bindings.waiting
    given = {f"{id(node)} {name}": v for node in waiting for name, v in waiting[node].given.items()}
    bound = binder.bound(given)
    program, lacks = without(program_for(bound.program, bound.nodes.values(), "fitting"), set())
    stand_ins, ready = {bound.nodes[node].label for node in waiting if node in bound.nodes}, {}
    for node, applied in waiting.items():
        values = {name: program.outputs[f"{id(node)} {name}"] for name in applied.given}
        learner = _learner(applied, program, {n: v for n, v in values.items() if v not in lacks})
        if stand_ins.isdisjoint(step.label for step in learner.runner.program.steps):
            ready[node] = learner
    return ready, bound


def _learner(applied: Applied, program: Program, real: Mapping[str, Value]) -> Learner:
    """`real` has those of its columns that are no training examples."""
    operator = applied.operator
    assert isinstance(operator, LearningOperator)
    with applied.label.in_errors():
        names = operator.learns_from(applied.selector)
        applied.selector.schema.select_by_name(names)
    if not (kept := [name for name in names if name in real]) and names:
        raise _only_examples(operator, names)
    selector = _selector(applied, kept, schema_of(real))
    outputs = {name: real[name] for name in selector.schema.column_names}
    return Learner(operator, selector, Runner(prune(program, outputs)))


def _selector(applied: Applied, names: list[str], schema: Schema) -> BoundSelector:
    needs = as_selector(applied.operator.dependencies or []).resolve(applied.selector.schema)
    return BoundSelector(names, schema.select_by_name([*names, *filter(schema.get, needs)]))


def _lesson(operator: LearningOperator, summary: Any, earlier: Lesson | None) -> Lesson:
    learned = operator.update(earlier.learned, summary) if earlier else operator.finish(summary)
    if learned is None:
        raise TypeError(f"{name_of(operator)} learned None. Its methods must return their results.")
    return Lesson(learned, operator.fitted(learned))


def _check_coverage(learner: Learner, stand_in: Applied, fitted: Operator) -> None:
    """An operator that learns by column would pass over one that fitting never sees."""
    selector, given = stand_in.selector, stand_in.given
    if is_builtin(fitted) and learner.operator.learns_from(selector) != learner.selector.names:
        changed = fitted.changed(selector, given)
        if lost := [n for n, v in stand_in.made.items() if v != given.get(n) and n not in changed]:
            raise _only_examples(learner.operator, lost)


def _only_examples(operator: Operator, names: list[str]) -> ValueError:
    return ValueError(
        f"{name_of(operator)} has nothing to learn {names} from, since fitting skips the operators "
        "that make training examples. Put it before them, or give Categorify shared=."
    )
