"""Sharded tables as a Keras layer. Importing this lets Keras load models that hold one."""

from merlin.loader.extras import install_command

try:
    import keras  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note(
        f"Install TensorFlow and Keras with: {install_command('tensorflow')}\n"
        f"For JAX, set KERAS_BACKEND=jax and run: {install_command('jax')} keras"
    )
    raise

from merlin.loader.sharded.keras.embedding import DistributedEmbedding

__all__ = ["DistributedEmbedding"]
