"""Reads embedding tables, and lists of ids, from files."""

from merlin.loader.tables.files.converted import ConvertedTable
from merlin.loader.tables.files.ids import read_ids
from merlin.loader.tables.files.load import load_table
from merlin.loader.tables.files.request import TableRequest
from merlin.loader.tables.files.unknown import describe_unknown

__all__ = ["ConvertedTable", "TableRequest", "describe_unknown", "load_table", "read_ids"]
