"""Sharded tables on a JAX mesh. Importing this makes routed ids a pytree."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Install JAX with: pip install 'merlin-loader[jax]'")
    raise

from merlin.loader.sharded.jax.embedding import ShardedEmbedding, State

__all__ = ["ShardedEmbedding", "State"]
