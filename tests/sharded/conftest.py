import pytest

from tests.sharded.engines import ENGINES


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(params=[1, 2, 3, 4, 8])
def shards(request):
    return request.param


@pytest.fixture(params=["mod", "div", "table", "auto"])
def sharding(request):
    return request.param
