"""A bound graph for serving or for fitting, which do without training's examples."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from merlin.loader.graph.binder import Applied
from merlin.loader.graph.builtin import is_builtin
from merlin.loader.graph.call import Call, lower_call
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.program import Emit, Label, Program, Step, Value
from merlin.loader.program.passes import substitute
from merlin.loader.program.values import schema_of

Purpose = Literal["training", "serving", "fitting"]


def program_for(program: Program, operators: Iterable[Applied], purpose: Purpose) -> Program:
    """The operators that are `training_only` pass their columns on, or run their stand-ins.

    What only they make is then made by no step: `without` finds all that is lost with it.
    """
    skipped = [each for each in operators if each.operator.training_only]
    if purpose == "training" or not skipped:
        return program
    instead: dict[Label | None, list[Step]] = {}
    others: dict[Value, Value] = {}
    for applied in skipped:
        stand_in = applied.operator.for_serving() if purpose == "serving" else None
        instead[applied.label], columns = _lowered(stand_in, applied)
        given = set(applied.given.values())
        changed = {name: value for name, value in applied.made.items() if value not in given}
        others |= {value: columns[name] for name, value in changed.items() if name in columns}
    steps: list[Step] = []
    for step in program.steps:
        steps += instead.get(step.label, [step])
        if step.label in instead:
            instead[step.label] = []
    return substitute(replace(program, steps=tuple(steps)), others)


def _lowered(operator: Operator | None, applied: Applied) -> tuple[list[Step], dict[str, Value]]:
    selector, given = applied.selector, applied.given
    if operator is None:
        return [], dict(given)
    emit = Emit(Label(name_of(operator), selector.names, operator))
    if is_builtin(operator):
        made = operator.lower(selector, given, emit)
    else:
        made = lower_call(Call(operator, selector), given, schema_of(applied.made), emit)
    return emit.steps, {**given, **made}
