"""Reads and writes schema files on any file system."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fsspec

from merlin.loader.extras import install_command
from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.decode import NotASchemaError, decode_columns
from merlin.loader.schema.encode import encode_columns
from merlin.loader.storage.atomic import write_file
from merlin.loader.storage.file import File, Location, locate
from merlin.loader.storage.text import TextFile
from merlin.loader.storage.urls import secrets_hidden

FILE_NAMES = (".merlin/schema.json", "schema.json", "schema.pbtxt")
MAX_BYTES = 256 * 2**20


@secrets_hidden()
def load(path: Location, options: Mapping[str, Any] | None) -> list[ColumnSchema]:
    filesystem, place = locate(path, options)
    if filesystem.isfile(place):
        return read(filesystem, place)
    for found in files_in(filesystem, place):
        return read(filesystem, found)
    raise FileNotFoundError(
        f"{path} is neither a schema file nor a folder that holds one of {', '.join(FILE_NAMES)}."
    )


@secrets_hidden()
def save(
    columns: Iterable[ColumnSchema], path: Location, options: Mapping[str, Any] | None
) -> None:
    filesystem, place = locate(path, options)
    suffix = posixpath.splitext(place)[1].lower()
    if filesystem.isdir(place) or not (suffix or filesystem.isfile(place)):
        # The hidden file comes first when loading, so it must not outlive a newer schema.
        hidden, plain = (posixpath.join(place, name) for name in FILE_NAMES[:2])
        place = hidden if filesystem.isfile(hidden) else plain
    elif suffix == ".pbtxt":
        raise ValueError(f"Schemas are saved as JSON; give a name that ends in .json, not {path}.")
    write_file(filesystem, place, (json.dumps(encode_columns(columns), indent=2) + "\n").encode())


def files_in(filesystem: fsspec.AbstractFileSystem, folder: str) -> Iterator[str]:
    return filter(filesystem.isfile, (posixpath.join(folder, name) for name in FILE_NAMES))


@secrets_hidden()
def read(filesystem: fsspec.AbstractFileSystem, path: str) -> list[ColumnSchema]:
    try:
        text = TextFile(File.at(filesystem, path), remedy="Save it as UTF-8.")
        return decode_columns(_parse(text.read(MAX_BYTES), path))
    except NotASchemaError as error:
        raise NotASchemaError(f"{path} is not a Merlin schema: {error}.") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(
            f"Cannot read the schema file {path}: {str(cause)[:300].rstrip('.')}. "
            "Correct it, or write it again with Schema.save."
        ) from None


def _parse(text: str, path: str) -> Any:
    if not text.strip():
        raise ValueError("it is empty")
    if not (path.lower().endswith(".json") or text.lstrip().startswith(("{", "["))):
        return _parse_pbtxt(text, path)
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    for key, value in pairs:
        if merged[key] is not value and merged[key] != value:
            raise ValueError(f"the key {key!r} has two different values in one object")
    return merged


def _parse_pbtxt(text: str, path: str) -> Any:
    try:
        from google.protobuf import json_format, struct_pb2, text_format  # noqa: F401
        from tensorflow_metadata.proto.v0 import schema_pb2
    except ImportError as error:
        raise ImportError(
            f"Reading {path} needs tensorflow-metadata. Run: {install_command('pbtxt')}"
        ) from error
    try:
        # Properties are packed as a Struct, which importing struct_pb2 has made known.
        return json_format.MessageToDict(text_format.Parse(text, schema_pb2.Schema()))
    except RecursionError:
        raise
    except Exception as error:  # Protobuf's errors share no base class.
        raise ValueError(f"it is not a valid pbtxt schema ({error})") from None
