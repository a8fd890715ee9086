"""Sharded tables on torch.distributed."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Install PyTorch with: pip install 'merlin-loader[torch]'")
    raise

from merlin.loader.sharded.torch.embedding import ShardedEmbedding

__all__ = ["ShardedEmbedding"]
