"""Writes rows as Parquet files whose row groups shuffle well."""

from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

GROUP_ROWS = 2**16
GROUP_BYTES = 2**25  # Decoded. A loader's default buffer mixes at least seven such groups.
FILE_BYTES = 2**28
_DICTIONARY_BYTES = 2**17  # By default a whole group of distinct ids is encoded, for no gain.


def write_file(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    _write(path, schema, _groups(tables), float("inf"))


def write_folder(folder: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    folder.mkdir()
    groups = _groups(tables)
    for number in count():
        first = next(groups, None)
        if first is None and number:
            return
        rest = [] if first is None else chain([first], groups)
        _write(folder / f"part-{number:05}.parquet", schema, rest, FILE_BYTES)


def _write(path: Path, schema: pa.Schema, groups: Iterable[pa.Table], most_bytes: float) -> None:
    with (
        pa.OSFile(str(path), "wb") as file,
        pq.ParquetWriter(
            file, schema, write_page_checksum=True, dictionary_pagesize_limit=_DICTIONARY_BYTES
        ) as writer,
    ):
        for group in groups:
            writer.write_table(group, len(group))
            if file.tell() >= most_bytes:
                return


def _groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        width = max(1, table.nbytes // max(1, len(table)))
        while len(table):
            room = max(1, min(GROUP_ROWS - rows, (GROUP_BYTES - size) // width))
            piece, table = table[:room], table[room:]
            held.append(piece)
            rows, size = rows + len(piece), size + len(piece) * width
            if len(piece) == room:
                yield pa.concat_tables(held)
                held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held)
