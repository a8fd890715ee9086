"""The instructions of `program/` and `graph/`. An elementwise one runs its own definition."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from merlin.loader.export import array_api as xp
from merlin.loader.export.columns import Column, both
from merlin.loader.export.lookup import count_reached
from merlin.loader.export.shaping import concat, with_axes
from merlin.loader.export.tensor import (
    BOOL,
    TEXT,
    Tensor,
    UnexportableError,
    astype,
    constant,
    given_out,
    retyped,
    where,
)
from merlin.loader.export.thresholds import thresholds
from merlin.loader.export.translation import Translation, translate
from merlin.loader.graph.call import Call, Latest
from merlin.loader.graph.merging import Merge
from merlin.loader.program import Nulls, Step
from merlin.loader.program.codes import Bucket, Code, Find, Hash
from merlin.loader.program.elementwise import Elementwise
from merlin.loader.program.nulls import NullCheck
from merlin.loader.program.stacking import StackColumns
from merlin.loader.program.text import ConvertText, FillText

NO_HASH_OF_TEXT = (
    "ONNX cannot hash strings. Put Categorify first, or give the ids as integers, and train again."
)


@translate.register
def _elementwise(
    instruction: Elementwise, step: Step, graph: Translation, *columns: Column
) -> list[Column]:
    """What `Elementwise.evaluate` does around `apply`."""
    first, *_ = aligned = graph.aligned(step.reads, columns)
    if instruction.sees_nulls:
        return [_with_nulls(instruction, aligned)]
    result, wrong = _applied(instruction, step, [each.operand for each in aligned])
    made = first.holding(result, _valid(instruction, aligned))
    if wrong is not None:
        problem = f"{instruction.problem(step.makes[0].dtype)}. {instruction.remedy}".strip()
        graph.refuse(wrong, made, step.reads[0].name, f"Column {{}} has a value, {problem}")
    if made.valid is None:
        return [made]
    if instruction.blank is not None:
        made = made.holding(result, made.valid, instruction.blank)
    elif first.values.dtype == result.dtype:
        made = made.holding(result, made.valid, first.values)
    else:  # What the nulls hold is converted too.
        values, wrong = _applied(instruction, step, [each.values for each in aligned])
        values = values if wrong is None else where(wrong, 0, values)
        made = replace(made, values=values, unmasked=result)
    return [made.holding(made.values, None) if instruction.nulls is Nulls.FILLED else made]


def _applied(
    instruction: Elementwise, step: Step, reads: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The result, and where it is a fault."""
    operands = [*reads, *map(constant, step.constants)]
    result = cast(Tensor, instruction.apply(xp, *operands))
    return result, cast(Tensor | None, instruction.faults(xp, result, *operands))


def _with_nulls(instruction: Elementwise, columns: list[Column]) -> Column:
    masks = [constant(True) if each.valid is None else each.valid for each in columns]
    operands = [*(each.values for each in columns), *masks]
    result = cast(Tensor, instruction.apply(xp, *operands))
    valid = cast(Tensor, instruction.validity(xp, result, *operands))
    has_no_nulls = valid.value is not None and valid.value.all()
    return columns[0].holding(result, None if has_no_nulls else valid, instruction.blank)


def _valid(instruction: Elementwise, columns: list[Column]) -> Tensor | None:
    missing = cast(Tensor | None, instruction.missing(xp, columns[0].operand))
    return reduce(both, (each.valid for each in columns), None if missing is None else ~missing)


@translate.register
def _hash(instruction: Hash, step: Step, graph: Translation, x: Column) -> list[Column]:
    if x.values.dtype == TEXT:
        raise UnexportableError(NO_HASH_OF_TEXT)
    return _elementwise(instruction, step, graph, x)


@translate.register
def _find(instruction: Find, step: Step, graph: Translation, x: Column) -> list[Column]:
    return [x.holding(graph.find(instruction.index, x.operand), x.valid, instruction.blank)]


@translate.register
def _code(instruction: Code, step: Step, graph: Translation, rows: Column) -> list[Column]:
    """The vocabulary's table holds the codes themselves."""
    find = graph.maker(step.reads[0])
    assert find is not None
    assert isinstance(find.instruction, Find)
    ids = graph.columns[find.reads[0]].operand
    codes = graph.find(find.instruction.index, ids, partial(instruction.apply, np))
    return [rows.holding(codes.viewed_as(instruction.dtype), rows.valid, instruction.blank)]


@translate.register
def _bucket(instruction: Bucket, step: Step, graph: Translation, x: Column) -> list[Column]:
    counts = count_reached(step.constants[0], x.operand)
    if exact := thresholds(step, graph):
        inexact, boundaries = exact
        before, after = (graph.columns[each[0]] for each in (inexact.reads, inexact.makes))
        # What a later step has filled does not come from there.
        is_number = both(after.valid, ~xp.isnan(after.operand))
        counts = where(is_number, count_reached(boundaries, before.operand), counts)
    valid = _valid(instruction, [x])
    return [x.holding(counts.viewed_as(instruction.dtype), valid, instruction.blank)]


@translate.register
def _fill_text(instruction: FillText, step: Step, graph: Translation, x: Column) -> list[Column]:
    return [x.holding(x.holding(x.operand, x.valid, instruction.blank).values, None)]


@translate.register
def _convert_text(
    instruction: ConvertText, step: Step, graph: Translation, x: Column
) -> list[Column]:
    before, after = x.values.dtype, instruction.dtype
    if before == after:
        return [x]
    if before == BOOL:
        text = where(x.operand, constant("true", TEXT), constant("false", TEXT))
        return [x.holding(text, x.valid, "")]
    if before.kind in "iu":
        return [x.holding(_printed(x.operand), x.valid, "")]
    if after.kind not in "iu":
        raise UnexportableError(
            "ONNX prints and parses only integers as we do. Give the column its type with "
            "Dataset(dtypes=) in place of Cast, and fit again."
        )
    text = x.holding(x.operand, x.valid, "0").values
    wide = np.dtype(np.uint64 if after == np.uint64 else np.int64)
    numbers = astype(retyped(retyped(text, wide), np.dtype(np.int64)).viewed_as(wide), after)
    # ONNX Runtime would read "12abc" as 12.
    message = f"Column {{}} has text that is not {after} in plain digits."
    graph.refuse(_printed(numbers) != text, x, step.reads[0].name, message)
    return [x.holding(numbers, x.valid)]


def _printed(integers: Tensor) -> Tensor:
    return retyped(given_out(integers) if integers.dtype == np.uint64 else integers, TEXT)


@translate.register
def _stack(_: StackColumns, step: Step, graph: Translation, *columns: Column) -> list[Column]:
    if columns[0].levels or columns[0].values.ndim > 1:
        parts = graph.aligned(step.reads, columns)
        first, last = parts[0], parts[0].values.ndim
        valid = concat([with_axes(each.all_valid, last + 1) for each in parts], last)
        values = concat([with_axes(each.values, last + 1) for each in parts], last)
    else:
        first, stack = graph.in_full(columns[0]), graph.side_by_side.stack
        valid = stack([constant(True) if each.valid is None else each.valid for each in columns])
        values = stack([each.values for each in columns])
    return [first.holding(values, valid if any(x.valid is not None for x in columns) else None)]


@translate.register
def _null_check(check: NullCheck, step: Step, graph: Translation, *given: Column) -> list[Column]:
    column, *keys = given
    if column.valid is not None:
        keys = [key for key in keys if len(key.levels) == len(column.levels)]
        counted = column.holding(column.values, keys[0].valid if keys else None)
        name = step.reads[0].name
        message = check.message.replace(repr(name), "{}", 1)
        graph.refuse(~column.all_valid, counted, name, message)
    return []


@translate.register(Merge)
@translate.register(Latest)
def _choose(instruction: Any, step: Step, graph: Translation, *versions: Column) -> list[Column]:
    """These give one of their operands, and look inside none."""
    chosen: list[Column] = instruction.evaluate(step, None, *versions)
    return chosen


@translate.register
def _call(_: Call, step: Step, graph: Translation, *columns: Column) -> list[Column]:
    raise UnexportableError(
        "It runs Python code. Write it with Compute or other built-in operators, or move it into "
        "the model."
    )
