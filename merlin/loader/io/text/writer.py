"""Write Parquet in row groups that shuffle well and depend on the data alone."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

GROUP_ROWS = 2**16
GROUP_BYTES = 2**26


def group_rows(columns: int) -> int:
    return max(1, min(GROUP_ROWS, GROUP_BYTES // (8 * columns)))


def write_groups(
    path: Path, schema: pa.Schema, pieces: Iterable[tuple[pa.RecordBatch, int]], rows: int
) -> None:
    """Write `pieces`, each with its size as text, in groups of `rows`, or fewer if they are long.

    Sizes in Arrow's memory are not used: they could change with its version, and move the rows
    under a saved position.
    """
    with open(path, "wb") as file, pq.ParquetWriter(file, schema) as writer:
        pending, size = schema.empty_table(), 0
        for piece, piece_size in pieces:
            pending = pa.concat_tables([pending, pa.Table.from_batches([piece])])
            size += piece_size
            while len(pending) >= rows or (size >= GROUP_BYTES and len(pending)):
                writer.write_table(pending[:rows], rows)
                pending = pending[rows:]
                size = piece_size * len(pending) // len(piece)
        if len(pending):
            writer.write_table(pending, rows)
