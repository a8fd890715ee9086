"""The files of sorted events, and of what is worked out from them.

Most of their columns are integers, and most of a sort's time would go to Parquet's encodings. So
those are packed into a file beside the Parquet one, which has the other columns and the index.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.arrow.fields import Field, numpy_dtype
from merlin.loader.arrow.nested import whole_array
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.kernels.packing import BLOCK, BLOCK_ROWS, SLACK, pack, packed_bytes, unpack
from merlin.loader.sources.parquet.footers import Footers
from merlin.loader.sources.parquet.source import ParquetSource
from merlin.loader.sources.parquet.writer import TUNED, write_file
from merlin.loader.sources.source import FileSource, Source
from merlin.loader.sources.views.chain import Chain
from merlin.loader.sources.views.typed import Computed
from merlin.loader.storage.file import File

_SAMPLE_ROWS = 2**13
_INDEX, _PACKED = "merlin_loader.packed", ".packed"


def write_groups(path: Path, schema: pa.Schema, groups: Iterator[pa.Table]) -> None:
    """Write each table as a group. Its integers may be narrower than `schema` says."""
    first = list(islice(groups, 1))
    packed = [one for one in schema if first and _packs_well(first[0][one.name])]
    others = pa.schema(one for one in schema if one not in packed)
    metadata: dict[str, str] = {}

    def rest(file: BinaryIO) -> Iterator[pa.Table]:
        rows, places = [], []
        for group in chain(first, groups):
            rows.append(len(group))
            places.append([_write_column(file, whole_array(group[one.name])) for one in packed])
            if others.names:
                yield group.select(others.names).cast(others)
        kinds = {one.name: str(one.type) for one in packed}
        metadata[_INDEX] = json.dumps({"kinds": kinds, "rows": rows, "places": places})

    with path.with_suffix(_PACKED).open("wb") as file:
        options = TUNED | {"write_statistics": False}
        stored = others if others.names else pa.schema({"none": pa.bool_()})
        write_file(path, stored, rest(file), options=options, metadata=metadata)


def _packs_well(column: pa.ChunkedArray) -> bool:
    """Few values that lie far apart, such as hashed ids or prices, are smaller in a dictionary."""
    if not pa.types.is_signed_integer(column.type):
        return False
    sample = whole_array(column[:_SAMPLE_ROWS])
    _, packed = pack(_filled(sample))
    return len(packed) <= 3 * len(sample) or 8 * len(sample.unique()) > len(sample)


def _filled(array: pa.Array) -> HostArray:
    return np.asarray((array.fill_null(0) if array.null_count else array).to_numpy())


def _write_column(file: BinaryIO, array: pa.Array) -> list[int]:
    """Its head has the blocks and the validity. Gives the head's start, size and checksum."""
    start, (blocks, packed) = file.tell(), pack(_filled(array))
    head = blocks.tobytes() + (array.is_valid().buffers()[1] if array.null_count else b"")
    file.write(head)
    file.write(packed.data)
    return [start, len(head), zlib.crc32(head)]


class _CachedFile(Computed):
    seeks = True

    def __init__(self, path: Path, footers: Footers) -> None:
        index = json.loads(pq.read_metadata(path).metadata[_INDEX.encode()])
        self._rest = ParquetSource(File.at(fsspec.filesystem("file"), str(path)), footers)
        self._path, self._columns = str(path.with_suffix(_PACKED)), list(index["kinds"])
        self._places, self.group_rows = np.array(index["places"], np.int64), index["rows"]
        packed = {name: Field(pa.type_for_alias(kind)) for name, kind in index["kinds"].items()}
        super().__init__({**self._rest.fields, **packed})

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._table(group, names, None)

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        if self.group_rows[group] <= max(len(rows), BLOCK_ROWS):  # There is nothing to skip.
            return super().take(group, names, rows)
        return self._table(group, names, rows)

    def files(self) -> Sequence[FileSource]:
        return [self._rest]

    def row_bytes(self, names: Sequence[str]) -> float:
        others = [name for name in names if name not in self._columns]
        size = sum(self.fields[name].dtype.itemsize for name in names if name not in others)
        return size + (self._rest.row_bytes(others) if others else 0)

    def identity(self) -> Any:
        return [self._rest.identity(), self.checksums()]

    def checksums(self, *, reads: bool = True) -> list[int]:
        return [zlib.crc32(self._places.tobytes()), *self._rest.checksums(reads=reads)]

    def locate(self, group: int) -> str:
        return self._rest.locate(group)

    def _table(self, group: int, names: Sequence[str], rows: HostArray | None) -> pa.Table:
        columns = {}
        if others := [name for name in names if name not in self._columns]:
            rest = self._rest
            table = rest.read(group, others) if rows is None else rest.take(group, others, rows)
            columns = dict(zip(others, table.columns, strict=True))
        first, last = (0, self.group_rows[group] - 1) if rows is None else rows[[0, -1]].tolist()
        picks = None if rows is None or len(rows) > last - first else rows - first
        with open(self._path, "rb", buffering=0) as file:
            for name in set(names).difference(others):
                array = self._unpacked(file, group, name, first, last + 1)
                columns[name] = array if picks is None else array.take(picks)
        return pa.table([columns[name] for name in names], list(names))

    def _unpacked(self, file: Any, group: int, name: str, first: int, stop: int) -> pa.Array:
        """Only the blocks that hold the rows `first:stop` are read."""
        start, size, checksum = self._places[group, self._columns.index(name)].tolist()
        file.seek(start)
        if zlib.crc32(head := file.read(size)) != checksum:
            raise self._damaged()
        rows, skipped = self.group_rows[group], first - first % BLOCK_ROWS
        blocks = np.frombuffer(head, BLOCK, -(-rows // BLOCK_ROWS))
        valid = pa.py_buffer(head)[blocks.nbytes + skipped // 8 :] if size > blocks.nbytes else None
        file.seek(start + size + packed_bytes(blocks, skipped))
        blocks = blocks[skipped // BLOCK_ROWS :]
        count = min(stop + -stop % BLOCK_ROWS, rows) - skipped
        packed = empty((packed_bytes(blocks, count) + SLACK,), np.uint8)
        is_whole = file.readinto(packed[:-SLACK]) == len(packed) - SLACK
        if not is_whole or (values := unpack(blocks, packed, count)) is None:
            raise self._damaged()
        kind = self.fields[name].arrow_type
        buffers = [valid, pa.py_buffer(values.astype(numpy_dtype(kind), copy=False))]
        return pa.Array.from_buffers(kind, stop - first, buffers, offset=first - skipped)

    def _damaged(self) -> OSError:
        return OSError(f"{self._path} is damaged. Delete its folder, and it will be made again.")


def open_groups(folder: Path) -> Source:
    """The groups of a folder's files, in the order of their names."""
    footers, paths = Footers({}), sorted(folder.glob("*.parquet"))
    return Chain([_CachedFile(path, footers) for path in paths], list(map(str, paths)))
