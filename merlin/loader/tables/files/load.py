"""Streams a file's vectors into memory, or once into a `.npy` file in the cache."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.kernels.memory import HostArray
from merlin.loader.lakehouse import Snapshot, find_snapshot
from merlin.loader.storage.cache import convert_once, progress_bar
from merlin.loader.storage.file import File
from merlin.loader.storage.formats import NPY, PARQUET, format_by_start, suffix_of
from merlin.loader.storage.listing import list_files
from merlin.loader.storage.npy import write_npy
from merlin.loader.storage.urls import secrets_hidden
from merlin.loader.tables.files import csv, npz, parquet, tensors, text
from merlin.loader.tables.files.request import Advance, TableRequest, VectorBlock
from merlin.loader.tables.files.unknown import read_unknown

_ReadVectors = Callable[[TableRequest, list[File], Advance], Iterator[VectorBlock]]
_Ids: TypeAlias = pa.ChunkedArray | None

# Raise this whenever the same file would be converted differently.
_VERSION = 4
_VECTORS, _IDS = "vectors.npy", "ids.parquet"
_BY_SUFFIX: dict[str, _ReadVectors] = {
    ".npz": npz.read,
    ".safetensors": tensors.read_safetensors,
    ".pt": tensors.read_torch,
    ".pth": tensors.read_torch,
}


@secrets_hidden()
def load_table(
    request: TableRequest, wants_unknown: bool
) -> tuple[HostArray | Path | str, _Ids, dict[str, Any]]:
    """The vectors, as an array or the path of a `.npy` file, and their ids or None.

    Last come the arguments that treat other ids as the table that was exported did.
    """
    unknown = {}
    if snapshot := find_snapshot(request.path, None, request.storage_options):
        return *_load_snapshot(request, snapshot), {}
    files = list_files([request.path], PARQUET.name, request.storage_options).files
    try:
        format = format_by_start(files[0], [NPY, PARQUET])
        if format is NPY:
            return _npy_path(request, files), None, {}
        read = _BY_SUFFIX.get(suffix_of(files[0].path), text.read)
        if format is PARQUET or len(files) > 1 or PARQUET.has_suffix(files[0].path):
            read, unknown = parquet.read, read_unknown(files) if wants_unknown else {}
        elif read is text.read and csv.has_header(request, files[0]):
            read = csv.read
        elif read is tensors.read_safetensors and request.mapped:
            in_place, found, is_bfloat16 = tensors.map_safetensors(request, files[0])
            if in_place.flags.aligned and not is_bfloat16:
                return in_place, None if found is None else pa.chunked_array([found]), {}
        vectors, ids = (_convert if request.mapped else _collect)(request, files, read)
        return vectors, text.typed_ids(ids) if read is text.read else ids, unknown
    except Exception as error:
        error.add_note(
            f"While reading the table {files[0].name if len(files) == 1 else request.path}."
        )
        raise


def _load_snapshot(request: TableRequest, snapshot: Snapshot) -> tuple[HostArray | Path, _Ids]:
    """The live rows of a Delta or Iceberg table. Deleting some may change none of its files."""
    files = [live.found() for live in snapshot.live_files(None, {})]
    try:
        if not files:
            raise ValueError("The table holds no vectors.")
        if request.mapped:
            return _convert(request, files, parquet.read, snapshot.version)
        return _collect(request, files, parquet.read)
    except Exception as error:
        error.add_note(f"While reading the table {snapshot.root}.")
        raise


def _npy_path(request: TableRequest, files: list[File]) -> str:
    if len(files) > 1 or not files[0].is_local or request.id_column or request.vector_columns:
        raise ValueError(
            "A .npy table is one local file, without columns. Pass its ids as id_lookup_table=, "
            "and several files as EmbeddingOperator([first, second, ...])."
        )
    return files[0].path


def _collect(
    request: TableRequest, files: list[File], read: _ReadVectors
) -> tuple[HostArray, _Ids]:
    ids: list[pa.Array] = []
    buffer = bytearray()  # It grows in place, where joining the blocks would hold them twice.
    for block in _vectors("Reading", request, files, read, ids):
        buffer.extend(block.data)
    vectors = np.frombuffer(buffer, block.dtype).reshape(-1, block.shape[1])
    return vectors, pa.chunked_array(ids) if ids else None


def _convert(
    request: TableRequest, files: list[File], read: _ReadVectors, version: int | None = None
) -> tuple[Path, _Ids]:
    def build(folder: Path) -> None:
        ids: list[pa.Array] = []
        blocks = _vectors("Converting", request, files, read, ids)
        first = next(blocks)
        write_npy(folder / _VECTORS, itertools.chain([first], blocks), first.dtype, first.shape[1])
        if ids:
            pq.write_table(pa.table({"id": pa.chunked_array(ids)}), folder / _IDS)

    choices = request.id_column, request.vector_columns, request.wants_ids, request.encoding
    folder = convert_once("tables", [_VERSION, choices, version], build, request.cache_dir, files)
    if not (folder / _IDS).exists():
        return folder / _VECTORS, None
    with pq.ParquetFile(folder / _IDS) as stored:
        return folder / _VECTORS, stored.read()["id"]


def _vectors(
    verb: str, request: TableRequest, files: list[File], read: _ReadVectors, ids: list[pa.Array]
) -> Iterator[HostArray]:
    """Yield at least one block of contiguous vectors, and append each block's ids to `ids`."""
    count = 0
    with progress_bar(verb, files) as bar:

        def advance(share: float) -> None:
            bar.update(min(round(share * bar.total), bar.total - bar.done))

        for block in read(request, files, advance):
            count += block.vectors.size
            ids += [] if block.ids is None else [block.ids]
            yield np.ascontiguousarray(block.vectors, block.vectors.dtype.newbyteorder("="))
    if not count:
        raise ValueError("The file holds no vectors.")
