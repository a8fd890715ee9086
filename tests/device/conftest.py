"""Each test runs on a device of array-api-strict, and again on a GPU where there is one."""

import pytest

from merlin.loader.arrays.device import CupyDevice
from tests.device.samples import on_gpu, table
from tests.device.strict import StrictDevice
from tests.pipeline.support import write_files


@pytest.fixture
def gpu():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("there is no GPU")
    # The last one, so that work which strays to the default GPU shows up.
    return CupyDevice(cupy.cuda.runtime.getDeviceCount() - 1)


@pytest.fixture
def torch():
    """PyTorch, where it sees a GPU."""
    return on_gpu("torch")


@pytest.fixture
def jax():
    return on_gpu("jax")


@pytest.fixture
def strict():
    """Arrays on this device refuse to become NumPy arrays, or to meet those of another."""
    library = pytest.importorskip("array_api_strict")
    return StrictDevice(library.Device("device1"))


@pytest.fixture(params=["strict", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    rows = table(230, text=True)
    return write_files(tmp_path_factory.mktemp("device") / "rows", [[70, 1], [130, 29]], rows)
