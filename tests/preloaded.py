"""What the server of `processes.py` imports once, for all the processes that it starts."""

# ruff: noqa: F401

import gc
import os
from contextlib import suppress

from tests.xla import compile_quickly

os.environ.update(OMP_NUM_THREADS="1")  # Libraries read this on import.
gc.set_threshold(50_000)
compile_quickly()
with suppress(ModuleNotFoundError):
    import dask.dataframe
    import distributed
    import jax
    import pytest
    import torch._dynamo  # Every optimizer imports this.
    import torch.distributed.checkpoint
    from numba.core.registry import cpu_target

    import merlin.loader.torch

    cpu_target.target_context.refresh()  # The imports that the first kernel would make.
gc.freeze()
