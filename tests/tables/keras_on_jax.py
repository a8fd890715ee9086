"""A layer as a table, on Keras' JAX backend. `sharded/test_keras_on_jax.py` runs this."""

import keras

from merlin.loader.ops import EmbeddingOperator


def test_a_keras_layer_on_another_backend():
    assert keras.backend.backend() == "jax"
    layer = keras.layers.Embedding(3, 1)
    layer.build()
    layer.set_weights([keras.ops.array([[1.0], [2.0], [4.0]])])
    for table in layer, layer.embeddings:
        graph = ["id"] >> EmbeddingOperator(table, combiner="sum")
        assert graph.transform({"id": [[2, -1, 0, 2], []]})["embeddings"].to_list() == [[9], [0]]
