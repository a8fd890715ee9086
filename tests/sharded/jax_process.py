"""One of two JAX processes that train on a mesh: `python -m` this with PORT and FOLDER."""

import os
import sys
from functools import partial
from pathlib import Path

import jax
import pytest
from jaxlib import _jax

from merlin.loader.sharded import Adagrad
from merlin.loader.sharded.jax import ShardedEmbedding
from tests.sharded.cases import IDS, tpu_features

rank, address, folder = int(os.environ["RANK"]), f"127.0.0.1:{sys.argv[1]}", Path(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
# JAX has no option for this, and would listen on the address of the machine's name.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)

with pytest.raises(ValueError, match="needs max_ids_per_partition"):
    ShardedEmbedding(tpu_features())
sharded = ShardedEmbedding(tpu_features(max_ids_per_partition=4), Adagrad(0.1))
state = sharded.load(folder)
routed = sharded.preprocess({name: lists[2 * rank : 2 * rank + 2] for name, lists in IDS.items()})
with pytest.raises(ValueError, match="distribute"):
    sharded.lookup(state, routed)


@partial(jax.jit, donate_argnums=0)
def step(state, routed):
    scale = 1 + jax.numpy.arange(4)[:, None]  # Tells the rows of the global batch apart.
    gradients = {name: scale * each for name, each in sharded.lookup(state, routed).items()}
    return sharded.apply_gradients(state, routed, gradients)


for _ in range(2):
    state = step(state, sharded.distribute(routed))
with pytest.raises(RuntimeError if rank else NotADirectoryError):
    sharded.save(folder / "sharded-tables.json", state)
sharded.save(folder, state)
jax.distributed.shutdown()
