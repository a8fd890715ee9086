"""Sharded tables in NumPy arrays."""

from merlin.loader.sharded.numpy.embedding import ShardedEmbedding

__all__ = ["ShardedEmbedding"]
