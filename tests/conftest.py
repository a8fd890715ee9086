import atexit
import gc
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from merlin.loader.arrays.device import DEVICE_FINDERS
from tests.device.strict import StrictDevice
from tests.sharing import put_in_order, share_of
from tests.xla import compile_quickly

# Set before any framework is imported: no test may look for a TPU or a cloud's credentials.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # Its gRPC calls would ignore our endpoint.
    TPU_SKIP_MDS_QUERY="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
)
# The models are tiny, so compiling takes longer than running, and idle threads would spin.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
compile_quickly()
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The tests run the kernels, unless they ask for the stand-ins.
os.environ["MERLIN_LOADER_COMPILE"] = "wait"
gc.set_threshold(50_000)
# For the report of a failure, and past `capsys`, which is for what we print ourselves.
logging.basicConfig(stream=sys.__stderr__)
# No test cuts the power, so only the programs that tests start wait for the disk.
os.fsync = os.fstat

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


DEVICE_FINDERS.append(StrictDevice.of)


DEPRECATIONS = ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")
OTHERS_DEPRECATIONS = ("fbgemm_gpu", "lightning", "torchrec")
"""Libraries that use deprecated things themselves, whatever we call."""


def pytest_addoption(parser):
    parser.addoption("--deprecations", action="store_true", help="make deprecations errors")


def pytest_configure(config):
    for category in DEPRECATIONS if config.getoption("deprecations") else ():
        config.addinivalue_line("filterwarnings", f"error::{category}")
        for library in OTHERS_DEPRECATIONS:
            config.addinivalue_line("filterwarnings", rf"default::{category}:{library}(\.|$)")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByShare(LoadFileScheduling):
        _split_scope = staticmethod(share_of)

    return ByShare(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        put_in_order(items)


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """Each full collection would walk the millions of objects that the frameworks import."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure(config):
    """Libraries would report the objects that are still frozen at exit as leaks."""
    atexit.register(_leave if hasattr(config, "workerinput") else gc.unfreeze)


def _leave():
    """A worker has reported all by now, and would take seconds to free the frameworks' objects."""
    atexit.unregister(_leave)
    atexit._run_exitfuncs()
    os._exit(0)


@pytest.fixture(scope="session")
def shared_data():
    """A folder of public data sets beside the checkout, which not every machine has."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder
