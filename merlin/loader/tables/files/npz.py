"""Vectors, and perhaps their ids, as arrays in a `.npz` archive."""

import math
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from merlin.loader.kernels.memory import HostArray
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import is_damage
from merlin.loader.tables.files.request import PART_BYTES, Advance, TableRequest, VectorBlock
from merlin.loader.tables.table import describe


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read(request: TableRequest, files: list[File], advance: Advance) -> Iterator[VectorBlock]:
    try:
        with files[0].stream() as file, zipfile.ZipFile(file) as archive:
            yield from _read_archive(request, archive, advance)
    except Exception as error:
        if not is_damage(error):
            raise
        raise ValueError(f"It is not a whole .npz file ({error}). Fetch it again.") from error


def _read_archive(
    request: TableRequest, archive: zipfile.ZipFile, advance: Advance
) -> Iterator[VectorBlock]:
    headers = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                headers[member.removesuffix(".npy")] = _header(file)
    shapes = {name: header.shape for name, header in headers.items()}
    name, id_name = request.choose_arrays(shapes, [one for one in shapes if len(shapes[one]) == 1])
    (total, _), _ = describe(headers[name].shape, headers[name].dtype.name)
    ids = None if id_name is None else _ids(archive, id_name, headers[id_name])
    with archive.open(f"{name}.npy") as file:
        row = 0
        for vectors in _blocks(file):
            yield VectorBlock(vectors, None if ids is None else ids.slice(row, len(vectors)))
            row += len(vectors)
            advance(len(vectors) / max(total, 1))


def _ids(archive: zipfile.ZipFile, name: str, header: _ArrayHeader) -> pa.Array:
    if header.dtype.hasobject:
        raise ValueError(f"The ids {name!r} are pickled objects. Save them as ids.astype(str).")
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


def _header(file: IO[bytes]) -> _ArrayHeader:
    short = npy.read_magic(file) == (1, 0)
    return _ArrayHeader(*(npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file))
