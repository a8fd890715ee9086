"""Runs a graph on one batch, without a loader."""

from merlin.loader.arrays.deferred import resolved
from merlin.loader.columns import Batch
from merlin.loader.columns.conform import conform
from merlin.loader.columns.convert import is_vacant
from merlin.loader.columns.leaves import describe, leaf, map_arrays, owned
from merlin.loader.graph.binder import Binder
from merlin.loader.graph.node import ColumnSelector, Drop, Node
from merlin.loader.schema import Schema, Tags


def transform(node: Node, batch: Batch, schema: Schema | None) -> Batch:
    """The batch is its own trial, so each operator runs exactly once."""
    if schema is None:
        _refuse_tags(node)
    known = Schema(() if schema is None else schema)
    batch = batch._with(
        {name: conform(each.cpu(), known.get(name)) for name, each in batch.items()}
    )

    def sample(names: list[str]) -> list[Batch]:
        return [batch._with({name: batch[name] for name in names})]

    binder = Binder(_describe(batch, known), sample, sample)
    view = binder.bind(node)
    passed = [name for name, step in view.sources.items() if step == 0]
    (evaluation,) = binder.trial.run(binder.steps, passed)
    result = evaluation.batch(view.sources)
    return result._with({name: map_arrays(owned(each), resolved) for name, each in result.items()})


def _refuse_tags(root: Node) -> None:
    """Without a schema no input has tags, so the selection would be silently empty."""
    waiting, seen = [root], set()
    while waiting:
        if id(node := waiting.pop()) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, ColumnSelector) and node.tags:
            raise ValueError(f"Selecting {node.tags} needs transform(batch, loader.input_schema).")
        waiting += (node.parent, node.dropped) if isinstance(node, Drop) else node._parents()


def _describe(batch: Batch, known: Schema) -> Schema:
    """The known columns in their order, less the targets that a request lacks, then any others."""
    schema = Schema(each for each in known if each.name in batch or Tags.TARGET not in each.tags)
    for name, column in batch.items():
        stated = known.get(name)
        if stated is None or stated.dtype is None:
            dtype = None if is_vacant(leaf(column)) else column.dtype
            found = stated or describe(name, column)
            schema[name] = found.with_shape(column.shape).with_dtype(dtype)
    return schema
