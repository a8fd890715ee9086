"""Runs a whole program on batches, as quickly as it can be done."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, owned
from merlin.loader.kernels.pad import Pad
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.program.fusion import Fused, fuse
from merlin.loader.program.nulls import NullsError
from merlin.loader.program.values import Program, Step


class Runner:
    """Many threads may use it at once. A copy or a pickle has only the program."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.program,)

    @cached_property
    def pads(self) -> dict[str, Pad]:
        """The input lists that nothing reads but a step that pads them."""
        return {name: pad for name, (_, pad) in self._padding.items()}

    def run(
        self,
        batch: Batch,
        record: Callable[[str, float], None] | None = None,
        parts: Sequence[Batch] = (),
        on_nulls: Callable[[str], None] | None = None,
        padded: Iterable[str] = (),
    ) -> Batch:
        """Transform `batch`, and `record` each operator's name and seconds.

        For `parts`, see `Evaluation`. `on_nulls` gets the message of each null check that fails,
        which is otherwise an error. `padded` are those of `pads` that a window was asked to pad.
        """
        program, given = self.program, batch.by_name
        columns = {value.key: given[name] for name, value in program.inputs.items()}
        evaluation, done = Evaluation(batch.with_columns({}), columns, parts), set()
        for name in padded:
            if given[name].offsets is None:  # It leaves lists that have nulls as they are.
                step, _ = self._padding[name]
                evaluation.assign(step.makes, [given[name]])
                done.add(step)
        seconds: dict[str, float] = {}
        for step, names in self._steps:
            started = time.perf_counter()
            if step not in done:
                evaluation.run(step)
            taken = time.perf_counter() - started
            for name in names if record else ():
                seconds[name] = seconds.get(name, 0) + taken / len(names)
        if record:
            for name, total in seconds.items():
                record(name, total)
        for check in program.null_checks:
            try:
                evaluation.run(check)
            except NullsError as error:
                if on_nulls is None:
                    raise ValueError(*error.args) from None
                on_nulls(*error.args)
        result = evaluation.batch(program.outputs)
        if self._may_share:
            result = result.with_columns(_separated(result.by_name))
        if clashes := [n for one in (result, *parts) for n in one.extras if n in program.outputs]:
            raise ValueError(f"{clashes[0]!r} names both a column and an extra. Rename one.")
        return result

    @cached_property
    def _steps(self) -> list[tuple[Step, list[str]]]:
        """Each with the operators that share its time."""
        return [(step, _operators(step)) for step in fuse(self.program).steps]

    @cached_property
    def _padding(self) -> dict[str, tuple[Step, Pad]]:
        program = self.program
        names = {value: name for name, value in program.inputs.items()}
        reads = Counter(value for step in program.steps for value in step.operands)
        reads.update(program.outputs.values())
        return {
            names[step.reads[0]]: (step, pad)
            for step in program.steps
            if (pad := step.instruction.window_pad(step))
            if step.reads[0] in names and reads[step.reads[0]] == 1
        }

    @cached_property
    def _may_share(self) -> bool:
        outputs = self.program.outputs
        return bool(self.program.steps) or len(set(outputs.values())) < len(outputs)


def _operators(step: Step) -> list[str]:
    steps = step.instruction.steps if isinstance(step.instruction, Fused) else [step]
    return list(dict.fromkeys(each.label.name for each in steps if each.label))


def _separated(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Copies any column that shares memory with another, so that a write changes only one."""
    separate = dict(columns)
    owners: dict[int, str] = {}
    for name, column in columns.items():
        inner = leaf(column)
        if owners.setdefault(_memory(inner.stored), name) != name:
            separate[name] = owned(column)
        elif inner.valid is not None and owners.setdefault(_memory(inner.valid), name) != name:
            valid = owned(ScalarColumn.unchecked(inner.valid)).stored
            separate[name] = nest(ScalarColumn.unchecked(inner.stored, valid), all_offsets(column))
    return separate


def _memory(array: Any) -> int:
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)
