"""Writes Parquet in row groups that shuffle well.

The caller chooses the rule that cuts the groups: `by_decoded_size` or `by_text_size`.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from merlin.loader.threads import stream_in_threads

GROUP_ROWS = 2**16
GROUP_BYTES = 2**25  # Decoded. A loader's default buffer mixes at least seven such groups.
FILE_BYTES = 2**28
# Saved loader states and splits depend on where converted text is cut, so these never change.
TEXT_GROUP_ROWS = 2**16
TEXT_GROUP_BYTES = 2**26
# By default a whole group of distinct ids is put in a dictionary, for no gain.
TUNED: dict[str, object] = {"write_page_checksum": True, "dictionary_pagesize_limit": 2**17}
_SAMPLE_ROWS = 2**13


def write_file(
    path: Path,
    schema: pa.Schema,
    groups: Iterable[pa.Table],
    *,
    most_bytes: float = math.inf,
    options: Mapping[str, object] = TUNED,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write each table as a row group, until they end or the file has `most_bytes`.

    `metadata` is read after the last group, so whatever makes the groups can add to it.
    """
    with pa.OSFile(str(path), "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
        for group in groups:
            writer.write_table(group, len(group))
            if file.tell() >= most_bytes:
                break
        if metadata:
            writer.add_key_value_metadata(metadata)


def write_converted_text(path: Path, schema: pa.Schema, groups: Iterator[pa.Table]) -> None:
    """Not `TUNED`. That would change the sizes of the strings in its footers, which decide a
    loader's windows, and so the order of the rows under a saved state."""
    options = {}
    if (first := next(groups, None)) is not None:
        groups, sample = chain([first], groups), first[:_SAMPLE_ROWS].combine_chunks()
        columns = zip(sample.column_names, sample.columns, strict=True)
        options["use_dictionary"] = [
            path for name, column in columns for path in _worth_a_dictionary(name, column.chunk(0))
        ]
    with pa.OSFile(str(path), "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
        # One thread writes while this one reads on, so Ctrl-C never waits for a download.
        deque(stream_in_threads(lambda group: writer.write_table(group, len(group)), groups, 1), 0)


def _worth_a_dictionary(path: str, sample: pa.Array) -> Iterator[str]:
    """The paths of strings, and of numbers that repeat. For others it takes ten times as long."""
    if pa.types.is_struct(sample.type):
        for member, values in zip(sample.type, sample.flatten(), strict=True):
            yield from _worth_a_dictionary(f"{path}.{member.name}", values)
    elif pa.types.is_list(sample.type):
        yield from _worth_a_dictionary(f"{path}.list.element", sample.flatten()[:_SAMPLE_ROWS])
    elif pa.types.is_null(sample.type):
        return
    elif sample.type == pa.string() or 4 * pc.count_distinct(sample).as_py() <= 3 * len(sample):
        yield path


def write_folder(folder: Path, schema: pa.Schema, groups: Iterator[pa.Table]) -> None:
    """Write files of about `FILE_BYTES`. With no rows, one file holds the schema."""
    folder.mkdir()
    for number in count():
        first = next(groups, None)
        if first is None and number:
            return
        rest = [] if first is None else chain([first], groups)
        write_file(folder / f"part-{number:05}.parquet", schema, rest, most_bytes=FILE_BYTES)


def by_decoded_size(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The rows in groups of `GROUP_ROWS`, or of `GROUP_BYTES` if they are wide."""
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


def text_group_rows(columns: int) -> int:
    return max(1, min(TEXT_GROUP_ROWS, TEXT_GROUP_BYTES // (8 * columns)))


def by_text_size(pieces: Iterable[tuple[pa.RecordBatch, int]], rows: int) -> Iterator[pa.Table]:
    """`pieces`, each with its size as text, in groups of `rows`, or fewer if they are long.

    Sizes in Arrow's memory are not used: they could change with its version, and move the rows
    under a saved position.
    """
    pending, size = pa.table({}), 0
    for piece, piece_size in pieces:
        pending = pa.Table.from_batches([*pending.to_batches(), piece], piece.schema)
        size += piece_size
        while len(pending) >= rows or (size >= TEXT_GROUP_BYTES and len(pending)):
            yield pending[:rows]
            pending = pending[rows:]
            size = piece_size * len(pending) // len(piece)
    if len(pending):
        yield pending
