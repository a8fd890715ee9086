"""Streams a file's vectors into memory, or once into a `.npy` file in the cache."""

import hashlib
import json
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from merlin.loader.io.atomic import build_once, cache_folder
from merlin.loader.io.files.file import File
from merlin.loader.io.files.listing import list_files
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.files import npz, parquet, text
from merlin.loader.tables.files.request import Advance, Part, Request

Read = Callable[[Request, list[File], Advance], Iterator[Part]]

# Raise this whenever the same file would be converted differently.
_VERSION = 1
_VECTORS, _IDS = "vectors.npy", "ids.parquet"
_QUIET_BYTES = 2**24


def load_table(request: Request, mapped: bool) -> tuple[Any, Any]:
    """The vectors, as an array or the path of a `.npy` file, and their ids or None."""
    files = list_files([request.path], "parquet", request.storage_options).files
    try:
        if files[0].read(0, 6) == b"\x93NUMPY":
            return _npy_path(request, files), None
        read = _reader(files)
        vectors: Path | HostArray
        if mapped:
            vectors, ids = _convert(request, files, read)
        else:
            with _progress("Reading", files) as advance:
                vectors, ids = _collect(read(request, files, advance))
        return vectors, text.typed_ids(ids) if read is text.read else ids
    except Exception as error:
        error.add_note(f"While reading the table {request.path}.")
        raise


def _npy_path(request: Request, files: list[File]) -> str:
    if len(files) > 1 or not files[0].is_local or request.id_column or request.vector_columns:
        raise ValueError(
            "A .npy table is one local file, without columns. Pass its ids as id_lookup_table=, "
            "and several files as EmbeddingOperator([first, second, ...])."
        )
    return files[0].path


def _reader(files: list[File]) -> Read:
    path, start = files[0].path.lower(), files[0].read(0, 4)
    if len(files) > 1 or start == b"PAR1" or path.endswith((".parquet", ".parq", ".pq")):
        return parquet.read
    return npz.read if path.endswith(".npz") else text.read


def _collect(parts: Iterable[Part]) -> tuple[HostArray, Any]:
    buffer = bytearray()  # It grows in place, where joining the parts would hold them twice.
    header, ids = _drain(parts, buffer.extend)
    return np.frombuffer(buffer, header["descr"]).reshape(header["shape"]), ids


def _convert(request: Request, files: list[File], read: Read) -> tuple[Path, Any]:
    def build(folder: Path) -> None:
        folder.mkdir()
        with open(folder / _VECTORS, "wb") as sink, _progress("Converting", files) as advance:
            ids = _write_npy(read(request, files, advance), sink)
        if ids is not None:
            pq.write_table(pa.table({"id": ids}), folder / _IDS)
        for file in files:
            file.check_unchanged()

    folder = cache_folder(request.cache_dir).absolute() / "tables" / _key(request, files)
    try:
        build_once(folder, build)
    except OSError as error:
        error.add_note(f"It is converted into {folder.parent}; cache_dir= chooses another place.")
        raise
    if _IDS not in os.listdir(folder):
        return folder / _VECTORS, None
    with pq.ParquetFile(folder / _IDS) as stored:
        return folder / _VECTORS, stored.read()["id"]


def _write_npy(parts: Iterable[Part], sink: IO[bytes]) -> Any:
    start = 128  # The size of the header of any 2-D array of numbers.
    sink.seek(start)
    header, ids = _drain(parts, sink.write)
    sink.seek(0)
    np.lib.format.write_array_header_1_0(sink, header)
    assert sink.tell() == start
    return ids


def _drain(parts: Iterable[Part], write: Callable[[Any], object]) -> tuple[dict[str, Any], Any]:
    """Write the bytes of every vector. Gives the `.npy` header for them, and all the ids."""
    rows, ids = 0, []
    for part in parts:
        vectors = np.ascontiguousarray(part.vectors, part.vectors.dtype.newbyteorder("="))
        write(vectors.reshape(-1).view(np.uint8).data)
        rows += len(vectors)
        ids += [] if part.ids is None else [part.ids]
    if not rows or not vectors.shape[1]:
        raise ValueError("The file holds no vectors.")
    header = {"descr": vectors.dtype.str, "fortran_order": False, "shape": (rows, vectors.shape[1])}
    return header, pa.chunked_array(ids) if ids else None


def _key(request: Request, files: list[File]) -> str:
    versions = [(file.name, file.size, file.version) for file in files]
    choices = request.id_column, request.vector_columns, request.wants_ids, request.encoding
    return hashlib.sha256(json.dumps([_VERSION, versions, choices]).encode()).hexdigest()[:32]


@contextmanager
def _progress(verb: str, files: list[File]) -> Iterator[Advance]:
    size = sum(file.size for file in files)
    name = posixpath.basename(files[0].path) if len(files) == 1 else f"{len(files)} files"
    quiet = size < _QUIET_BYTES
    with tqdm(desc=f"{verb} {name}", total=size, unit="B", unit_scale=True, disable=quiet) as bar:
        yield lambda share: bar.update(min(round(share * size), size - bar.n))
