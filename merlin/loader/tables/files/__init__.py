"""Reads embedding tables, and lists of ids, from files."""

from merlin.loader.tables.files.ids import read_ids
from merlin.loader.tables.files.load import load_table
from merlin.loader.tables.files.request import TableRequest

__all__ = ["TableRequest", "load_table", "read_ids"]
