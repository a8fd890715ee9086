"""Columns, and batches of them."""

from merlin.loader.columns.batch import Batch
from merlin.loader.columns.column import Column, ListColumn, ScalarColumn

__all__ = ["Batch", "Column", "ListColumn", "ScalarColumn"]
