"""The rows of a data set on which a graph is tried while it is bound."""

import numpy as np

from merlin.loader.columns import Batch
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.convert import holds
from merlin.loader.columns.rows import concatenate
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.dataset.reader import Reader
from merlin.loader.graph.trial import Sampler
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.sources.specs import ColumnSpec

_SAMPLE_ROWS = (61, 3)
"""Unlike each other and any likely width, so that an axis that depends on the rows shows it."""


def typed_schema(dataset: Dataset, schema: Schema) -> Schema:
    """`schema`, with the data's own type for each column that declares none, and its fills."""
    contents = contents_of(dataset)
    if any(column.dtype is None for column in schema):
        schema = contents.reader(schema).schema
    filled = (each for each in schema if _has_fill(contents, each.name))
    return schema + Schema(
        _with_fill(each, contents.opened[each.name].declared(each)) for each in filled
    )


def _has_fill(contents: Contents, name: str) -> bool:
    return name in contents.opened and contents.opened[name].fill is not None


def _with_fill(column: ColumnSchema, spec: ColumnSpec) -> ColumnSchema:
    if spec.fill is None or not holds(spec.dtype, spec.fill):
        return column
    is_general = not spec.fill_is_named and spec.fill != column.facts.fill
    return column.with_facts(
        fill=spec.fill,
        is_fill_general=is_general or (column.facts.is_fill_general and not spec.fill_is_named),
    )


def samplers(dataset: Dataset, schema: Schema) -> tuple[Sampler, Sampler]:
    """What gives real rows, and what gives none."""
    contents = contents_of(dataset)
    return (
        lambda names: _samples(contents.reader(schema.select_by_name(names))),
        lambda names: [contents.reader(schema.select_by_name(names)).empty()],
    )


def _samples(reader: Reader) -> list[Batch]:
    """Two batches from the first rows, which are repeated if there are too few."""
    wanted, parts = sum(_SAMPLE_ROWS), [reader.empty()]
    reader.check_fits(wanted)
    for group, rows in enumerate(reader.group_rows):
        if rows:
            parts.append(next(filter(lambda part: part.num_rows, reader.stream(group, wanted))))
            if len(parts) > 4 or sum(part.num_rows for part in parts) >= wanted:
                break
    head = concatenate(parts)
    order = np.arange(wanted) % head.num_rows if head.num_rows else np.arange(0)
    return [
        Batch.unchecked({name: head[name].take(rows) for name in head}, len(rows), Randomness((0,)))
        for rows in np.split(order, _SAMPLE_ROWS[:1])
    ]
