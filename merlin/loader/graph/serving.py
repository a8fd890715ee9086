"""Runs a graph on one batch, without a loader."""

from dataclasses import replace

from merlin.loader.arrays.deferred import resolved
from merlin.loader.columns import Batch
from merlin.loader.columns.leaves import describe, leaf, map_arrays
from merlin.loader.graph.binder import Binder
from merlin.loader.graph.node import Node
from merlin.loader.schema import Schema


def transform(node: Node, batch: Batch, schema: Schema | None) -> Batch:
    """The batch is its own trial, so each operator runs exactly once."""
    columns = {name: column.cpu() for name, column in batch.items()}
    batch = Batch._of(columns, batch.num_rows, batch._randomness, batch.extras)
    binder = Binder(_describe(batch, schema or Schema()), lambda _: [batch], lambda _: [batch])
    view = binder.bind(node)
    (evaluation,) = binder.trial.run(binder.steps)
    result = evaluation.batch(view.sources)
    result._columns = {name: map_arrays(column, resolved) for name, column in result.items()}
    return result


def _describe(batch: Batch, known: Schema) -> Schema:
    schema = Schema()
    for name, column in batch.items():
        found = describe(name, column)
        if not len(leaf(column)):  # Empty Python lists have no type to hold against an operator.
            found = replace(found, dtype=None)
        if name in known:
            found = found.with_tags(known[name].tags).with_properties(known[name].properties)
        schema[name] = found
    return schema
