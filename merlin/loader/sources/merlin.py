"""Finds the data behind a `merlin.io.Dataset`."""

from dataclasses import replace
from typing import Any

from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.merlin import from_merlin


def unpack_merlin(dataset: Any) -> tuple[Any, str | None, Any, Schema | None]:
    """The `source`, `engine`, `storage_options` and `schema` that it stands for.

    Plain Parquet files are read directly. Anything else is left to Merlin's Dask frame.
    """
    from merlin.io.parquet import ParquetDatasetEngine

    schema = Schema(map(_as_stored, from_merlin(dataset.schema or ()))) or None
    engine = dataset.engine
    if type(engine) is ParquetDatasetEngine and not (
        dataset.dtypes or engine.filters or engine.read_parquet_kwargs or engine.dataset_kwargs
    ):
        return engine.paths, "parquet", engine.storage_options or None, schema
    return dataset.to_ddf(), None, None, schema


def _as_stored(column: ColumnSchema) -> ColumnSchema:
    """Leave to the data what Merlin only guessed, and its own loader never acted on.

    It samples through pandas, to which integers with nulls are floats and all lists are flat.
    """
    return replace(
        column, dtype=None, shape=(None,) if column.shape == (None, None) else column.shape
    )
