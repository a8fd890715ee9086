"""One face for every engine, so that the same tests run on all of them.

An engine is a function `(features, optimizer, shards, **options)`. What it returns has the NumPy
engine's methods and attributes, with NumPy arrays going in and out. To add one, write its adapter
and list it in `ENGINES`.
"""

import pytest

from merlin.loader.sharded import ShardedEmbedding
from tests.sharded.adapters import JaxEngine, KerasEngine
from tests.sharded.torch_ranks import CudaEngine, TorchEngine

ENGINES = [
    pytest.param(ShardedEmbedding, id="numpy"),
    pytest.param(JaxEngine, id="jax", marks=pytest.mark.heavy),
    pytest.param(KerasEngine, id="keras", marks=pytest.mark.heavy),
    pytest.param(TorchEngine, id="torch", marks=pytest.mark.heavy),
]
ON_GPU = [pytest.param(CudaEngine, id="cuda", marks=[pytest.mark.heavy, pytest.mark.gpu])]

# These engines are slow to set up for each shard count and layout, so they take a sample of them.
SOME_LAYOUTS = {
    JaxEngine: [(3, "mod")],
    KerasEngine: [(3, "div"), (4, "table")],
    TorchEngine: [(1, "auto"), (2, "div"), (3, "mod"), (4, "table")],
    CudaEngine: [(1, "auto"), (3, "mod")],
}
