"""Lists of ids that are kept in files."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from merlin.loader.tables.numpy import load_npy


def read_ids(source: Any) -> Any:
    """The ids in a `.npy`, `.parquet` or `.txt` file. Anything but a path is returned as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source)
    readers = {".npy": load_npy, ".parquet": _read_parquet, ".txt": _read_lines}
    if path.suffix.lower() not in readers:
        raise ValueError(f"A file of ids must be one of {list(readers)}, got {str(path)!r}.")
    try:
        return readers[path.suffix.lower()](path)
    except ValueError as error:
        error.add_note(f"In {path}.")
        raise


def _read_parquet(path: Path) -> Any:
    with pq.ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        if len(names) != 1:
            raise ValueError(
                f"A file of ids has one column, but this has {names}. Read the one that you mean "
                "and pass it as an array."
            )
        return file.read(names).column(0)


def _read_lines(path: Path) -> Any:
    content = path.read_bytes()
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    return pc.split_pattern(pa.array([text] if text else [], pa.large_string()), "\n").flatten()
