"""Runs a program on a request in which one row goes with many, such as a user with candidates.

What depends only on the single rows is computed once, and only its result is repeated.
"""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.arrays.deferred import resolved
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.leaves import innermost, map_arrays
from merlin.loader.graph.builtin import BuiltinOperator, traits_of
from merlin.loader.graph.narrowing import Lineage, Value, dependencies_of, lineage_of
from merlin.loader.graph.node import BoundSelector, ColumnSelector
from merlin.loader.graph.nulls import with_problems, with_request_checks
from merlin.loader.graph.program import Program
from merlin.loader.graph.steps import Evaluation, MergeStep, NullCheck, OperatorStep, Sources, Step
from merlin.loader.request import Rows
from merlin.loader.schema import ColumnSchema, Schema

MOST_ADDED = 2 * 10**9
"""The bytes that repeating, or padding, may add to an answer."""
_CHEAP_COPIES = 2**18
"""Up to so many bytes, repeating the request costs less than running a second program."""


@dataclass(frozen=True)
class Split:
    """`once` runs on the single rows. `rest` runs on its results, repeated, and on all others."""

    input_checks: Sequence[NullCheck]
    once: Program | None
    rest: Program
    once_padded: Mapping[str, int]
    rest_padded: Mapping[str, int]

    @classmethod
    def of(cls, program: Program, singles: Set[str]) -> Self:
        once, rest = _split(program, singles)
        checks = with_request_checks(program).null_checks
        given = [check for check in checks if not check.column[1]]
        once, rest = once and _checking(once, program, checks), _checking(rest, program, checks)
        return cls(given, once, rest, _padded_in(once) if once else {}, _padded_in(rest))

    def run(self, rows: Rows, randomness: Randomness | None = None) -> Batch:
        columns, count = rows.columns, rows.num_rows
        check_added(self.rest_padded, count, "Padding")
        request = Evaluation(Batch.unchecked({}, count), [columns])
        problems = [check.message for check in self.input_checks if check.fails(request)]
        if rows.singles:
            singles = {name: columns[name] for name in rows.singles}
            if self.once:
                check_added(self.once_padded, 1, "Padding")
                made = self.once.run(Batch.unchecked(singles, 1), on_nulls=problems.append)
                singles = singles | {name: map_arrays(one, resolved) for name, one in made.items()}
            wanted = {name: one for name, one in singles.items() if name in self.rest.input_schema}
            others = {name: one for name, one in columns.items() if name not in singles}
            columns = others | repeated(wanted, count)
        batch = Batch.unchecked(columns, count, randomness)
        return with_problems(self.rest.run(batch, on_nulls=problems.append), problems)


def worth_sparing(rows: Rows) -> frozenset[str]:
    """The single rows to compute once."""
    copies = rows.num_rows * sum(_bytes(rows.columns[name]) for name in rows.singles)
    return rows.singles if copies > _CHEAP_COPIES else frozenset()


def repeated(singles: Mapping[str, Column], count: int) -> dict[str, Column]:
    check_added({name: _bytes(one) for name, one in singles.items()}, count - 1, "Repeating")
    first = np.zeros(count, np.int64)
    return {name: one.take(first) for name, one in singles.items()}


def padded_bytes(columns: Schema) -> dict[str, int]:
    """The bytes of one row, for each column that is padded."""
    lists = (each for each in columns if each.is_list)
    return {each.name: _dense_bytes(each) for each in lists if each.facts.is_padded}


def check_added(row_bytes: Mapping[str, int], rows: int, action: str) -> None:
    if (added := rows * sum(row_bytes.values())) > MOST_ADDED:
        name = max(row_bytes, key=row_bytes.__getitem__).partition("\0")[0]
        raise ValueError(
            f"{action} column {name!r} would add {added / 1e9:,.1f} GB to the answer, and the "
            f"limit is {MOST_ADDED / 1e9:.0f} GB. Send fewer rows or shorter lists, or transform "
            "a Dataset with a workflow."
        )


class _Alias(BuiltinOperator, builtin=True):
    """Passes columns from one program to the other, where one name may stand for several."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        super().__init__(sources=sources)
        self._sources = sources

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        return batch.with_columns(
            {new: batch[old] for new, old in self._sources.items() if old in batch.by_name}
        )

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        return {new: [old] for new, old in self._sources.items() if old in col_selector.names}


def _split(program: Program, singles: Set[str]) -> tuple[Program | None, Program]:
    makers = _made_once(program, singles)
    made: dict[int, Schema] = {}
    for name, number in dict.fromkeys((name, at) for (name, _), at in makers.items() if at):
        step = program.steps[number - 1]
        assert isinstance(step, OperatorStep)
        assert step.schema is not None
        made.setdefault(number, Schema())[name] = step.schema[name]
    if not made:
        return None, program
    sent = {at: {f"{one.name}\0{at}": one for one in schema} for at, schema in made.items()}
    passed = Schema(one.with_name(key) for each in sent.values() for key, one in each.items())
    rest = _after(program, makers, sent, passed)

    steps, outputs = list(program.steps), dict[str, int]()
    for at, columns in sent.items():
        sources = {key: one.name for key, one in columns.items()}
        steps.append(_alias(sources, at, made[at], passed))
        outputs |= {key: len(steps) for key in columns if key in rest.input_schema}
    whole = Program(program.input_schema, passed, tuple(steps), outputs)
    return Lineage(whole).narrowed(outputs, passed), rest


def _made_once(program: Program, singles: Set[str]) -> dict[Value, int]:
    """The values that are the same in every row, each with the step that made it."""
    makers = {(name, 0): 0 for name in singles}
    for number, step in enumerate(program.steps, 1):
        if isinstance(step, MergeStep):
            for name, candidates in step.candidates.items():
                found = {makers.get((name, at)) for at in candidates}
                if len(found) == 1 and (maker := found.pop()) is not None:
                    makers[name, number] = maker
        elif (traced := lineage_of(step.operator, step.selector)) is not None:
            same = {name: makers[name, at] for name, at in step.reads if (name, at) in makers}
            makers |= {(name, number): same[name] for name in same if name not in traced}
            if traits_of(step.operator).rowwise and same.keys() >= {*dependencies_of(step)}:
                for name, sources in traced.items():
                    if sources and same.keys() >= {*sources} and name in (step.schema or ()):
                        makers[name, number] = number
    return makers


def _after(
    program: Program,
    makers: Mapping[Value, int],
    sent: Mapping[int, Mapping[str, ColumnSchema]],
    passed: Schema,
) -> Program:
    """`program`, reading what is `sent` among its inputs, and without the steps that made it."""
    steps: list[Step] = []
    for columns in sent.values():
        sources = {one.name: key for key, one in columns.items()}
        steps.append(_alias(sources, 0, passed, Schema(columns.values())))
    aliases = {0: 0} | {at: number for number, at in enumerate(sent, 1)}

    def moved(name: str, at: int) -> int:
        return aliases[makers[name, at]] if (name, at) in makers else at and at + len(sent)

    def all_moved(sources: Sources) -> Sources:
        return {name: moved(name, at) for name, at in sources.items()}

    for step in program.steps:
        if isinstance(step, MergeStep):
            candidates = {n: [moved(n, at) for at in each] for n, each in step.candidates.items()}
            steps.append(MergeStep(candidates, all_moved(step.before)))
        else:
            steps.append(replace(step, inputs=all_moved(step.inputs)))
    outputs, schema = all_moved(program.outputs), program.output_schema
    lineage = Lineage(Program(program.input_schema + passed, schema, tuple(steps), outputs))
    return lineage.narrowed(outputs, schema, lineage.extras)


def _alias(sources: Mapping[str, str], at: int, before: Schema, after: Schema) -> OperatorStep:
    selector = BoundSelector(list(sources.values()), before.select_by_name([*sources.values()]))
    inputs = dict.fromkeys(selector.names, at)
    return OperatorStep(_Alias(sources), selector, inputs, (), after.select_by_name([*sources]))


def _checking(part: Program, whole: Program, checks: Sequence[NullCheck]) -> Program:
    """`part`, with the checks of `whole` for the nulls that its own steps make."""
    moved = []
    for check in (check for check in checks if check.key):
        assert check.key is not None
        (name, at), key = check.column, check.key[0]
        maker = whole.steps[at - 1]
        assert isinstance(maker, OperatorStep)
        for number, step in enumerate(part.steps, 1):
            if not (isinstance(step, OperatorStep) and step.operator is maker.operator):
                continue
            if name in (lineage_of(step.operator, step.selector) or ()):
                moved.append(replace(check, column=(name, number), key=(key, step.inputs[key])))
    return replace(part, null_checks=tuple(moved))


def _padded_in(program: Program) -> dict[str, int]:
    """Only what its own steps pad or make from padded columns."""
    sizes: dict[str, int] = {}
    for step in program.steps:
        if isinstance(step, OperatorStep) and step.schema and not isinstance(step.operator, _Alias):
            made = lineage_of(step.operator, step.selector) or ()
            columns = Schema(step.schema[name] for name in made if name in step.schema)
            sizes |= {n: max(size, sizes.get(n, 0)) for n, size in padded_bytes(columns).items()}
    return sizes


def _dense_bytes(column: ColumnSchema) -> int:
    width = 8 if column.dtype is None else column.dtype.itemsize
    return width * math.prod(size or 1 for size in column.shape)


def _bytes(column: Column) -> int:
    values = innermost(column)
    if isinstance(values, Strings):
        return int(values.offsets[-1] - values.offsets[0]) + values.offsets.nbytes
    return int(getattr(values, "nbytes", 0) or 4 * math.prod(values.shape))
