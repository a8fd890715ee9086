"""Elementwise steps, run as one kernel call over all their columns.

The kernel is a short cut. It may decline any value: for its type, for the batch at hand, or for a
number that may be an error. That value's own steps are then run, and give the same bits.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.convert import DType
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.kernels.arithmetic import (
    BLANK,
    CHAIN,
    LOAD,
    TYPES,
    Operation,
    as_records,
    run_chains,
)
from merlin.loader.kernels.memory import HostArray, address, empty
from merlin.loader.program.elementwise import Elementwise
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.program.stacking import StackColumns
from merlin.loader.program.values import Instruction, Nulls, Program, Step, Value

_LONGEST = 64
"""A value that is read twice is computed twice, so a chain without a bound could keep doubling."""
_DECLINED = (0, 0)


class _Chain(NamedTuple):
    """How the kernel computes one value, in the first register."""

    operations: tuple[Operation, ...]  # A `LOAD` keeps the value that it loads.
    masks: tuple[Value, ...]  # The loaded values whose nulls are its own.
    steps: tuple[Step, ...]  # What it stands for.


class _Result(NamedTuple):
    """A value that is stored: the end of one chain, or of several that are stacked."""

    chains: tuple[_Chain, ...]
    steps: tuple[Step, ...]
    is_stacked: bool = False


def fuse(program: Program) -> Program:
    """Each `Fused` step comes as late as it can, so that it takes in as much as it can."""
    chains: dict[Value, _Chain] = {}
    waiting: dict[Value, _Result] = {}  # Those that have not been stored.
    wanted: dict[Value, None] = {}
    planned = [(step, _result(step, chains)) for step in program.steps]
    for step, result in planned:
        reads = step.awaited if result is None else _loads(result.chains)
        wanted |= dict.fromkeys(reads)
    wanted |= dict.fromkeys(program.outputs.values())
    wanted |= dict.fromkeys(value for check in program.null_checks for value in check.reads)
    steps: list[Step] = []
    for step, result in planned:
        if any(v in waiting for v in (step.awaited if result is None else _loads(result.chains))):
            steps.append(Fused.step(waiting))
            waiting = {}
        if result is None:
            steps.append(step)
        elif step.makes[0] in wanted:
            waiting[step.makes[0]] = result
    return replace(program, steps=(*steps, *([Fused.step(waiting)] if waiting else [])))


def _result(step: Step, chains: dict[Value, _Chain]) -> _Result | None:
    """What the kernel would do for `step`. A chain that later steps can extend joins `chains`."""
    instruction = step.instruction
    if not isinstance(instruction, Elementwise | StackColumns):
        return None
    first, (made,) = step.reads[0], step.makes
    if not (_is_fusable(first.dtype) and _is_fusable(made.dtype)):
        return None
    if first.schema.is_ragged and len(set(step.reads)) > 1:  # Their lists must be compared.
        return None
    operands = [chains.get(value) or _loading(value) for value in step.reads]
    steps = (*(each for chain in operands for each in chain.steps), step)
    if isinstance(instruction, StackColumns):
        return _Result(tuple(operands), steps, is_stacked=True)
    if (own := instruction.operations(first.dtype, *step.constants)) is None:
        return None
    operations = [
        operation._replace(register=operation.register + place) if place else operation
        for place, chain in enumerate(operands)
        for operation in chain.operations
    ]
    operations += own
    masks = tuple(dict.fromkeys(value for chain in operands for value in chain.masks))
    if instruction.nulls is Nulls.FILLED:
        masks = ()
    elif instruction.blank is not None:
        wide = np.float64 if made.dtype.kind == "f" else np.int64
        bits = wide(made.dtype.type(instruction.blank)).view(np.int64)
        operations.append(Operation(BLANK, (int(bits), 0)))
    chain = _Chain(tuple(operations), masks, steps)
    if max(len(operations), len(steps)) < _LONGEST:
        chains[made] = chain
    return _Result((chain,), steps)


class Fused(Instruction):
    """It holds addresses, and so belongs to one process."""

    @classmethod
    def step(cls, results: Mapping[Value, _Result]) -> Step:
        loads = _loads(chain for result in results.values() for chain in result.chains)
        return Step(cls(results, loads), loads, tuple(results))

    def __init__(self, results: Mapping[Value, _Result], loads: Sequence[Value]) -> None:
        self._places = places = {value: place for place, value in enumerate(loads)}
        self._types = [(value.dtype, _wide(value.dtype)) for value in loads]
        self._steps = [result.steps for result in results.values()]
        self._targets = [_Target.of(value, result, places) for value, result in results.items()]
        self._operations: list[Operation] = []  # They keep alive what the records point into.
        chains = []
        for number, (value, result) in enumerate(results.items()):
            kind, stride = TYPES.index(_wide(value.dtype)), len(result.chains)
            for place, chain in enumerate(result.chains):
                first = len(self._operations)
                self._operations += map(self._located, chain.operations)
                chains.append((number, kind, stride, place, first, len(self._operations)))
        self._chains, self._records = np.array(chains, CHAIN), as_records(self._operations)
        self._registers = 2 + max(operation.register for operation in self._operations)

    @property
    def steps(self) -> list[Step]:
        """Those that it stands for."""
        return self._steps_of(range(len(self._steps)))

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        made: list[Any] = [None] * len(self._targets) if rows.filler_rows else self._run(columns)
        if declined := [number for number, column in enumerate(made) if column is None]:
            evaluation = Evaluation.of(rows, step.reads, columns)
            for each in self._steps_of(declined):
                evaluation.run(each)
            for number in declined:
                (made[number],) = evaluation.get([step.makes[number]])
        return made

    def _steps_of(self, numbers: Iterable[int]) -> list[Step]:
        return list(dict.fromkeys(step for number in numbers for step in self._steps[number]))

    def _located(self, operation: Operation) -> Operation:
        if operation.code != LOAD:
            return operation
        kind = TYPES.index(_wide(operation.keeps.dtype))
        return operation._replace(integers=(self._places[operation.keeps], kind))

    def _run(self, columns: Sequence[Column]) -> list[Column | None]:
        """Many columns of one row pass here for each request, so it is written for few calls."""
        sources, shapes, masks, alive = [], list[Any](), [], []
        for column, (dtype, wide) in zip(columns, self._types, strict=True):
            inner = column if type(column) is ScalarColumn else leaf(column)
            values, valid = inner.stored, inner.valid
            masks.append(valid)
            is_plain = type(values) is np.ndarray and values.dtype == dtype
            if not is_plain or (valid is not None and valid.shape != values.shape):
                sources.append(_DECLINED)
                shapes.append(None)
                continue
            values = np.ascontiguousarray(values, wide)
            values = values if values.flags.aligned else values.copy()
            mask = None if valid is None else np.ascontiguousarray(valid)
            alive.append((values, mask))
            sources.append((address(values), 0 if mask is None else address(mask)))
            shapes.append(values.shape)
        targets, outs = [], list[Any]()
        for target in self._targets:
            shape = shapes[target.first]
            if shape is None or (target.others and any(shapes[n] != shape for n in target.others)):
                targets.append(_DECLINED)
                outs.append(None)
                continue
            outs.append(out := empty(shape + target.last_axis, target.wide))
            targets.append((address(out), out.size // len(target.masks)))
        failed: Set[int] = set()
        if alive:
            failed = run_chains(self._chains, self._records, self._registers, sources, targets)
        return [
            None if out is None or number in failed else target.column(out, masks, columns)
            for number, (target, out) in enumerate(zip(self._targets, outs, strict=True))
        ]


class _Target(NamedTuple):
    """A `_Result`, in terms of the places of its loads among the operands."""

    dtype: DType
    wide: DType
    last_axis: tuple[int, ...]
    first: int
    others: list[int]
    masks: list[list[int]]  # For each chain.

    @classmethod
    def of(cls, value: Value, result: _Result, places: Mapping[Value, int]) -> "_Target":
        first, *others = (places[each] for each in _loads(result.chains))
        masks = [[places[each] for each in chain.masks] for chain in result.chains]
        last_axis = (len(masks),) if result.is_stacked else ()
        return cls(value.dtype, _wide(value.dtype), last_axis, first, others, masks)

    def column(self, out: HostArray, masks: Sequence[Any], operands: Sequence[Column]) -> Column:
        valid = _all_of(masks, self.masks[0])
        if self.last_axis:
            found = [valid, *(_all_of(masks, places) for places in self.masks[1:])]
            if any(mask is not None for mask in found):
                everywhere = np.ones(out.shape[:-1], bool)
                valid = np.stack([everywhere if mask is None else mask for mask in found], axis=-1)
        inner = ScalarColumn.unchecked(out.astype(self.dtype, copy=False), valid)
        like = operands[self.first]
        return inner if type(like) is ScalarColumn else nest(inner, all_offsets(like))


def _all_of(masks: Sequence[Any], places: list[int]) -> HostArray | None:
    if len(places) == 1:
        mask: HostArray | None = masks[places[0]]
        return mask
    found = [masks[place] for place in places if masks[place] is not None]
    return reduce(np.logical_and, found) if found else None


def _loading(value: Value) -> _Chain:
    return _Chain((Operation(LOAD, keeps=value),), (value,), ())


def _loads(chains: Iterable[_Chain]) -> tuple[Value, ...]:
    operations = (operation for chain in chains for operation in chain.operations)
    return tuple(dict.fromkeys(each.keeps for each in operations if each.code == LOAD))


def _is_fusable(dtype: DType | None) -> bool:
    """Whether int64 or float64 holds every value of it, and rounds as it does."""
    return dtype is not None and (dtype in TYPES or (dtype.kind in "biu" and dtype.itemsize < 8))


def _wide(dtype: DType) -> DType:
    """The type in which the kernel reads or writes `dtype`."""
    return dtype if dtype in TYPES else np.dtype(np.int64)
