import numpy as np

from merlin.loader import Batch, LoaderBase
from merlin.loader.columns.leaves import valid_values
from tests.equality import assert_equal


def loaded(dataset, transforms):
    """All the columns that a loader gives, targets included, in one batch."""
    loader = LoaderBase(dataset, max(1, dataset.num_rows), transforms=transforms)
    (features, targets), *_ = loader
    names = [name for name in loader.output_schema.column_names if name not in features]
    return dict(features) | dict(Batch({names[0]: targets} if len(names) == 1 else targets or {}))


def lists(columns):
    return {name: column.to_list() for name, column in columns.items()}


def assert_same(served, trained):
    assert set(served) == set(trained)
    for name, theirs in trained.items():
        ours = served[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        assert_equal(ours.to_list(), theirs.to_list(), name)
        valid = [valid_values(each) for each in (ours, theirs)]
        assert len({() if v is None else tuple(np.flatnonzero(~v)) for v in valid}) == 1, name
