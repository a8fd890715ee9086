"""What the TensorFlow and JAX loaders share to feed Keras. Nothing here imports it."""
