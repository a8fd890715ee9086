"""Sharded tables on torch.distributed."""

from merlin.loader.extras import install_command

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note(f"Install PyTorch with: {install_command('torch')}")
    raise

from merlin.loader.sharded.torch.embedding import ShardedEmbedding

__all__ = ["ShardedEmbedding"]
