"""Runs the first steps of a graph before the rows are mixed, where there are fewest values.

A string is coded once for each dictionary that has it, and an event once for all the histories
that list it. The window then mixes codes, or the bounds of lists.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.encoded import Encoded, Unmixed
from merlin.loader.columns.filler import Filling
from merlin.loader.columns.rows import pad_rows
from merlin.loader.dataset.reader import Reader
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Program, Step, Value
from merlin.loader.program.elementwise import Elementwise
from merlin.loader.program.passes import sources, split
from merlin.loader.program.runner import Runner

_OFFSET_BYTES = 8  # Every string has one, however short it is.
_LEAST_OVERLAP = 2

_Record = Callable[[str, float], None]


class Pushdown:
    """A program in two halves. Threads that read `apply` the first, and `late` runs on batches."""

    def __init__(self, program: Program, reader: Reader) -> None:
        early, late = split(program, _worth_pushing(program, reader), _can_move)
        self.late = Runner(late if early.steps else program)
        self._early, self._empty = Runner(early), reader.empty()
        self._inputs, self._reader = _input_of_each(early), reader

    @cached_property
    def freed_bytes(self) -> int:
        """How much smaller a row of a window is for holding codes in place of single strings."""
        early = self._early.program
        strings = [name for name, value in early.inputs.items() if len(value.schema.shape) == 1]
        codes = [early.outputs[name] for name, source in self._inputs.items() if source in strings]
        return max(
            0, int(self._reader.bytes_of(strings)) - sum(one.dtype.itemsize for one in codes)
        )

    def like(self) -> Batch:
        """No rows of what a window holds."""
        return self._on_rows(self._empty)

    def padded(self, batch: Batch, filling: Filling) -> Batch:
        """With its filler rows, as if those had been there from the start."""
        columns = {name: filling.with_rows(batch[name], row) for name, row in self._filler.items()}
        return Batch.unchecked(columns, len(is_real := filling.is_real()), is_real=is_real)

    @cached_property
    def _filler(self) -> Batch:
        return self._on_rows(pad_rows(self._empty, 1))

    def apply(self, group: Unmixed, rows: HostArray, record: _Record) -> tuple[Unmixed, HostArray]:
        """Also returns where the group's `rows` are in the result."""
        if not self._inputs:
            return group, rows
        if 2 * len(rows) < group.rows:
            group, rows = group.take(rows), np.arange(len(rows), dtype=np.uint32)
        return group._replace(columns=self._run(group.columns, None, record)), rows

    def _on_rows(self, batch: Batch) -> Batch:
        columns = self._run(batch.by_name, batch.is_real, None)
        return Unmixed(columns, {}, batch.num_rows).expanded()

    def _run(
        self,
        columns: Mapping[str, Column | Encoded],
        is_real: HostArray | None,
        record: _Record | None,
    ) -> dict[str, Column | Encoded]:
        """The pools differ in length, which no step that moves can tell."""
        rest = dict(columns)
        given = {name: rest.pop(name) for name in self._early.program.inputs}
        pools = {name: one if isinstance(one, Column) else one.pool for name, one in given.items()}
        rows = Batch.unchecked(pools, 0 if is_real is None else len(is_real), is_real=is_real)
        for name, pool in self._early.run(rows, record).items():
            source = given[self._inputs[name]]
            rest[name] = pool if isinstance(source, Column) else source._replace(pool=pool)
        return rest


def _can_move(step: Step) -> bool:
    """A pool may hold values of rows that are never given out, so the step must have no errors."""
    kind = type(step.instruction)
    is_safe = issubclass(kind, Elementwise) and kind.faults is Elementwise.faults
    return is_safe and len(step.operands) == 1


def _worth_pushing(program: Program, reader: Reader) -> set[str]:
    """The inputs that repeat, and turn into numbers that take no more of `buffer_size`."""
    checked = {value for check in program.null_checks for value in check.reads}
    room = {
        name: size
        for name, value in program.inputs.items()
        if value not in checked and (size := _room(name, value, reader))
    }
    early, _ = split(program, room.keys(), _can_move)
    taken: dict[str, float] = defaultdict(float)
    for name, source in _input_of_each(early).items():
        dtype = early.outputs[name].dtype
        taken[source] += math.inf if dtype.kind == "O" else dtype.itemsize
    read = {value for step in early.steps for value in step.reads}
    return {
        name for name, size in taken.items() if size <= room[name] and early.inputs[name] in read
    }


def _room(name: str, value: Value, reader: Reader) -> float:
    """The bytes that a window allows for each value of this input's pool, or 0 if it has none."""
    if reader.on_device or value.dtype is None:
        return 0
    if value.dtype.kind == "O":
        return _OFFSET_BYTES
    history = value.schema.facts.history
    overlap = min(reader.overlap(name), history.length or math.inf) if history else 0
    is_pooled = value.schema.is_ragged and overlap >= _LEAST_OVERLAP
    return value.dtype.itemsize * overlap if is_pooled else 0


def _input_of_each(early: Program) -> dict[str, str]:
    needs = sources(early)
    return {name: min(needs[value]) for name, value in early.outputs.items()}
