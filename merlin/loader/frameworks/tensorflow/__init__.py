"""TensorFlow's tensors, `tf.data` and Keras."""
