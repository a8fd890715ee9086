"""Consecutive operators that map numbers, run as one kernel call over all their columns.

The kernel takes only the common cases. For any other batch, and for any error, the operators run
one by one and give the same values.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from merlin.loader.columns import Column, ScalarColumn
from merlin.loader.columns.convert import DType
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.graph.builtin import BuiltinOperator, Formula, is_builtin
from merlin.loader.graph.steps import Evaluation, OperatorStep, Step
from merlin.loader.kernels.arithmetic import (
    CHAIN,
    FILL_FLOATS,
    FILL_INTEGERS,
    TYPES,
    Instruction,
    as_records,
    run_chains,
)
from merlin.loader.kernels.memory import HostArray, address, empty

Value = tuple[str, int]
"""A column's name, and the number of the step that produces it."""


@dataclass(frozen=True, eq=False)
class _Chain:
    source: Value
    source_type: DType
    instructions: tuple[Instruction, ...]

    @cached_property
    def wide_type(self) -> DType:
        return _wide(self.source_type)

    @cached_property
    def keeps_nulls(self) -> bool:
        return not any(one.code in (FILL_INTEGERS, FILL_FLOATS) for one in self.instructions)


@dataclass(frozen=True, eq=False)
class _Result:
    """A new column: the end of one chain, or of several that are stacked."""

    chains: tuple[_Chain, ...]
    dtype: DType
    is_stacked: bool

    @cached_property
    def wide_type(self) -> DType:
        return _wide(self.dtype)


class FusedSteps:
    """The steps `numbers`, of which only the values in `wanted` are ever made."""

    def __init__(self, numbers: range, wanted: Mapping[Value, _Result | Value]) -> None:
        self.numbers, self._wanted = numbers, wanted
        self._results = list(dict.fromkeys(r for r in wanted.values() if isinstance(r, _Result)))
        chains = [(chain, result) for result in self._results for chain in result.chains]
        self._instructions = as_records([one for chain, _ in chains for one in chain.instructions])
        bounds = list(accumulate((len(chain.instructions) for chain, _ in chains), initial=0))
        self._chains = np.zeros(len(chains), CHAIN)
        self._chains["first"], self._chains["stop"] = bounds[:-1], bounds[1:]
        self._chains["source_type"] = [TYPES.index(one.wide_type) for one, _ in chains]
        self._chains["target_type"] = [TYPES.index(result.wide_type) for _, result in chains]
        self._chains["place"] = [at for one in self._results for at in range(len(one.chains))]
        self._chains["stride"] = [len(result.chains) for _, result in chains]

    def run(self, evaluation: Evaluation) -> bool:
        """Add these steps' results to `evaluation`, or else change nothing and return False."""
        places: list[tuple[int, int, int, int]] = []
        made: dict[_Result, tuple[HostArray, list[Any], Column]] = {}
        alive = []
        for result in self._results:
            columns = [
                evaluation.results[at][name] for name, at in (c.source for c in result.chains)
            ]
            shape, masks = leaf(columns[0]).stored.shape, []
            out = empty((*shape, len(columns)) if result.is_stacked else shape, result.wide_type)
            target, width = address(out), out.itemsize
            for chain, column in zip(result.chains, columns, strict=True):
                inner = column if type(column) is ScalarColumn else leaf(column)
                values, valid = inner.stored, inner.valid
                if not (type(values) is np.ndarray and values.dtype == chain.source_type):
                    return False
                if values.shape != shape or (valid is not None and valid.shape != shape):
                    return False
                values = np.ascontiguousarray(values, chain.wide_type)
                values = values if values.flags.aligned else values.copy()
                mask = None if valid is None else np.ascontiguousarray(valid)
                alive.append((values, mask))
                places.append(
                    (address(values), 0 if mask is None else address(mask), values.size, target)
                )
                masks.append(valid if chain.keeps_nulls else None)
                target += width
            made[result] = out, masks, columns[0]
        if places:
            chains = self._chains.copy()
            for field, numbers in zip(_PLACES, zip(*places, strict=True), strict=True):
                chains[field] = numbers
            if not run_chains(chains, self._instructions):
                return False
        columns_made = {result: _column(result, *parts) for result, parts in made.items()}
        evaluation.results += [{} for _ in self.numbers]
        for (name, number), one in self._wanted.items():
            evaluation.results[number][name] = (
                columns_made[one]
                if isinstance(one, _Result)
                else evaluation.results[one[1]][one[0]]
            )
        return True


_PLACES = "source", "valid", "count", "target"


def fuse(steps: Sequence[Step], outputs: Collection[Value]) -> Iterator[FusedSteps]:
    """Each run of steps that the kernel can do."""
    formulas = {number: _formulas(step) for number, step in enumerate(steps, 1)}
    for can_fuse, group in groupby(formulas, lambda number: formulas[number] is not None):
        waiting = list(group) if can_fuse else []
        while waiting:
            values: dict[Value, _Result | Value] = {}
            count = 0
            while count < len(waiting) and _follow(steps, waiting[count], formulas, values):
                count += 1
            numbers, waiting = range(waiting[0], waiting[0] + count), waiting[count:]
            later = {read for step in steps[numbers[-1] :] for read in step.reads}
            wanted = {key: one for key, one in values.items() if key in later or key in outputs}
            yield FusedSteps(numbers, wanted)


def _formulas(step: Step) -> Mapping[str, Formula] | None:
    if not isinstance(step, OperatorStep) or not is_builtin(operator := step.operator):
        return None
    assert isinstance(operator, BuiltinOperator)
    return operator.formulas(step.selector)


def _follow(
    steps: Sequence[Step],
    number: int,
    formulas: Mapping[int, Mapping[str, Formula] | None],
    values: dict[Value, _Result | Value],
) -> bool:
    """Add a step's columns to `values`. False if it works on a stack, which must exist first."""
    step = steps[number - 1]
    assert isinstance(step, OperatorStep)
    given = {name: values.get((name, at), (name, at)) for name, at in step.inputs.items()}
    made = {}
    for name, formula in (formulas[number] or {}).items():
        chains = []
        for source, instructions in formula.sources.items():
            if not isinstance(earlier := given[source], _Result):
                dtype = np.dtype(step.selector.schema[source].dtype)
                chains.append(_Chain(earlier, dtype, tuple(instructions)))
            elif earlier.is_stacked:
                return False
            else:
                (chain,) = earlier.chains
                longer = (*chain.instructions, *instructions)
                chains.append(_Chain(chain.source, chain.source_type, longer))
        made[name] = _Result(tuple(chains), formula.dtype, formula.is_stacked)
    values |= {(name, number): one for name, one in (given | made).items()}
    return True


def _wide(dtype: DType) -> DType:
    """The type in which the kernel reads or writes `dtype`."""
    return dtype if dtype in TYPES else np.dtype(np.int64)


def _column(result: _Result, values: HostArray, masks: list[Any], like: Column) -> Column:
    valid = masks[0]
    if result.is_stacked and any(mask is not None for mask in masks):
        everywhere = np.ones(values.shape[:-1], bool)
        valid = np.stack([everywhere if mask is None else mask for mask in masks], axis=-1)
    inner = ScalarColumn.unchecked(values.astype(result.dtype, copy=False), valid)
    return inner if type(like) is ScalarColumn else nest(inner, all_offsets(like))
