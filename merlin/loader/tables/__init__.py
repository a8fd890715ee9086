"""Embedding tables: what a lookup asks of one, the id index, and an adapter for each kind."""

from merlin.loader.tables.adapters import as_table, load_source

__all__ = ["as_table", "load_source"]
