"""What a column is: its name, type, shape and tags."""

from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.schema import Schema
from merlin.loader.schema.tags import Tags

__all__ = ["ColumnSchema", "Schema", "Tags"]
