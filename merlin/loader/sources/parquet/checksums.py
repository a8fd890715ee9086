"""What tells a Parquet file from others of its shape. Loader states hold it: it never changes."""

import zlib
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from merlin.loader.arrow.checksums import checksum
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.arrow.sizes import spread
from merlin.loader.sources.parquet.footers import ColumnMap, Footer
from merlin.loader.sources.parquet.handles import open_reader
from merlin.loader.storage.file import File
from merlin.loader.storage.remote import is_damage

_COLUMNS, _ROWS, _BUFFER = 8, 256, 2**16


def file_checksums(
    file: File, footer: Footer, columns: ColumnMap, group_rows: Sequence[int], reads: bool
) -> list[int]:
    """Of the columns' names and all their statistics; if it `reads`, also of a few first pages."""
    extremes = footer.extremes(len(group_rows) * len(columns.stored))
    found = [zlib.crc32(" ".join(columns.positions).encode() + extremes.astype("<i8").tobytes())]
    if reads:
        groups = [group for group, rows in enumerate(group_rows) if rows]
        # The unit of an int96 depends on `dtypes`, and a sparse vector may be huge once filled in.
        names = sorted(
            name
            for name, field in columns.fields.items()
            if not (field.problem or field.packing)
            and columns.stored[columns.positions[name]].physical_type != "INT96"
        )
        with file.open() as opened:
            first_rows = partial(_first_rows, opened, footer, columns, groups[len(groups) // 2])
            found += (first_rows(names[at]) for at in spread(len(names), _COLUMNS))
        file.check_unchanged()
    return found


def _first_rows(
    opened: pa.NativeFile, footer: Footer, columns: ColumnMap, group: int, name: str
) -> int:
    """The loader may not read this column, so it is no error if it is damaged or encrypted."""
    try:
        reader = open_reader(opened, footer.parsed, columns.int96_unit, _BUFFER)
        for batch in reader.iter_batches(
            _ROWS, [group], columns.columns([name]), use_threads=False
        ):
            return checksum(flat_table(pa.Table.from_batches([batch]), columns.fields, [name]))
    except Exception as error:
        if not is_damage(error):
            raise
    return 0
