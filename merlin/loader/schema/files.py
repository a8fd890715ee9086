"""Finds the schema that lies beside a data set."""

import warnings

import fsspec

from merlin.loader.schema import storage
from merlin.loader.schema.decode import NotASchemaError
from merlin.loader.schema.schema import Schema


def find_schema(filesystem: fsspec.AbstractFileSystem, folder: str) -> Schema | None:
    """The first of `.merlin/schema.json`, `schema.json` and `schema.pbtxt` in `folder`.

    Other tools write files named `schema.json` too. Those are passed over, with a warning.
    """
    for path in storage.files_in(filesystem, folder):
        try:
            return Schema(storage.read(filesystem, path)) or None
        except NotASchemaError as error:
            warnings.warn(f"{error} It is ignored.", stacklevel=2)
    return None
