"""Delta's deletion vectors. We fetch their bytes, and `deltalake` checks and decodes them."""

import base64
import json
import posixpath
import string
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import fsspec
import numpy as np
import pyarrow as pa

from merlin.loader.kernels.memory import HostArray
from merlin.loader.lakehouse.snapshot import found_file
from merlin.loader.storage.remote import OPENING_CONCURRENCY
from merlin.loader.threads import map_in_threads

Place = Callable[[str], tuple[fsspec.AbstractFileSystem, str]]

_Z85_TO_BASE85 = str.maketrans(
    string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)
_UUID_LETTERS = 20
_FRAME = 8  # A vector lies between its size and its checksum.
_FILE_VERSION = b"\x01"
_FEATURES = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
_COLUMN = {"name": "row", "type": "long", "nullable": True, "metadata": {}}
_EMPTY_TABLE = [
    {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **_FEATURES}},
    {
        "metaData": {
            "id": str(uuid.UUID(int=0)),
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": [_COLUMN]}),
            "partitionColumns": [],
            "configuration": {},
        }
    },
]


class DeletionVector(NamedTuple):
    """A vector's `descriptor` in the log, and the `rows` of its data file."""

    descriptor: Mapping[str, Any]
    rows: int | None


def deleted_rows(vectors: Sequence[DeletionVector], place: Place) -> list[HostArray]:
    """The positions that each vector deletes. `place` finds a path that the log gives.

    deltalake would read every vector of a table, with its own clients and credentials. So it is
    given a local table that has only these.
    """
    if not vectors:
        return []
    import deltalake

    with tempfile.TemporaryDirectory() as scratch:

        def add(number: int) -> dict[str, Any]:
            descriptor, rows = vectors[number]
            action = {"path": str(number), "partitionValues": {}, "size": 1, "modificationTime": 0}
            action["stats"], action["dataChange"] = json.dumps({"numRecords": rows}), True
            action["deletionVector"] = _copied(descriptor, place, Path(scratch, f"{number}.bin"))
            return {"add": action}

        actions = _EMPTY_TABLE + map_in_threads(add, range(len(vectors)), OPENING_CONCURRENCY)
        (log := Path(scratch, "_delta_log")).mkdir()
        (log / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
        try:
            masks = pa.table(deltalake.DeltaTable(scratch).deletion_vectors())
        except deltalake.exceptions.DeltaError as error:
            raise ValueError(
                f"A deletion vector of the Delta table {place('')[1]} is damaged. Read another "
                f"version of it. ({error})"
            ) from None
    found = {
        int(posixpath.basename(path)): np.flatnonzero(~mask.values.to_numpy(zero_copy_only=False))
        for path, mask in zip(masks["filepath"].to_pylist(), masks["selection_vector"], strict=True)
    }
    return [found[number] for number in range(len(vectors))]


def _copied(descriptor: Mapping[str, Any], place: Place, copy: Path) -> Mapping[str, Any]:
    """The descriptor of the same vector in the local file `copy`."""
    storage, path = descriptor["storageType"], descriptor["pathOrInlineDv"]
    if storage == "i":  # It is in the descriptor.
        return descriptor
    if storage == "u":
        name = uuid.UUID(bytes=base64.b85decode(path[-_UUID_LETTERS:].translate(_Z85_TO_BASE85)))
        path = quote(posixpath.join(path[:-_UUID_LETTERS], f"deletion_vector_{name}.bin"))
    start = descriptor["offset"] or len(_FILE_VERSION)
    stored = found_file(*place(path)).read(start, start + descriptor["sizeInBytes"] + _FRAME)
    copy.write_bytes(_FILE_VERSION + stored)
    moved = {"storageType": "p", "pathOrInlineDv": copy.as_uri(), "offset": len(_FILE_VERSION)}
    return {**descriptor, **moved}
