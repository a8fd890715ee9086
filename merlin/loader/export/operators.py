"""The operators that are instructions of their own: on lists, hashes, and tables of features."""

from dataclasses import replace
from functools import reduce
from typing import cast

import numpy as np

from merlin.loader import columns as host
from merlin.loader.arrays import Strings
from merlin.loader.columns.leaves import all_offsets, leaf, valid_values
from merlin.loader.export import array_api as xp
from merlin.loader.export.columns import (
    Column,
    as_declared,
    as_lists,
    both,
    cut,
    padded,
    sliced,
    spread,
    take_rows,
    valid_spans,
)
from merlin.loader.export.instructions import NO_HASH_OF_TEXT
from merlin.loader.export.lookup import count_reached
from merlin.loader.export.shaping import any_beyond, take_from
from merlin.loader.export.tensor import (
    FLOAT64,
    INT64,
    TEXT,
    UINT64,
    Tensor,
    UnexportableError,
    astype,
    constant,
    where,
)
from merlin.loader.export.translation import Translation, translate
from merlin.loader.kernels.lookup import ABSENT
from merlin.loader.ops import (
    CountEncoding,
    HashedCross,
    JoinExternal,
    Padding,
    Preprocess,
    TargetEncoding,
)
from merlin.loader.ops.codes import AsIds
from merlin.loader.ops.encodings import Folds
from merlin.loader.ops.lists import SliceLists
from merlin.loader.ops.padding import MaskOfPadded
from merlin.loader.program import Step
from merlin.loader.program.codes import scrambled


def as_ids(x: Column, name: str, graph: Translation) -> Column:
    """As in `tables/ids.py`."""
    values = x.operand
    if values.dtype.kind == "f":
        x = x.holding(values, both(x.valid, ~xp.isnan(values)))
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        message = "Column {} has an id that is not whole, or may have been rounded."
        graph.refuse((values != xp.floor(values)) | (xp.abs(values) >= exact), x, name, message)
    return x.holding(astype(values, INT64), x.valid, 0) if values.dtype.kind in "bf" else x


@translate.register
def _as_ids(_: AsIds, step: Step, graph: Translation, x: Column) -> list[Column]:
    return [as_ids(x, step.reads[0].name, graph)]


@translate.register
def _slice(instruction: SliceLists, step: Step, graph: Translation, x: Column) -> list[Column]:
    lists = sliced(as_lists(x, 1), instruction.start, instruction.end)
    return [as_declared(lists, step.makes[0].schema.shape)]


@translate.register
def _pad(operator: Padding, step: Step, graph: Translation, x: Column) -> list[Column]:
    described, result = step.reads[0].schema, step.makes[0].schema
    x = x.holding(astype(x.values, step.makes[0].dtype), x.valid)
    if described.facts.is_padded and not described.is_ragged:
        x = cut(as_lists(x, 1), *valid_spans(x))
    outer = 0 if operator.config()["axes"] == "ragged" else len(described.facts.fixed_sizes)
    lists = as_lists(x, len(operator.sizes(described)))
    return [as_declared(padded(lists, operator.pad_for(described), outer), result.shape)]


@translate.register
def _mask(_: MaskOfPadded, step: Step, graph: Translation, x: Column) -> list[Column]:
    return [x.holding(any_beyond(x.all_valid, len(step.makes[0].schema.shape)), None)]


@translate.register
def _cross(operator: HashedCross, step: Step, graph: Translation, *given: Column) -> list[Column]:
    columns = graph.aligned(step.reads, given)
    widest = max(columns, key=lambda each: len(each.levels) + each.values.ndim)
    parts = []
    for value, x in zip(step.reads, columns, strict=True):
        if not value.schema.is_list:
            x = x.moved(lambda by_row: spread(by_row, widest), widest.levels)
        parts.append(as_ids(x, value.name, graph))
    buckets = _hash_together(parts) % operator.buckets.size
    valid = reduce(both, (each.valid for each in parts))
    return [widest.holding(astype(buckets, INT64), valid, operator.buckets.null)]


@translate.register
def _folds(folds: Folds, step: Step, graph: Translation, *columns: Column) -> list[Column]:
    if len(columns) < len(folds.by):
        return []  # `_target` needs no column to use all the folds.
    first, *_ = parts = graph.together(columns)
    return [first.holding(astype(_hash_together(parts) % folds.count, INT64), None)]


def _hash_together(columns: list[Column]) -> Tensor:
    """As in `ops/hashed_cross.py`."""
    hashes = constant(0, UINT64)
    for column in columns:
        values, valid = column.operand, column.valid
        if values.dtype == TEXT:
            raise UnexportableError(NO_HASH_OF_TEXT)
        if values.dtype.kind == "f":
            values, valid = _bits(astype(values, FLOAT64)), both(valid, ~xp.isnan(values))
        own = scrambled(values)
        hashes = cast(Tensor, scrambled(hashes + (own if valid is None else where(valid, own, 0))))
    return hashes


def _bits(x: Tensor) -> Tensor:
    """Those of each float64, with 0 for -0. ONNX cannot view one type as another."""
    size, powers = xp.abs(x), 2.0 ** np.arange(-1022, 1024)
    place = xp.maximum(count_reached(powers, size) - 1, 0)
    # The leading 1 of the digits, which only the smallest numbers lack, adds to the exponent.
    digits = where(xp.isinf(size), 2.0, size / take_from(powers, place)) * 2.0**52
    return place * 2**52 + astype(digits, INT64) + where(x < 0, constant(-(2**63)), 0)


@translate.register
def _count(operator: CountEncoding, step: Step, graph: Translation, x: Column) -> list[Column]:
    index, counts = operator.lookup_of(name := step.reads[0].name)
    ids = as_ids(x, name, graph)
    return [ids.holding(graph.find(index, ids.operand, counts.__getitem__), ids.valid, 0)]


@translate.register
def _target(
    operator: TargetEncoding, step: Step, graph: Translation, *columns: Column
) -> list[Column]:
    index, means = operator.lookup_of(name := step.reads[0].name)
    x, *folds = graph.together(columns)
    ids = as_ids(x, name, graph)
    places = _places(graph.find(index, ids.operand), ids)
    if folds:
        places = places * means.shape[1] + spread(folds[0].values, x)
    tables = (means if folds else means[:, -1:]).reshape(-1, means.shape[2]).T
    return [ids.holding(take_from(table, places), ids.valid) for table in tables]


@translate.register
def _join(operator: JoinExternal, step: Step, graph: Translation, *given: Column) -> list[Column]:
    index, table = operator.lookup
    keys = [
        as_ids(as_lists(x, len(value.schema.shape) - 1), value.name, graph)
        for value, x in zip(step.reads, graph.together(given), strict=True)
    ]
    digits = [graph.find(part, x.operand) for part, x in zip(index.parts, keys, strict=True)]
    ids, places = keys[0], reduce(xp.minimum, digits)
    if index.whole is not None:
        places = where(places < 0, places, graph.find(index.whole, index.codes(digits)))
    if (valid := reduce(both, (x.valid for x in keys))) is not None:
        places = where(valid, places, ABSENT)
    places = where(places < 0, places + len(table[0]), places)
    joined = []
    for value, column in zip(step.makes, table, strict=True):
        rows = take_rows(_constant_column(column), places)
        rows = replace(rows, levels=ids.levels + rows.levels, sources=ids.sources)
        joined.append(as_declared(rows, value.schema.shape))
    return joined


def _places(found: Tensor, ids: Column) -> Tensor:
    """A null is like an unknown id, whose row is the last."""
    return found if ids.valid is None else where(ids.valid, found, -1)


def _constant_column(column: host.Column) -> Column:
    values, valid = leaf(column).stored, valid_values(column)
    if isinstance(values, Strings):
        values = values.objects
    masks = None if valid is None else constant(valid)
    return Column(constant(values), masks, tuple(map(constant, all_offsets(column))), frozenset())


@translate.register
def _preprocess(_: Preprocess, step: Step, graph: Translation, *columns: Column) -> list[Column]:
    raise UnexportableError(
        "It routes ids to tables that are being trained. Give it to the loader after the "
        "workflow, and serve the tables' export with EmbeddingOperator.from_file."
    )
