"""Read JSON Lines as tables whose every scalar is marked text."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.json

from merlin.loader.io.text.blocks import BLOCK_BYTES, Block, arrow_input, from_line
from merlin.loader.io.text.marking import mark_scalars
from merlin.loader.io.text.options import TextError
from merlin.loader.io.text.source import Source

_MAX_CELLS = 2**24
_ONE_OBJECT_A_LINE = (
    "Each line must be one JSON object, as `jq -c '.[]'` makes of an array and pandas writes "
    'with to_json(orient="records", lines=True).'
)


@dataclass(frozen=True)
class JsonLinesFile:
    source: Source
    skip_rows: int = 0

    def tables(self, advance: Callable[[int], object]) -> Iterator[tuple[pa.Table, int]]:
        """Yield blocks of rows, each with its size and with the keys that it happens to have."""
        for block in from_line(self.source.blocks(BLOCK_BYTES, advance), 1 + self.skip_rows):
            if block.first_line == 1 and re.fullmatch(rb'\{"[^"]*":\{"0":.*\s*', block.data):
                raise TextError(f"it holds a data frame column by column. {_ONE_OBJECT_A_LINE}")
            yield from _parse(block)


def _parse(block: Block) -> Iterator[tuple[pa.Table, int]]:
    if not block.data.strip():
        return
    try:
        marked, keys = mark_scalars(block)
        middle = block.data.find(b"\n", len(block.data) // 2, -1) + 1
        if middle and keys * block.data.count(b"{") > _MAX_CELLS:
            # Sparse objects: Arrow would fill in every absent key of every one.
            yield from _parse(Block(block.data[:middle], block.first_line))
            yield from _parse(block.after(middle))
            return
        table = _read_json(marked)
    except (pa.ArrowInvalid, UnicodeError) as error:
        raise _explain(block, error) from None
    yield table, len(block.data)


def _read_json(marked: memoryview) -> pa.Table:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(marked) + 1)
    table = pyarrow.json.read_json(arrow_input(marked), options)
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:  # Older Arrow drops the nulls of a list whose type it has yet to see.
        schema = pa.schema(list(_without_null_types(pa.struct(list(table.schema)))))
        table = pyarrow.json.read_json(
            arrow_input(marked), options, pyarrow.json.ParseOptions(schema)
        )
        table.validate(full=True)
    return table


def _without_null_types(type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(type):
        return pa.list_(_without_null_types(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct([(member.name, _without_null_types(member.type)) for member in type])
    return pa.string()


def _explain(block: Block, error: Exception) -> TextError:
    """Find the line at fault. Arrow's own row numbers count from the block and skip blank lines."""
    for line in re.finditer(rb"[^\r\n]+", block.data):
        try:
            if not line[0].strip() or isinstance(json.loads(line[0].decode(), parse_int=str), dict):
                continue
            fault = "is not an object"
        except (ValueError, RecursionError) as invalid:
            fault = f"is not valid JSON ({getattr(invalid, 'msg', invalid)})"
        return TextError(f"{block.describe(line.start())} {fault}. {_ONE_OBJECT_A_LINE}")
    reason = str(error).removeprefix("JSON parse error: ")
    reason = re.sub(r"\b(from|to) string\b", r"\1 a single value", reason)
    if row := re.search(r" in row (\d+)$", reason):
        lines = list(re.finditer(rb"\S[^\r\n]*", block.data))
        where = block.describe(lines[min(int(row[1]), len(lines) - 1)].start())
        return TextError(f"{where}: {reason[: row.start()].rstrip('.')}. Mend that line.")
    return TextError(f"from line {block.first_line:,} on: {reason}")
