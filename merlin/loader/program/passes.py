"""Functions from a program to a program, and what they need to know of its values."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from merlin.loader.program.values import Program, Step, Value
from merlin.loader.schema.schema import rider_names


def prune(
    program: Program,
    outputs: Mapping[str, Value],
    extras: Iterable[str] = (),
    keep: Callable[[Step], bool] | None = None,
) -> Program:
    """Only the inputs and steps that `outputs` and `extras` need, and those that it must `keep`."""
    named = {name: program.extras[name] for name in extras}
    places = {at for at, step in enumerate(program.steps) if keep(step)} if keep else set()
    waiting = [*outputs.values(), *named.values()]
    waiting += [value for place in places for value in program.steps[place].awaited]
    read = set()
    while waiting:
        if (place := program.makers.get(value := waiting.pop())) is None:
            read.add(value.key)
        elif place not in places:
            places.add(place)
            waiting += program.steps[place].awaited
    inputs = {name: value for name, value in program.inputs.items() if value.key in read}
    return Program(inputs, tuple(program.steps[at] for at in sorted(places)), outputs, named)


def substitute(program: Program, others: Mapping[Value, Value]) -> Program:
    """With `others` in place of some values wherever they are read, described as those were."""

    def new(value: Value) -> Value:
        found = value
        while (other := others.get(found, found)) != found:
            found = other
        return found.described_as(value.schema)

    def moved(step: Step) -> Step:
        if not any(value in others for value in step.awaited):
            return step
        reads, optional, after = (
            tuple(map(new, v)) for v in (step.reads, step.optional, step.after)
        )
        return replace(step, reads=reads, optional=optional, after=after)

    outputs = {name: new(value) for name, value in program.outputs.items()}
    return replace(program, steps=tuple(map(moved, program.steps)), outputs=outputs)


def then(first: Program, second: Program) -> Program:
    """`second`, on the outputs of `first`."""
    rest = substitute(second, {value: first.outputs[name] for name, value in second.inputs.items()})
    extras = {**first.extras, **rest.extras}
    return Program(first.inputs, first.steps + rest.steps, rest.outputs, extras)


def split(
    program: Program, early: Set[str], can_move: Callable[[Step], bool]
) -> tuple[Program, Program]:
    """The steps that `can_move` and need only the `early` inputs, and the rest.

    The second program's inputs are the other inputs, and the outputs of the first.
    """
    given = {name: value for name, value in program.inputs.items() if name in early}
    known = set(given.values())
    moved, staying = list[Step](), list[Step]()
    for step in program.steps:
        if moves := known.issuperset(step.awaited) and can_move(step):
            known.update(step.makes)
        (moved if moves else staying).append(step)
    early_checks = tuple(each for each in program.null_checks if known.issuperset(each.reads))
    checks = tuple(each for each in program.null_checks if each not in early_checks)
    needed = [
        *(v for step in (*staying, *checks) for v in step.operands),
        *program.outputs.values(),
    ]
    inputs = {name: value for name, value in program.inputs.items() if name not in early}
    passed: dict[str, Value] = {}
    for value in dict.fromkeys(value for value in needed if value in known):
        name = value.name
        while name in inputs or name in passed:  # One column may be needed at several stages.
            name += "'"
        passed[name] = value
    first = Program(given, tuple(moved), passed, null_checks=early_checks)
    return first, replace(program, inputs=inputs | passed, steps=tuple(staying), null_checks=checks)


def sources(program: Program) -> dict[Value, frozenset[str]]:
    """The inputs that each value cannot do without."""
    found = {value: frozenset([name]) for name, value in program.inputs.items()}
    for step in program.steps:
        needs = [found.get(value, frozenset()) for value in step.reads]
        union = needs[0] if len(needs) == 1 else frozenset[str]().union(*needs)
        found |= dict.fromkeys(step.makes, union)
    return found


class Lack(NamedTuple):
    """Why a value cannot be computed."""

    absent: frozenset[str]  # The inputs that it needs and does not have.
    is_example: bool  # It needs a value that no step makes, since only training has it.
    is_spared: bool  # It lacks no feature, and is an example or is made of targets and weights.


def without(program: Program, absent: Set[str]) -> tuple[Program, dict[Value, Lack]]:
    """The steps that can be run without the `absent` inputs, and the values that are then lost."""
    riders, needs = set(rider_names(program.input_schema)), sources(program)
    lacks = {
        value: Lack(frozenset([name]), False, name in riders)
        for name, value in program.inputs.items()
        if name in absent
    }
    read = [v for step in program.steps for v in step.awaited]
    for value in [*read, *program.outputs.values(), *program.extras.values()]:
        if value not in needs:
            lacks[value] = Lack(frozenset(), True, True)

    def lack_of(reads: Iterable[Value]) -> Lack:
        causes = [lacks.get(v) or Lack(frozenset(), False, needs[v] <= riders) for v in reads]
        names = frozenset[str]().union(*(each.absent for each in causes))
        is_example = any(each.is_example for each in causes)
        is_spared = names <= riders and (is_example or all(each.is_spared for each in causes))
        return Lack(names, is_example, is_spared)

    steps = []
    for step in program.steps:
        if lost := {value for value in step.awaited if value in lacks}:
            remains = step.instruction.without(step, lost, {v for v in lost if lacks[v].is_spared})
            lacks |= {value: lack_of(reads) for value, reads in remains.lost.items()}
            steps += [remains.step] if remains.step else []
        else:
            steps.append(step)
    return replace(program, steps=tuple(steps)), lacks
