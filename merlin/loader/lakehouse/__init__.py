"""Delta and Iceberg tables. Their own libraries say which files are live, and we read those."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from merlin.loader.arrays.libraries import is_instance
from merlin.loader.lakehouse.delta import snapshot_at, snapshot_of
from merlin.loader.lakehouse.snapshot import Snapshot
from merlin.loader.storage.urls import secrets_hidden

__all__ = ["Snapshot", "find_snapshot"]

_ICEBERG_METADATA = re.compile(r"\.metadata\.json(\.gz)?$")


@secrets_hidden()
def find_snapshot(
    data: object, version: int | None, storage_options: Mapping[str, Any] | None
) -> Snapshot | None:
    """The table that `data` is or names, as it was at `version`. None if it is no table."""
    if isinstance(data, list | tuple) and len(data) == 1:
        data = data[0]
    location = os.fspath(data) if isinstance(data, str | os.PathLike) else ""
    if isinstance(data, list | tuple) and any(_is_iceberg(one) or _is_delta(one) for one in data):
        raise TypeError("To join Delta or Iceberg tables, first make a Dataset of each.")
    if _is_iceberg(data):
        from merlin.loader.lakehouse.iceberg import IcebergSnapshot

        return IcebergSnapshot(location or data, version, storage_options)
    if _is_delta(data):
        return snapshot_of(data, version, storage_options)
    if location and find_spec("deltalake"):
        return snapshot_at(location, version, storage_options)
    return None


def _is_iceberg(data: object) -> bool:
    if isinstance(data, str | os.PathLike):
        return bool(_ICEBERG_METADATA.search(os.fspath(data)))
    return is_instance(data, "pyiceberg.table", "Table")


def _is_delta(data: object) -> bool:
    return is_instance(data, "deltalake", "DeltaTable")
