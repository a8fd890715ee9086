import importlib

import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase
from tests.loaders.data import table

FRAMEWORKS = [
    pytest.param(name, marks=pytest.mark.heavy) for name in ("torch", "tensorflow", "jax")
]


def loader_class(name):
    if name == "numpy":
        return LoaderBase
    pytest.importorskip(name)
    return importlib.import_module(f"merlin.loader.{name}").Loader


@pytest.fixture(params=["numpy", *FRAMEWORKS])
def kind(request):
    """Each of the four loaders' names."""
    return request.param


@pytest.fixture
def make(kind):
    """Each of the four loaders."""
    return loader_class(kind)


@pytest.fixture
def torch_loader():
    return loader_class("torch")


@pytest.fixture
def tf_loader():
    return loader_class("tensorflow")


@pytest.fixture
def jax_loader():
    return loader_class("jax")


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    """23 rows in row groups of 7, 1, 13 and 2."""
    path, rows = tmp_path_factory.mktemp("loaders") / "rows.parquet", table()
    with pq.ParquetWriter(path, rows.schema) as writer:
        for start, size in (0, 7), (7, 1), (8, 13), (21, 2):
            writer.write_table(rows.slice(start, size))
    return path


@pytest.fixture
def data(path):
    return Dataset(path, targets="label")


@pytest.fixture
def dense(path):
    return Dataset(path, columns=["id", "price", "label"], targets="label")
