"""`EmbeddingOperator`, with a table that no longer changes."""

from typing import Any

import numpy as np

from merlin.loader import arrays
from merlin.loader.columns.convert import holds
from merlin.loader.export import array_api as xp
from merlin.loader.export.columns import (
    Column,
    as_lists,
    both,
    cut,
    padded,
    sum_lists,
    valid_spans,
)
from merlin.loader.export.shaping import fixed, reduced, take_from, with_axes
from merlin.loader.export.tensor import (
    FLOAT64,
    INT64,
    UINT64,
    Tensor,
    UnexportableError,
    astype,
    constant,
    where,
)
from merlin.loader.export.translation import Translation, translate
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pad import Pad
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.ops.schemas import keeps_last
from merlin.loader.program import Step
from merlin.loader.schema import ColumnSchema
from merlin.loader.tables.adapters.numpy import NumpyTable
from merlin.loader.tables.table import Table


@translate.register
def _embed(
    operator: EmbeddingOperator, step: Step, graph: Translation, *columns: Column
) -> list[Column]:
    (index, table, unknown), options = operator.lookup, operator.config()
    if table.live:
        raise UnexportableError(
            "Its table may still be trained. Give the trained vectors as a NumPy array, or look "
            "them up in the model."
        )
    ids, *weights = graph.aligned(step.reads, columns)
    if options["max_sequence_length"] is not None:
        ids = _sequences(ids, step.reads[0].schema, options)
    rows, is_counted = _rows(operator, ids, step.reads[0].name, graph)
    is_known = is_counted & (rows >= 0)
    others = constant(0, table.dtype)
    if index is not None and unknown.any():
        others = where(with_axes(is_counted, rows.ndim + 1), constant(unknown), others)
    vectors = take_from(_array(table, unknown), where(is_known, rows, 0))
    vectors = where(with_axes(is_known, vectors.ndim), vectors, others)
    if not options["combiner"]:
        return [ids.holding(vectors, ids.valid)]
    terms = astype(is_counted, FLOAT64)
    for each in weights:
        terms = where(both(each.valid, is_counted), astype(each.operand, FLOAT64), 0)
    dtype = step.makes[0].dtype
    vectors = astype(vectors, dtype)
    if weights:
        vectors = vectors * with_axes(astype(terms, dtype), vectors.ndim)
    sums = _sums(ids, vectors)
    if options["combiner"] != "sum":
        totals = _sums(ids, terms * terms if options["combiner"] == "sqrtn" else terms)
        totals = where(totals == 0, np.inf, totals)
        divisors = astype(xp.sqrt(totals) if options["combiner"] == "sqrtn" else totals, dtype)
        sums = sums / with_axes(divisors, sums.ndim)
    levels = ids.levels if rows.ndim > 1 else ids.levels[:-1]
    return [Column(sums, None, levels, ids.sources)]


def _sequences(ids: Column, described: ColumnSchema, options: dict[str, Any]) -> Column:
    size, last = options["max_sequence_length"], keeps_last(described, options["keep"])
    lists = as_lists(ids, 1)
    if described.facts.is_padded and not (options["count_padding"] or described.is_ragged):
        # A list moves only as far as it must, as in `sharded/routing/sequences.py`.
        starts, stops = valid_spans(ids)
        excess = xp.maximum(stops - size, 0)
        first = excess if last else xp.minimum(excess, starts)
        lists = cut(lists, first, xp.minimum(first + size, *fixed(ids.values.shape[1:])))
    return padded(lists, Pad(size, 0, False, last))


def _rows(
    operator: EmbeddingOperator, ids: Column, name: str, graph: Translation
) -> tuple[Tensor, Tensor]:
    """Each id's row, which is negative if it has none, and where the ids are not absent."""
    (index, table, _), options, values = operator.lookup, operator.config(), ids.operand
    valid = ids.all_valid
    if index is None:
        rows, size = astype(values, INT64), table.shape[0]
        is_past = values >= size if values.dtype == UINT64 else rows >= size
        message = f"Column {{}} has an id past the end of its table of {size} rows."
        graph.refuse(is_past, ids, name, message)
        return rows, valid & (rows >= 0) & ~is_past
    is_unknown = (rows := graph.find(index, values)) < 0
    if options["absent_id"] is not None and holds(values.dtype, options["absent_id"]):
        valid = valid & ~(is_unknown & (values == options["absent_id"]))
    if options["on_unknown"] == "raise":
        graph.refuse(is_unknown & valid, ids, name, "Column {} has ids that id_lookup_table lacks.")
    return rows, valid & ~is_unknown if options["on_unknown"] == "skip" else valid


def _sums(ids: Column, parts: Tensor) -> Tensor:
    """Along the last axis of the ids, be it ragged or dense. A scalar is a bag of one."""
    if ids.values.ndim > 1:
        return reduced("Sum", parts, ids.values.ndim - 1)
    if not ids.levels:
        return parts
    return sum_lists(parts, ids.levels[-1])


def _array(table: Table, unknown: HostArray) -> HostArray:
    """With a row to take even if it has none. A mapped table stays mapped."""
    if not table.shape[0]:
        return unknown[None]
    if isinstance(table, NumpyTable) and table.array.dtype == table.dtype:
        return table.array
    rows = table.backend.device.put(np.arange(table.shape[0]))
    return arrays.to_numpy(table.gather(rows, unknown))
