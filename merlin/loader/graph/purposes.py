"""A bound graph for serving, evaluation or fitting, which do without training's examples."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

from merlin.loader.graph.binder import Applied
from merlin.loader.graph.builtin import is_builtin, traits_of
from merlin.loader.graph.call import Call, lower_call
from merlin.loader.graph.node import BoundSelector
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.program import Emit, Label, Program, Step, Value
from merlin.loader.program.passes import substitute
from merlin.loader.program.values import schema_of

Purpose = Literal["training", "evaluation", "serving", "fitting"]


def program_for(program: Program, operators: Iterable[Applied], purpose: Purpose) -> Program:
    """The operators that are `training_only` pass their columns on, or run their stand-ins.

    What only they make is then made by no step: `without` finds all that is lost with it.
    """
    if purpose == "training":
        return program
    instead: dict[Label | None, list[Step]] = {}
    others: dict[Value, Value] = {}
    extras = dict(program.extras)
    for applied in operators:
        operator: Operator | None = applied.operator
        given = {name: _as_it_is(value, others) for name, value in applied.given.items()}
        is_retyped = any(
            _form(given[name]) != _form(value) for name, value in applied.given.items()
        )
        stays = purpose == "evaluation" and traits_of(operator).in_evaluation
        if applied.operator.training_only and not stays:
            operator = None if purpose == "fitting" else applied.operator.for_serving()
        elif not (is_retyped and is_builtin(applied.operator)):  # Its steps are for those types.
            continue
        made, emit = _lowered(operator, applied, given)
        instead[applied.label], passed = emit.steps, set(applied.given.values())
        changed = {name: value for name, value in applied.made.items() if value not in passed}
        others |= {value: made[name] for name, value in changed.items() if name in made}
        extras |= emit.extras
    steps: list[Step] = []
    for step in program.steps:
        steps += instead.get(step.label, [step])
        if step.label in instead:
            instead[step.label] = []
    return substitute(replace(program, steps=tuple(steps), extras=extras), others)


def _as_it_is(value: Value, others: Mapping[Value, Value]) -> Value:
    """An operator that is skipped may have changed the type, or the length of dense lists."""
    if (other := others.get(value)) is None:
        return value
    schema = value.schema.with_dtype(other.dtype)
    if schema.shape != other.schema.shape:
        sizes = other.schema.facts.fixed_sizes
        schema = replace(schema, shape=other.schema.shape).with_facts(fixed_sizes=sizes)
    return other.described_as(schema)


def _form(value: Value) -> tuple[object, object]:
    return value.dtype, value.schema.shape


def _lowered(
    operator: Operator | None, applied: Applied, given: Mapping[str, Value]
) -> tuple[Mapping[str, Value], Emit]:
    """The columns after `operator`, in the place of that which was `applied`, and its steps."""
    if operator is None:
        return given, Emit()
    selector = BoundSelector(applied.selector.names, schema_of(given), applied.selector.chosen)
    label = Label(name_of(operator), selector.names, operator)
    emit = Emit(applied.label if operator is applied.operator else label)
    with label.in_errors():
        if is_builtin(operator):
            return {**given, **operator.lower(selector, given, emit)}, emit
        made = lower_call(Call(operator, selector), given, schema_of(applied.made), emit)
    return {**given, **made}, emit
