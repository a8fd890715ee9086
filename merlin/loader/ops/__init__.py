"""The built-in operators."""

from merlin.loader.ops.embeddings import EmbeddingOperator
from merlin.loader.ops.padding import Padding
from merlin.loader.ops.preprocess import Preprocess

__all__ = ["EmbeddingOperator", "Padding", "Preprocess"]
