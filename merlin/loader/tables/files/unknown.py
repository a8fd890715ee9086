"""What an exported table's file says of the ids that it lacks, so that it serves as it trained."""

import json
from typing import Any

import pyarrow.parquet as pq

from merlin.loader.kernels.memory import HostArray
from merlin.loader.storage.file import File

_KEY = "merlin.loader.table"


def describe_unknown(row: HostArray | None) -> dict[str, str]:
    """Parquet metadata for a table with this unknown row, or one in which other ids are absent."""
    return {_KEY: json.dumps({"version": 1, "unknown_row": None if row is None else row.tolist()})}


def read_unknown(files: list[File]) -> dict[str, Any]:
    """The arguments of `EmbeddingOperator` that the files' metadata calls for."""
    found = set(map(_stored, files)) - {None}
    if len(found) > 1:
        raise ValueError(
            "Its files were exported with different unknown rows. Pass unknown_value=."
        )
    if not found:
        return {}
    try:
        stored = json.loads(found.pop() or b"")
        row = {1: stored}[stored["version"]]["unknown_row"]
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"Its metadata {_KEY!r} is damaged, or from a later release. Upgrade merlin-loader, or "
            "pass unknown_value=."
        ) from None
    return {"on_unknown": "skip"} if row is None else {"unknown_value": row, "absent_id": -1}


def _stored(file: File) -> bytes | None:
    with file.open() as opened:
        value: bytes | None = (pq.read_metadata(opened).metadata or {}).get(_KEY.encode())
    return value
