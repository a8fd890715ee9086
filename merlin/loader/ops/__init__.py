"""The built-in operators."""

from merlin.loader.ops.embeddings import EmbeddingOperator
from merlin.loader.ops.padding import Padding

__all__ = ["EmbeddingOperator", "Padding"]
