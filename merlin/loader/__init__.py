"""Streams Parquet and data frames into PyTorch, TensorFlow and JAX batches."""

from merlin.loader.columns import Batch, ListColumn, ScalarColumn
from merlin.loader.graph import ColumnSelector, Operator
from merlin.loader.io import Dataset
from merlin.loader.loader_base import LoaderBase
from merlin.loader.schema import ColumnSchema, Schema, Tags

BaseOperator = Operator

__all__ = [
    "BaseOperator",
    "Batch",
    "ColumnSchema",
    "ColumnSelector",
    "Dataset",
    "ListColumn",
    "LoaderBase",
    "Operator",
    "ScalarColumn",
    "Schema",
    "Tags",
]
