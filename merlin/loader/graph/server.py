"""Answers requests with a bound graph. A workflow and `node.transform` both do it here."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from merlin.loader.arrays.deferred import resolved
from merlin.loader.columns import Batch
from merlin.loader.columns.leaves import map_arrays
from merlin.loader.graph.binder import Applied, Bound
from merlin.loader.graph.builtin import traits_of
from merlin.loader.graph.call import is_opaque
from merlin.loader.graph.purposes import Purpose, program_for
from merlin.loader.graph.repeating import Split, worth_sparing
from merlin.loader.program import Program, Value
from merlin.loader.program.passes import Lack, prune, without
from merlin.loader.request import Input, Request
from merlin.loader.schema import Tags
from merlin.loader.schema.schema import UnknownColumnError

_MOST_PLANS = 256

Wanted = tuple[str, ...] | None
Key = TypeVar("Key")
Kept = TypeVar("Kept")


class _Plan(NamedTuple):
    program: Program
    inputs: list[Input]
    defers: bool
    splits: dict[frozenset[str], Split]  # By the columns that are single rows.


@dataclass(frozen=True, eq=False)
class Server:
    """`check_examples` is shown each program that is about to make training examples."""

    program: Program
    operators: Sequence[Applied]  # Without their nodes, so that a cache by node can let go.
    inputs: Mapping[str, Input]
    check_examples: Callable[[Program], None] | None = None
    # Threads that miss together each make a plan, and either will do.
    _plans: dict[object, _Plan] = field(default_factory=dict, init=False)

    def serve(self, data: Any, columns: Wanted, purpose: Purpose) -> Batch:
        request = Request(data, self._plan(columns, purpose, None).inputs)
        plan = self._plan(columns, purpose, tuple(request.values))
        rows = request.rows(plan.inputs)
        if (split := plan.splits.get(singles := worth_sparing(rows))) is None:
            split = _kept(plan.splits, singles, Split.of(plan.program, singles))
        batch = split.run(rows, data.randomness if isinstance(data, Batch) else None)
        if not plan.defers:
            return batch
        return batch.with_columns({name: map_arrays(c, resolved) for name, c in batch.items()})

    def narrowed(self, columns: Wanted, purpose: Purpose, absent: Set[str], what: str) -> Program:
        """For `columns`, or else for all that does not need what only training has."""
        whole = program_for(self.program, self.operators, purpose)
        program, lacks = without(whole, absent)
        if purpose == "evaluation":
            _check_evaluated(whole, lacks)
        values = {**program.outputs, **program.extras}
        outputs, extras, lacking = {}, [], set[str]()
        for name in values if columns is None else columns:
            if name not in values:
                raise UnknownColumnError(name, program.outputs)
            if lack := lacks.get(value := values[name]):
                if columns is None and (lack.is_spared or Tags.TARGET in value.schema.tags):
                    continue
                if not lack.absent:
                    raise ValueError(f"Column {name!r} is made only with training=True.")
                lacking |= lack.absent
            elif name in program.extras:
                extras.append(name)
            else:
                outputs[name] = value
        if lacking:
            raise lack_of([name for name in self.inputs if name in lacking], what)
        return prune(program, outputs, extras, is_opaque if columns is None else None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}}

    def _plan(self, columns: Wanted, purpose: Purpose, present: tuple[str, ...] | None) -> _Plan:
        if (plan := self._plans.get(key := (columns, purpose, present))) is None:
            absent = set() if present is None else self.inputs.keys() - set(present)
            program = self.narrowed(columns, purpose, absent, "request")
            if purpose == "training" and self.check_examples:
                self.check_examples(program)
            inputs = [self.inputs[name] for name in program.input_schema.column_names]
            plan = _kept(self._plans, key, _Plan(program, inputs, program.defers, {}))
        return plan


def loader_program(bound: Bound, purpose: Purpose) -> Program:
    """For a data set that has every input."""
    if purpose == "training":
        return bound.program
    server = Server(bound.program, list(bound.nodes.values()), {})
    return server.narrowed(None, purpose, set(), "data set")


def _check_evaluated(program: Program, lacks: Mapping[Value, Lack]) -> None:
    """What is meant for evaluation must not vanish with the examples that it reads."""
    for step in program.steps:
        if not (step.label and traits_of(step.label.operator).in_evaluation):
            continue
        if (lack := lacks.get(step.makes[0])) and lack.is_example:
            names = [value.name for value in step.reads if value in lacks]
            raise ValueError(
                f"{step.makes[0].name!r} depends on {names}, which only training makes. For "
                f"training=False, give {step.label.name} the lists that they are made from."
            )


def lack_of(names: list[str], what: str) -> ValueError:
    return ValueError(
        f"The {what} lacks the columns {names}, which the graph needs. Add them, with None for a "
        "value that is missing, or ask a workflow's transform for other outputs with columns=."
    )


def _kept(cache: dict[Key, Kept], key: Key, value: Kept) -> Kept:
    """Requests choose the keys, so there is a bound."""
    if len(cache) >= _MOST_PLANS:
        cache.clear()
    cache[key] = value
    return value
