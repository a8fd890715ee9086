"""One ORC file, read a stripe at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from merlin.loader.arrow.fields import fields_of
from merlin.loader.sources.memory import MemorySource
from merlin.loader.sources.source import FileSource
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import CONCURRENCY, is_damage


class OrcSource(FileSource):
    def __init__(self, file: File) -> None:
        self.file, self.concurrency = file, 0 if file.is_local else CONCURRENCY
        with self._opened() as orc:
            self.stored_schema = schema = orc.schema
            # pyarrow does not say how many rows a stripe has, so one column is read to count them.
            ranked = sorted(schema, key=lambda field: not pa.types.is_primitive(field.type))
            narrow = [field.name for field in ranked[:1]]  # Spark's empty files have none.
            self.group_rows = [len(orc.read_stripe(at, narrow)) for at in range(orc.nstripes)]
            if sum(self.group_rows) != orc.nrows:
                raise OSError("its stripes and its footer disagree on the number of rows")
            middle = [orc.read_stripe(orc.nstripes // 2)] if orc.nstripes else []
            sample = MemorySource(pa.Table.from_batches(middle, schema))
        self.fields = fields_of(schema)
        self._sizes, self._identity = sample.column_bytes, sample.identity()
        self._checksums = sample.checksums()

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        stored = self.stored_names(names)
        try:
            with self._opened() as orc:
                return pa.table(orc.read_stripe(group, stored)).select(stored)
        finally:
            self.file.check_unchanged()

    def row_bytes(self, names: Sequence[str]) -> float:
        return sum(self._sizes[name] for name in names)

    def identity(self) -> Any:
        return self._identity

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self._checksums

    def locate(self, group: int) -> str:
        return f"stripe {group} of {self.file.name}"

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        from pyarrow.orc import ORCFile  # Some builds of pyarrow lack it.

        with self.file.open() as opened:
            try:
                yield ORCFile(opened)
            except Exception as error:
                if not is_damage(error):
                    raise
                raise ValueError(
                    f"{self.file.name} is not a whole ORC file; it may be cut short, damaged or in "
                    f"another format. Write it again or leave it out. ({error})"
                ) from None
