"""Runs a graph on one batch, without a loader."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import library_of
from merlin.loader.arrays.deferred import resolved
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.conform import conform
from merlin.loader.columns.convert import all_null
from merlin.loader.columns.flat import flat_names
from merlin.loader.columns.leaves import all_offsets, describe, leaf, map_arrays, nest, owned
from merlin.loader.graph.binder import Binder
from merlin.loader.graph.node import ColumnSelector, Node, all_nodes
from merlin.loader.io.types.fields import time_unit
from merlin.loader.io.types.sizes import innermost
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.column_schema import TIME_UNIT


def transform(node: Node, request: Mapping[str, Any], schema: Schema | None) -> Batch:
    """The batch is its own trial, so each operator runs exactly once."""
    if schema is None:
        _refuse_tags(node)
    batch, known = Batch(request), Schema(() if schema is None else schema)
    columns = {name: column.cpu() for name, column in batch.items()}
    for name, column in columns.items():
        if name in known:
            if known[name].dtype == object != column.dtype or TIME_UNIT in known[name].properties:
                given = request.get(name, request.get(flat_names(name, 1)[0]))
                column = _in_trained_unit(column, known[name], given)
            columns[name] = conform(column, known[name])
    batch = batch.with_columns(columns)

    def sample(names: list[str]) -> list[Batch]:
        return [batch.with_columns({name: batch[name] for name in names})]

    binder = Binder(_describe(batch, known, request), sample, sample, graph=node)
    view = binder.bind(node)
    passed = [name for name, step in view.sources.items() if step == 0]
    (evaluation,) = binder.trial.run(binder.steps, passed)
    result = evaluation.batch(view.sources)
    return result.with_columns(
        {name: map_arrays(owned(each), resolved) for name, each in result.items()}
    )


def _in_trained_unit(column: Column, schema: ColumnSchema, given: Any) -> Column:
    """A batch holds times as integers, so their unit must be found from what was `given`."""
    if (unit := _unit_of(given)) is None:
        return column
    if schema.dtype == object:
        raise ValueError(f"Column {schema.name!r} holds text, but got times. Send them as text.")
    values = leaf(column)
    times = values.numbers.astype(np.int64).view(f"m8[{unit}]")
    counts = times.astype(f"m8[{schema.properties[TIME_UNIT]}]").view(np.int64)
    return nest(values.with_values(counts), all_offsets(column))


def _unit_of(given: Any) -> str | None:
    if isinstance(given, Column) or library_of(given):
        return None
    try:
        array = pa.array(given.ravel() if isinstance(given, np.ndarray) else given)
    except (pa.ArrowException, TypeError, OverflowError):
        return None
    return time_unit(innermost(array).type)


def _refuse_tags(root: Node) -> None:
    """Without a schema no input has tags, so the selection would be silently empty."""
    for node in all_nodes(root):
        if isinstance(node, ColumnSelector) and node.tags:
            raise ValueError(f"Selecting {node.tags} needs transform(batch, loader.input_schema).")


def _describe(batch: Batch, known: Schema, request: Mapping[str, Any]) -> Schema:
    """The known columns in their order, less the targets that a request lacks, then any others."""
    schema = Schema(each for each in known if each.name in batch or Tags.TARGET not in each.tags)
    for name, column in batch.items():
        stated = known.get(name)
        if stated is None or stated.dtype is None:
            dtype = None if all_null(leaf(column)) else column.dtype
            found = stated or describe(name, column)
            if (
                column.dtype.kind == "i"
                and stated is None
                and (unit := _unit_of(request.get(name)))
            ):
                found = found.with_properties({TIME_UNIT: unit})
            schema[name] = found.with_shape(column.shape).with_dtype(dtype)
    return schema
