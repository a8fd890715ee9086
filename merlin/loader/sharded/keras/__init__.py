"""Sharded tables as a Keras layer. Importing this lets Keras load models that hold one."""

try:
    import keras  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note(
        "Install TensorFlow and Keras with: pip install 'merlin-loader[tensorflow]'. For JAX, "
        "install 'merlin-loader[jax]' and keras, and set KERAS_BACKEND=jax."
    )
    raise

from merlin.loader.sharded.keras.embedding import DistributedEmbedding

__all__ = ["DistributedEmbedding"]
