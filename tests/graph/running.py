"""Ways to run a graph, and to compare what comes out."""

import pyarrow as pa

from merlin.loader import Batch, ColumnSelector, Dataset, LoaderBase
from merlin.loader.columns.leaves import all_offsets, leaf, valid_values
from tests.equality import assert_equal


def with_nulls(column):
    """The rows as Python lists, with None for what is not valid."""
    values, valid = leaf(column).values.astype(object), valid_values(column)
    if valid is not None:
        values[~valid] = None
    items = values.tolist()
    for offsets in reversed(all_offsets(column)):
        items = [items[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)]
    return items


def make_loader(data, transforms, batch_size=1000, targets=None, **options):
    dataset = data if isinstance(data, Dataset) else Dataset(pa.table(data), targets=targets)
    return LoaderBase(dataset, batch_size, transforms=transforms, num_threads=2, **options)


def steps_of(loader):
    return list(loader)


def load(data, transforms, **options):
    """The features of a one-step loader, which must be writable and as its schema says."""
    loader = make_loader(data, transforms, **options)
    ((features, _),) = steps_of(loader)
    for name, column in features.items():
        schema = loader.output_schema[name]
        assert (column.dtype, column.shape[1:]) == (schema.dtype, schema.shape[1:]), name
        assert leaf(column).values.flags.writeable, name
    return features


def apply(operator, values):
    """The operator's result for one column, without a loader."""
    return (ColumnSelector("x") >> operator).transform(Batch({"x": values}))["x"]


def assert_same(left, right):
    assert (left.dtype, left.shape) == (right.dtype, right.shape)
    assert_equal(left.to_list(), right.to_list())
    assert_equal(with_nulls(left), with_nulls(right))
