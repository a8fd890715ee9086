"""Streams Parquet and data frames into PyTorch, TensorFlow and JAX batches."""

try:
    import pyarrow  # noqa: F401
except ImportError as error:
    error.add_note("pyarrow 26 and later need NumPy 2. Beside NumPy 1: pip install 'pyarrow<26'")
    raise

from merlin.loader.columns import Batch, ListColumn, ScalarColumn
from merlin.loader.dataset import Dataset
from merlin.loader.expressions import Expr, col, count, lit, when
from merlin.loader.graph import ColumnSelector, LearningOperator, Operator
from merlin.loader.loader_base import LoaderBase
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.tables.vocabulary import Vocabulary
from merlin.loader.workflow import Workflow

__version__ = "0.2.0"

BaseOperator = Operator

__all__ = [
    "BaseOperator",
    "Batch",
    "ColumnSchema",
    "ColumnSelector",
    "Dataset",
    "Expr",
    "LearningOperator",
    "ListColumn",
    "LoaderBase",
    "Operator",
    "ScalarColumn",
    "Schema",
    "Tags",
    "Vocabulary",
    "Workflow",
    "col",
    "count",
    "lit",
    "when",
]
