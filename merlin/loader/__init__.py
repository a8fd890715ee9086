"""Streams Parquet and data frames into PyTorch, TensorFlow and JAX batches."""

from merlin.loader.columns import Batch, ListColumn, ScalarColumn
from merlin.loader.schema import ColumnSchema, Schema, Tags

__all__ = ["Batch", "ColumnSchema", "ListColumn", "ScalarColumn", "Schema", "Tags"]
