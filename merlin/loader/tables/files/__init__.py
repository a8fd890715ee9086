"""Reads a table, with its ids, from Parquet, `.npz`, or word2vec and GloVe text."""

from merlin.loader.tables.files.load import load_table
from merlin.loader.tables.files.request import Request

__all__ = ["Request", "load_table"]
