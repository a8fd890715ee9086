"""Changes to tables that their libraries can read but not make, and those libraries' answers."""

import base64
import json
import string
import struct
import uuid
import zlib
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.dataset.dataset import contents_of
from merlin.loader.dataset.writing.stored_rows import StoredRows

_BASE85_TO_Z85 = bytes.maketrans(
    f"{string.digits}{string.ascii_uppercase}{string.ascii_lowercase}"
    "!#$%&()*+-;<=>?@^_`{|}~".encode(),
    f"{string.digits}{string.ascii_letters}.-:+=^!/*?&<>()[]{{}}@%$#".encode(),
)


def by_id(rows):
    """The rows of a data set or an Arrow table, as they would be written."""
    if not isinstance(rows, pa.Table):
        stored = StoredRows(contents_of(rows), rows.schema)
        rows = pa.concat_tables([stored.schema.empty_table(), *stored])
    return sorted(rows.to_pylist(), key=lambda row: row["id"])


# Delta


def delta_rows(path, version=None):
    from deltalake import DeltaTable, QueryBuilder

    return pa.table(
        QueryBuilder().register("t", DeltaTable(path, version)).execute("select * from t")
    )


def logged(path, kind):
    """The actions of one kind, from every commit."""
    commits = sorted(Path(path, "_delta_log").glob("*.json"))
    actions = (json.loads(line) for commit in commits for line in commit.read_text().splitlines())
    return [action[kind] for action in actions if kind in action]


def commit(path, *actions):
    version = len(list(Path(path, "_delta_log").glob("*.json")))
    Path(path, "_delta_log", f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def live_adds(path):
    from deltalake import DeltaTable

    live = pa.table(DeltaTable(path).get_add_actions())["path"].to_pylist()
    latest = {unquote(add["path"]): add for add in logged(path, "add")}
    return [latest[unquote(name)] for name in live]


def add_file(path, name, columns, partition=None, **options):
    (file := Path(path, name)).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table := pa.table(columns), file, **options)
    add = {"path": name.replace("%", "%25"), "partitionValues": partition or {}, "dataChange": True}
    add["stats"] = json.dumps({"numRecords": len(table)})
    commit(path, {"add": add | {"size": file.stat().st_size, "modificationTime": 0}})


def change_schema(path, change, features=()):
    """`change` edits the fields in place, as JSON values."""
    metadata, protocol = logged(path, "metaData")[-1], logged(path, "protocol")[-1]
    change((schema := json.loads(metadata["schemaString"]))["fields"])
    before = json.loads(metadata["schemaString"])["fields"]
    names = {old["name"]: new["name"] for old, new in zip(before, schema["fields"], strict=False)}
    metadata["partitionColumns"] = [names[key] for key in metadata["partitionColumns"]]
    actions = [{"metaData": metadata | {"schemaString": json.dumps(schema)}}]
    if features:
        keys = "readerFeatures", "writerFeatures"
        both = {key: sorted({*protocol.get(key, ()), *features}) for key in keys}
        actions.append({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **both}})
    commit(path, *actions)


def vector_bytes(positions):
    """A bitmap of deleted rows, as Delta and Iceberg both store it."""
    from pyroaring import BitMap64

    return struct.pack("<I", 1681511377) + BitMap64(np.asarray(positions).tolist()).serialize()


def framed(vector):
    return struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))


def set_vector(path, add, positions, storage="u"):
    """Replace the deletion vector of the file that `add` added."""
    vector, name = vector_bytes(positions), uuid.uuid4()
    descriptor = {"storageType": storage, "sizeInBytes": len(vector), "cardinality": len(positions)}
    if storage == "i":
        place = _z85(vector)
    else:
        (file := Path(path, "ab", f"deletion_vector_{name}.bin")).parent.mkdir(exist_ok=True)
        file.write_bytes(b"\x01" + framed(vector_bytes([0])) + framed(vector))
        descriptor["offset"] = file.stat().st_size - len(framed(vector))
        place = file.as_uri() if storage == "p" else f"ab{_z85(name.bytes)}"
    removed = {key: add.get(key) for key in ("path", "deletionVector")} | {"dataChange": True}
    descriptor["pathOrInlineDv"] = place
    commit(path, {"remove": removed}, {"add": add | {"deletionVector": descriptor}})


def _z85(data):
    return base64.b85encode(data, pad=True).translate(_BASE85_TO_Z85).decode()


# Iceberg


def data_files(table):
    return sorted((task.file for task in table.scan().plan_files()), key=lambda one: one.file_path)


def delete_positions(table, rows, partition=None):
    """Commit a file of position deletes. `rows` are pairs of a data file's path and a position."""
    ids = {"file_path": (pa.string(), 2147483546), "pos": (pa.int64(), 2147483545)}
    schema = pa.schema(
        pa.field(name, kind, False, {"PARQUET:field_id": str(number)})
        for name, (kind, number) in ids.items()
    )
    path = Path(table.location().removeprefix("file://"), f"{uuid.uuid4()}-deletes.parquet")
    pq.write_table(pa.table([*zip(*sorted(rows), strict=True)], schema), path, row_group_size=3)
    commit_deletes(table, path, len(rows), partition)


def commit_deletes(
    table, path, count, partition=None, content="POSITION_DELETES", format="PARQUET"
):
    from pyiceberg import manifest
    from pyiceberg.typedef import Record

    deletes = manifest.DataFile.from_args(
        content=manifest.DataFileContent[content],
        file_path=str(path),
        file_format=manifest.FileFormat[format],
        partition=partition or Record(),
        record_count=count,
        file_size_in_bytes=path.stat().st_size,
    )
    # pyiceberg reads manifests of delete files, but has no call that writes one.
    as_deletes = mock.patch.object(
        manifest.ManifestWriterV2, "content", return_value=manifest.ManifestContent.DELETES
    )
    with (
        as_deletes,
        table.transaction() as change,
        change.update_snapshot().fast_append() as append,
    ):
        append.append_data_file(deletes)
