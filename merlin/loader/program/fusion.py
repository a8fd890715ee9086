"""Elementwise steps, run as one kernel call over all their columns.

The kernel is a short cut. It may decline any value: for its type, for the batch at hand, or for a
number that may be an error. That value's own steps are then run, and give the same bits.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST
from merlin.loader.columns.convert import DType
from merlin.loader.columns.leaves import all_offsets, leaf, nest
from merlin.loader.kernels import opcodes
from merlin.loader.kernels.arithmetic import CHAIN, Plan, run_chains
from merlin.loader.kernels.memory import HostArray, address, empty
from merlin.loader.kernels.opcodes import LOAD, TYPES, Operation
from merlin.loader.program.elementwise import Elementwise
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.program.logic import Constant, Only
from merlin.loader.program.stacking import StackColumns
from merlin.loader.program.values import Instruction, Nulls, Program, Step, Value

_LONGEST = 128
"""A value that is read twice is computed twice, so a chain without a bound could keep doubling."""


class _Chain(NamedTuple):
    """How the kernel computes one value, in the first register."""

    operations: tuple[Operation, ...]  # A `LOAD` keeps the value that it loads.
    loads: tuple[Value, ...]  # They give it its shape, even if it is a constant.
    masks: tuple[Value, ...]  # Those whose nulls may be its own.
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
    if not all(_is_fusable(value.dtype) for value in (*step.reads, made)):
        return None
    operands = [chains.get(value) or _loading(value) for value in step.reads]
    steps = (*dict.fromkeys(each for chain in operands for each in chain.steps), step)
    if isinstance(instruction, StackColumns):
        return _Result(tuple(operands), steps, is_stacked=True)
    if (own := instruction.operations(first.dtype, *step.constants)) is None:
        return None
    if first.dtype.kind == "b" and own and own[0].code < opcodes.TO_INTEGERS:  # It takes numbers.
        return None
    used = [] if isinstance(instruction, Constant) else operands
    operations = [
        operation._replace(register=operation.register + place) if place else operation
        for place, chain in enumerate(used)
        for operation in chain.operations
    ]
    operations += (_typed(each, first.dtype) for each in own)
    masks = tuple(dict.fromkeys(value for chain in used for value in chain.masks))
    if instruction.traits.nulls is Nulls.FILLED:
        masks = ()
    elif instruction.blank is not None:
        blank = opcodes.constant(instruction.blank, made.dtype)
        operations += [blank, _typed(Operation(opcodes.BLANK), made.dtype)]
    chain = _Chain(tuple(operations), _loads(operands), masks, steps)
    if max(len(operations), len(steps)) < _LONGEST:
        # An error makes the kernel decline, so within a chain it needs no guard.
        is_guard = isinstance(instruction, Only) and instruction.is_guard
        chains[made] = operands[0]._replace(loads=chain.loads, steps=steps) if is_guard else chain
    return _Result((chain,), steps)


def _typed(operation: Operation, dtype: DType) -> Operation:
    if operation.code == opcodes.CONSTANT:
        return operation
    return operation._replace(kind=TYPES.index(opcodes.held_as(dtype)))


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
        self._plan = Plan.of(np.array(chains, CHAIN), self._operations)

    @property
    def steps(self) -> list[Step]:
        """Those that it stands for."""
        return self._steps_of(range(len(self._steps)))

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        made: list[Any] = self._run(columns) if rows.is_real is None else [None] * len(step.makes)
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
        return operation._replace(first=self._places[operation.keeps], kind=kind)

    def _run(self, columns: Sequence[Column]) -> list[Column | None]:
        """Many columns of one row pass here for each request, so it is written for few calls."""
        sources, shapes, masks, alive = list[int](), list[Any](), [], []
        for column, (dtype, wide) in zip(columns, self._types, strict=True):
            inner = column if type(column) is ScalarColumn else leaf(column)
            values, valid = inner.stored, inner.valid
            masks.append(valid)
            is_plain = type(values) is np.ndarray and values.dtype == dtype
            if not is_plain or (valid is not None and valid.shape != values.shape):
                sources += (0, 0)
                shapes.append(None)
                continue
            values = np.ascontiguousarray(values, wide)
            values = values if values.flags.aligned else values.copy()
            mask = None if valid is None else np.ascontiguousarray(valid)
            alive.append((values, mask))
            sources += (address(values), 0 if mask is None else address(mask))
            shapes.append(values.shape)
        targets, outs = list[int](), list[Any]()
        for target in self._targets:
            shape = shapes[target.first]
            if shape is None or (target.others and not target.suits(shapes, columns)):
                targets += (0, 0, 0)
                outs.append(None)
                continue
            out, mask = empty(shape + target.last_axis, target.wide), None
            if target.makes_nulls or (target.masks and target.needs_mask(masks)):
                mask = empty(out.shape, bool)
            outs.append((out, mask))
            count = out.size // target.last_axis[0] if target.last_axis else out.size
            targets += (address(out), 0 if mask is None else address(mask), count)
        failed: Set[int] = set()
        if alive:
            failed = run_chains(self._plan, sources, targets)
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
    shared: int | None  # The load whose `valid` is its own. Otherwise the kernel writes that,
    masks: list[int]  # if one of these has nulls,
    makes_nulls: bool  # or in any case.
    is_expression: bool

    @classmethod
    def of(cls, value: Value, result: _Result, places: Mapping[Value, int]) -> "_Target":
        chains = result.chains
        first, *others = (places[each] for each in _loads(chains))
        masks = list({places[each] for chain in chains for each in chain.masks})
        codes = {operation.code for chain in chains for operation in chain.operations}
        is_expression = any(getattr(one.instruction, "sees_nulls", False) for one in result.steps)
        is_shared = len(masks) == 1 and not (result.is_stacked or is_expression)
        shared = masks.pop() if is_shared else None
        last_axis = (len(chains),) if result.is_stacked else ()
        nulls = shared, masks, bool(codes & {opcodes.ALL_NULL, opcodes.ONLY}), is_expression
        return cls(value.dtype, _wide(value.dtype), last_axis, first, others, *nulls)

    def suits(self, shapes: Sequence[Any], operands: Sequence[Column]) -> bool:
        """Whether its loads have their values at the same places."""
        shape, like = shapes[self.first], operands[self.first]
        if any(shapes[place] != shape for place in self.others):
            return False
        is_dense = type(like) is ScalarColumn
        return is_dense or all(HOST.same_lists(like, operands[place]) for place in self.others)

    def needs_mask(self, masks: Sequence[Any]) -> bool:
        return any(masks[place] is not None for place in self.masks)

    def column(
        self, written: tuple[HostArray, Any], masks: Sequence[Any], operands: Sequence[Column]
    ) -> Column:
        out, valid = written
        if self.shared is not None:
            valid = masks[self.shared]
        elif self.is_expression and valid is not None and valid.all():
            valid = None
        inner = ScalarColumn.unchecked(out.astype(self.dtype, copy=False), valid)
        like = operands[self.first]
        return inner if type(like) is ScalarColumn else nest(inner, all_offsets(like))


def _loading(value: Value) -> _Chain:
    return _Chain((Operation(LOAD, keeps=value),), (value,), (value,), ())


def _loads(chains: Iterable[_Chain]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(value for chain in chains for value in chain.loads))


def _is_fusable(dtype: DType | None) -> bool:
    """Whether a register holds every value of it, and rounds as it does."""
    return dtype is not None and (dtype in TYPES or (dtype.kind in "biu" and dtype.itemsize < 8))


def _wide(dtype: DType) -> DType:
    """The type in which the kernel reads or writes `dtype`."""
    return dtype if dtype in TYPES else np.dtype(np.int64)
