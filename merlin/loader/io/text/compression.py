"""Unpack a file according to its first bytes, since names often mislead."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from merlin.loader.io.text.options import TextError

_CHUNK_BYTES = 2**18
_OTHER_FORMATS = {
    rb"PAR1\x15": 'a Parquet file. Pass engine="parquet"',
    rb"ARROW1\0": "an Arrow file. Rename it to end in .arrow",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
}


def unpacked_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the file's contents, decompressed if need be."""
    try:
        stream = _unpack(file)
        chunk = stream.read(_CHUNK_BYTES)
        for signature, remedy in _OTHER_FORMATS.items():
            if re.match(signature, chunk):
                raise TextError(f"it is not text but {remedy}.")
        while chunk:
            yield chunk
            chunk = stream.read(_CHUNK_BYTES)
    except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # The disk or the network failed, not the contents.
        raise TextError(f"it is cut short or damaged ({error}). Fetch it again.") from error


def _unpack(file: IO[bytes]) -> Any:
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file, mode="rb")
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", start):
        return bz2.BZ2File(file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if re.match(rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", start):
        return pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd")
    if start.startswith(b"\x04\x22\x4d\x18"):
        return pa.CompressedInputStream(pa.PythonFile(file, "r"), "lz4")
    if start.startswith(b"PK\x03\x04"):
        return _only_member(zipfile.ZipFile(file))
    return file


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
    if "[Content_Types].xml" in names:
        raise TextError("it is not text but an Excel workbook. Save it as CSV.")
    if len(names) != 1:
        raise TextError(f"the archive holds {len(names)} files, not one. Unpack it.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise TextError(f"the archive cannot be opened ({error}). Unpack it.") from error
