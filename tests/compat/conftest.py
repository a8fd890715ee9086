import importlib
import warnings

import pytest


@pytest.fixture(scope="session")
def core():
    """The `merlin` namespace with merlin-core's packages imported; `make test-merlin` has them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of each framework that is not installed.
        pytest.importorskip("merlin.schema")
        for name in ("io", "dag.ops", "dag.ops.rename", "schema.io.tensorflow_metadata", "table"):
            importlib.import_module(f"merlin.{name}")
    return importlib.import_module("merlin")
