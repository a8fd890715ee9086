"""Sharded tables on a JAX mesh. Importing this makes routed ids a pytree."""

from merlin.loader.extras import install_command

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note(f"Install JAX with: {install_command('jax')}")
    raise

from merlin.loader.sharded.jax.embedding import ShardedEmbedding, State

__all__ = ["ShardedEmbedding", "State"]
