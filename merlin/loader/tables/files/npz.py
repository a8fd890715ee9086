"""Vectors, and perhaps their ids, as arrays in a `.npz` archive."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from merlin.loader.io.files.file import File
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.files.request import PART_BYTES, Advance, Part, Request
from merlin.loader.tables.table import describe


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read(request: Request, files: list[File], advance: Advance) -> Iterator[Part]:
    try:
        with files[0].filesystem.open(files[0].path) as file, zipfile.ZipFile(file) as archive:
            yield from _parts(request, archive, advance)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"It is not a whole .npz file ({error}). Fetch it again.") from error


def _parts(request: Request, archive: zipfile.ZipFile, advance: Advance) -> Iterator[Part]:
    headers = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                headers[member.removesuffix(".npy")] = _header(file)
    name, id_name = _choose(request, headers)
    (total, _), _ = describe(headers[name].shape, headers[name].dtype.name)
    ids = None if id_name is None else _ids(archive, id_name, headers[id_name], total)
    with archive.open(f"{name}.npy") as file:
        row = 0
        for vectors in _blocks(file):
            yield Part(vectors, None if ids is None else ids.slice(row, len(vectors)))
            row += len(vectors)
            advance(len(vectors) / max(total, 1))


def _choose(request: Request, headers: dict[str, _Header]) -> tuple[str, str | None]:
    shapes = {name: header.shape for name, header in headers.items()}
    names = request.vector_columns or [name for name in shapes if len(shapes[name]) == 2]
    if len(names) != 1 or names[0] not in shapes:
        raise ValueError(f"Name one 2-D array with vector_columns=. The arrays are {shapes}.")
    id_name = request.choose_ids([name for name in shapes if len(shapes[name]) == 1])
    if id_name is not None and id_name not in shapes:
        raise ValueError(f"id_column={id_name!r} is not one of the arrays, which are {shapes}.")
    return names[0], id_name


def _ids(archive: zipfile.ZipFile, name: str, header: _Header, total: int) -> pa.Array:
    if header.dtype.hasobject:
        raise ValueError(f"The ids {name!r} are pickled objects. Save them as ids.astype(str).")
    if header.shape != (total,):
        raise ValueError(f"There are {total} vectors, but the ids {name!r} are {header.shape}.")
    with archive.open(f"{name}.npy") as file:
        ids = npy.read_array(file, allow_pickle=False)
    if ids.dtype.kind in "US":  # Arrow would cut them at a NUL, and at 2 GiB.
        kind = pa.large_string() if ids.dtype.kind == "U" else pa.large_binary()
        return pa.array(ids.astype(object), kind)
    return pa.array(ids.astype(ids.dtype.newbyteorder("=")))


def _blocks(file: IO[bytes]) -> Iterator[HostArray]:
    (rows, dim), by_column, dtype = _header(file)
    step = max(1, rows if by_column else PART_BYTES // max(1, dim * dtype.itemsize))
    for start in range(0, rows, step):
        shape = min(step, rows - start), dim
        size = math.prod(shape) * dtype.itemsize
        if len(data := file.read(size)) != size:
            raise EOFError("an array is cut short")
        yield np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C")


def _header(file: IO[bytes]) -> _Header:
    short = npy.read_magic(file) == (1, 0)
    return _Header(*(npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file))
