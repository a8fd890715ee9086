"""One face for every engine, so that the same tests run on all of them.

An engine is a function `(features, optimizer, shards, **options)`. What it returns has the NumPy
engine's `preprocess`, `lookup`, `apply_gradients`, `weights`, `slots`, `save`, `load` and `step`,
with NumPy arrays going in and out. To add one, write its adapter and list it in `ENGINES`.
"""

import pytest

from merlin.loader.sharded import ShardedEmbedding

ENGINES = [
    pytest.param(ShardedEmbedding, id="numpy"),
]
