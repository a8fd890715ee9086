"""Read JSON Lines as tables whose every scalar is text, as the cells of a delimited file are.

Arrow would round large integers to floats and guess types from one block. So numbers and words are
put in quotes before it sees them, and what had none is counted apart.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.json

from merlin.loader.columns.nesting import MAX_NESTING
from merlin.loader.errors import TextError
from merlin.loader.kernels import text as scans
from merlin.loader.sources.text.options import too_many_columns
from merlin.loader.sources.text.survey import dotted
from merlin.loader.storage.text import BLOCK_BYTES, INNER_RETURN, Block, TextFile, from_line

_MAX_CELLS = 2**24
_ONE_OBJECT_A_LINE = (
    "Each line must be one JSON object, as `jq -c '.[]'` makes of an array and pandas writes "
    'with to_json(orient="records", lines=True).'
)
_SHAPES = {scans.SCALAR: "a single value", scans.LIST: "a list", scans.OBJECT: "an object"}

Keys = tuple[str, ...]  # From a line to a value. The items of a list are under "".


@dataclass
class Shapes:
    """What the keys of a data set's files have held so far.

    A key that has had several shapes is in `changing`, with the place that showed it. From then on
    its lists and objects are read as their JSON text.
    """

    first: dict[Keys, int] = field(default_factory=dict)
    changing: dict[Keys, str] = field(default_factory=dict)
    literals: Counter[Keys] = field(default_factory=Counter)

    def add(self, keys: Keys, place: list[int], block: Block, path: str) -> None:
        for start, shape in sorted((place[shape], shape) for shape in _SHAPES if place[shape]):
            if (first := self.first.setdefault(keys, shape)) != shape and keys not in self.changing:
                self.changing[keys] = (
                    f"{path}: on line {block.line_at(start - 1):,}, column {dotted(keys)!r} holds "
                    f"{_SHAPES[shape]}, but before that {_SHAPES[first]}"
                )


@dataclass(frozen=True)
class JsonLinesFile:
    text: TextFile
    shapes: Shapes
    skip_rows: int = 0

    def tables(self, advance: Callable[[int], object]) -> Iterator[tuple[pa.Table, int]]:
        """Yield blocks of rows, each with its size and with the keys that it happens to have."""
        for block in from_line(self.text.blocks(BLOCK_BYTES, advance), 1 + self.skip_rows):
            if block.first_line == 1 and re.fullmatch(rb'\{"[^"]*":\{"0":.*\s*', block.data):
                raise TextError(f"it holds a data frame column by column. {_ONE_OBJECT_A_LINE}")
            # Like a return, a tab is white space between values and invalid within them.
            yield from self._parse(Block(block.data.replace(INNER_RETURN, b"\t"), block.first_line))

    def _parse(self, block: Block) -> Iterator[tuple[pa.Table, int]]:
        if block.data.isspace():
            return
        scan = scans.JsonScan(block.data, MAX_NESTING)
        quoted = _quoted(scan, block)
        places = scan.places.tolist()
        names = [block.data[place[scans.KEY_START] : place[scans.KEY_STOP]] for place in places]
        middle = block.data.find(b"\n", len(block.data) // 2, -1) + 1
        if middle and len(set(names) - {b""}) * block.count(b"{") > _MAX_CELLS:
            # Sparse objects: Arrow would fill in every absent key of every one.
            yield from self._parse(Block(block.data[:middle], block.first_line))
            yield from self._parse(block.after(middle))
            return
        try:
            paths: list[Keys] = [()]
            for place, name in zip(places[1:], names[1:], strict=True):
                paths.append((*paths[place[scans.PARENT]], json.loads(name or b'""')))
                self.shapes.add(paths[-1], place, block, self.text.file.name)
            scan.places[:, scans.AS_TEXT] = [keys in self.shapes.changing for keys in paths]
            if scan.places[:, scans.AS_TEXT].any():
                quoted = _quoted(scan, block)
            table = _read_json(quoted, self._schema(paths))
        except ValueError as error:
            raise _explain(block, error) from None
        for keys, count in zip(paths, scan.places[:, scans.LITERALS].tolist(), strict=True):
            self.shapes.literals[keys] += count
        yield table, len(block.data)

    def _schema(self, paths: list[Keys]) -> pa.Schema:
        members: dict[Keys, dict[str, None]] = {keys: {} for keys in paths}
        for keys in paths[1:]:
            members[keys[:-1]][keys[-1]] = None

        def fields(keys: Keys) -> list[tuple[str, pa.DataType]]:
            return [(key, type_of((*keys, key))) for key in members[keys]]

        def type_of(keys: Keys) -> pa.DataType:
            shape = None if keys in self.shapes.changing else self.shapes.first.get(keys)
            if shape == scans.LIST:
                return pa.list_(type_of((*keys, "")) if members[keys] else pa.string())
            return pa.struct(fields(keys)) if shape == scans.OBJECT else pa.string()

        return pa.schema(fields(()))


def _quoted(scan: scans.JsonScan, block: Block) -> pa.Buffer:
    status, position, text = scan.run()
    if status == scans.TOO_DEEP:
        line = block.line_at(position)
        raise TextError(f"line {line:,} is nested deeper than the limit of {MAX_NESTING} levels.")
    if status == scans.TOO_WIDE:
        raise too_many_columns()
    if status == scans.INVALID:
        raise _explain(block, ValueError("a line is not one object"))
    return text


def _read_json(text: pa.Buffer, schema: pa.Schema) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(schema),
    )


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
    if row := re.search(r" in row (\d+)$", reason):
        lines = list(re.finditer(rb"\S[^\r\n]*", block.data))
        where = block.describe(lines[min(int(row[1]), len(lines) - 1)].start())
        return TextError(f"{where}: {reason[: row.start()].rstrip('.')}. Mend that line.")
    return TextError(f"from line {block.first_line:,} on: {reason}")
