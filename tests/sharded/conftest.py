import pytest

from tests.sharded.engines import ENGINES, ON_GPU, SOME_LAYOUTS


@pytest.fixture(params=ENGINES + ON_GPU)
def engine(request):
    return request.param


@pytest.fixture(params=[1, 2, 3, 4, 8])
def shards(request):
    return request.param


@pytest.fixture(params=["mod", "div", "table", "auto"])
def sharding(request):
    return request.param


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture(scope="module")
def keras(tf):
    return pytest.importorskip("keras")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def make(torch):
    """The PyTorch engine's class."""
    from merlin.loader.sharded.torch import ShardedEmbedding

    return ShardedEmbedding


def pytest_collection_modifyitems(items):
    """Leave out the part of the grid that `SOME_LAYOUTS` does not list for an engine."""

    def wanted(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if not {"engine", "shards", "sharding"} <= set(parameters):
            return True
        layouts = SOME_LAYOUTS.get(parameters["engine"])
        return layouts is None or (parameters["shards"], parameters["sharding"]) in layouts

    items[:] = filter(wanted, items)
