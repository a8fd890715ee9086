"""The same data on the host and on a device, and ways to compare what loaders make of them."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, Dataset, ListColumn, LoaderBase, arrays
from merlin.loader.columns import Column
from merlin.loader.columns.backends import backend_on
from merlin.loader.columns.leaves import all_offsets, leaf, valid_values
from merlin.loader.dataset.dataset import contents_of

IDS = np.random.default_rng(1).permutation(50)[:40] - 5
VECTORS = np.random.default_rng(2).standard_normal((50, 3)).astype(np.float32)


def has_gpu(framework):
    module = pytest.importorskip(framework)
    if framework == "torch":
        return module.cuda.is_available()
    if framework == "jax":
        return module.default_backend() == "gpu"
    return bool(module.config.list_physical_devices("GPU"))


def on_gpu(framework):
    """The framework's module. Skips the test unless that sees a GPU."""
    if not has_gpu(framework):
        pytest.skip(f"{framework} sees no GPU")
    return pytest.importorskip(framework)


def table(rows, text=False):
    rng = np.random.default_rng(0)

    def some_null(values):
        return pa.array(values, mask=rng.random(len(values)) < 0.2)

    def offsets(count):
        return np.cumsum([0, *rng.choice([0, 1, 2, 5, 40], count, p=[0.2, 0.3, 0.3, 0.15, 0.05])])

    bounds, outer = offsets(rows), offsets(rows)
    inner = offsets(outer[-1])
    prices = np.where(rng.random(rows) < 0.1, np.nan, rng.random(rows) * 9).astype(np.float32)
    columns = {
        "id": np.arange(rows),
        "item": some_null(rng.integers(0, 50, rows, np.int32)),
        "price": some_null(prices),
        "hash": rng.integers(0, 2**64, rows, np.uint64),
        "flag": rng.random(rows) < 0.5,
        "point": pa.FixedSizeListArray.from_arrays(rng.random(2 * rows), 2),
        "history": pa.ListArray.from_arrays(bounds, some_null(rng.integers(0, 50, bounds[-1]))),
        "dwell": pa.ListArray.from_arrays(bounds, some_null(rng.random(bounds[-1]))),
        "visits": pa.ListArray.from_arrays(
            outer, pa.ListArray.from_arrays(inner, rng.integers(0, 50, inner[-1], np.int16))
        ),
        "label": rng.integers(0, 2, rows, np.int8),
    }
    if text:
        columns["city"] = rng.choice(["Oslo", "Lima", "Pune"], rows)
        columns["words"] = pa.ListArray.from_arrays(bounds, rng.choice(["a", "bc"], bounds[-1]))
        columns["time"] = np.arange(rows).astype("M8[ms]")
    return pa.table(columns)


def to_device(column, device):
    return backend_on(device).move(column)


def both(device, rows=101, **options):
    """Equal data sets: of NumPy columns, and of columns on `device`."""
    source = table(rows)
    columns = Batch({name: source[name] for name in source.column_names})
    moved = {name: to_device(column, device) for name, column in columns.items()}
    options = {"targets": "label", "fill_null": {"item": 7, "history": 0}} | options
    return Dataset(dict(columns), **options), Dataset(moved, **options)


def read_onto(device, dataset):
    """`dataset` as `engine="cudf"` reads the columns that cuDF leaves to the host."""
    return Dataset(replace(contents_of(dataset), device=device))


def assert_same(found, expected):
    """Steps, or any part of them. Floats may differ by rounding; everything else is exact."""
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict | Batch):
        assert list(found) == list(expected)
        for name in expected:
            try:
                assert_same(found[name], expected[name])
            except AssertionError as error:
                error.add_note(f"In {name!r}.")
                raise
    elif isinstance(expected, Column):
        assert isinstance(found, ListColumn) == isinstance(expected, ListColumn)
        assert_same(_arrays_of(found.cpu()), _arrays_of(expected.cpu()))
    elif expected is None:
        assert found is None
    else:
        found, expected = arrays.to_numpy(found), arrays.to_numpy(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(found, expected)


def assert_same_batches(host, moved, batch_size=16, **options):
    expected = list(LoaderBase(host, batch_size, **options))
    assert expected
    assert_same(list(LoaderBase(moved, batch_size, **options)), expected)


@contextlib.contextmanager
def downloads(device):
    """Notes the size of each array that is copied from `device` to the host."""
    sizes, get = [], type(device).get

    def noting(self, array):
        sizes.append(array.size)
        return get(self, array)

    with mock.patch.object(type(device), "get", noting):
        yield sizes


def _arrays_of(column):
    values, valid = leaf(column).values, valid_values(column)
    return [values, np.ones(values.shape, bool) if valid is None else valid, *all_offsets(column)]
