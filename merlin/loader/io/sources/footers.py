"""What Parquet footers say, and how many of them stay in memory."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.io.fields import fields_of, leaves
from merlin.loader.io.files.file import File
from merlin.loader.io.files.remote import is_damage
from merlin.loader.io.sources.chunks import Chunks, chunk_span

_KEPT_BYTES = 32 * 2**20  # As stored. Parsed, a footer takes about ten times as much.
_TAIL = 64 * 2**10
_INDEX_BYTES = 2**20  # As far as we look past page indexes for a seam between files.


class Layout:
    """Where the columns of one schema are stored. Files with the same schema share it."""

    def __init__(self, footer: pq.FileMetaData, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        stored = [footer.schema.column(position) for position in range(footer.num_columns)]
        schema = _arrow_schema(footer, "ns")
        paths = [field.path for field in leaves(schema)]
        self.positions = {".".join(path): position for position, path in enumerate(paths)}
        int96 = {name for name, at in self.positions.items() if stored[at].physical_type == "INT96"}
        # Arrow takes one unit for all the int96 columns of a file.
        coarser = any(
            dtypes[name].kind == "M" and dtypes[name] != "M8[ns]" for name in int96 & {*dtypes}
        )
        self.int96_unit = "us" if coarser else "ns"
        self.int96_in_nanoseconds = set() if coarser else int96
        self.schema = _arrow_schema(footer, "us") if coarser else schema
        self.fields = fields_of(self.schema)
        siblings = defaultdict(list)
        for position, path in enumerate(paths):
            siblings[path[0]].append(position)
        # Arrow reads any members of a struct alone, but a map only whole.
        self._columns = {
            name: siblings[paths[at][0]] if {"key", "value"} & {*paths[at][1:]} else [at]
            for name, at in self.positions.items()
        }
        self._witnesses = self._choose_witnesses()

    def columns(self, names: Sequence[str]) -> list[int]:
        return list(dict.fromkeys(column for name in names for column in self._columns[name]))

    def extremes(self, chunks: Chunks, footer: pq.FileMetaData, groups: Sequence[int]) -> int:
        """A checksum of a few columns' least and greatest values in the first and last group."""
        found = []
        positions = [self.positions[name] for name in self._witnesses]
        for chunk in chunks.sound(footer, [*groups[:1], *groups[1:][-1:]], positions):
            if (statistics := chunk.statistics) is not None and statistics.has_min_max:
                found.append(f"{statistics.min_raw + 0} {statistics.max_raw + 0}")
        return zlib.crc32(" ".join(found).encode())

    def _choose_witnesses(self) -> list[str]:
        """Integers, because readers of every version agree on their statistics."""
        signed = [n for n, field in self.fields.items() if pa.types.is_signed_integer(field.kind)]
        return sorted(signed)[:8]


class Footers:
    """The footers of a data set. Past a budget, they are parsed again when they are needed."""

    def __init__(self, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        self._dtypes = dtypes
        self._layouts: dict[tuple[str, bytes], Layout] = {}
        self._alive: MutableMapping[File, pq.FileMetaData] = weakref.WeakValueDictionary()
        self._kept: list[pq.FileMetaData] = []
        self._kept_bytes = 0
        self._latest = None
        self.chunks = Chunks()

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, (self._dtypes,)

    def get(self, file: File) -> pq.FileMetaData:
        if (footer := self._alive.get(file)) is None:
            footer = self._alive[file] = self._latest = _read_footer(file)
            is_cheap = file.is_local and footer.serialized_size <= _TAIL  # To parse again.
            if self._kept_bytes < (_KEPT_BYTES // 8 if is_cheap else _KEPT_BYTES):
                self._kept_bytes += footer.serialized_size
                self._kept.append(footer)
        return footer

    def layout(self, footer: pq.FileMetaData) -> Layout:
        stored = repr(footer.schema).partition("\n")[2]  # The first line is an address.
        key = (stored, _arrow_schema(footer, "ns").remove_metadata().serialize().to_pybytes())
        if key not in self._layouts:
            self._layouts.setdefault(key, Layout(footer, self._dtypes))
        return self._layouts[key]


def check_not_joined(file: File, chunks: Chunks, footer: pq.FileMetaData) -> None:
    """In files joined end to end, the last footer would describe the first file's bytes."""
    if not (footer.num_row_groups and footer.num_columns):
        return
    last = chunks.sound(footer, [footer.num_row_groups - 1], [footer.num_columns - 1])
    # What the footer does not account for: its page indexes, and any files before its own.
    spare = file.size - footer.serialized_size - 8 - chunk_span(last[0])[1] if last else 0
    # A request for every remote file is too dear, and page indexes are seldom this large.
    if spare > (0 if file.is_local else file.size // 16):
        start = max(0, spare - _INDEX_BYTES)
        with file.open() as source:
            if b"PAR1PAR1" in source.read_at(spare + 4 - start, start):
                raise ValueError(
                    f"{file.name} is several Parquet files joined end to end, which the format "
                    "does not allow. Pass the separate files, or their folder."
                )


def _arrow_schema(footer: pq.FileMetaData, int96_unit: str) -> pa.Schema:
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(b""), metadata=footer, coerce_int96_timestamp_unit=int96_unit)
    return reader.schema_arrow


def _read_footer(file: File) -> pq.FileMetaData:
    source = file.open([(max(0, file.size - _TAIL), file.size)])
    try:
        reader = pq.ParquetReader()
        reader.open(source)
        return reader.metadata
    except Exception as error:
        if not is_damage(error):
            raise
        raise ValueError(
            f"{file.name} is not a whole Parquet file; it may be cut short, still being written "
            f"or in another format. Write it again or leave it out. ({error})"
        ) from None
    finally:
        source.close()
