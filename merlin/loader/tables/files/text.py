"""word2vec and GloVe text: on each line an id, then its numbers.

word2vec and fastText put the number of vectors and their size on a line before them.
"""

import itertools
import re
import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.errors import TextError
from merlin.loader.kernels.memory import HostArray
from merlin.loader.storage.file import File
from merlin.loader.storage.text import BLOCK_BYTES, Block, TextFile, excerpt, split_lines
from merlin.loader.tables.files.request import Advance, TableRequest, VectorBlock

_NUMBER = r"(?i:[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?))"
# An id that has swallowed a field: it has a tab, or ends in a number however that is written.
_SWALLOWED = rf"\t| ({_NUMBER}|[^\pL ]*[0-9]([eE]?[^\pL ])*)$"
_JOINED = re.compile(rf".+[:,;|=]{_NUMBER}")
is_number = re.compile(_NUMBER).fullmatch
_LAYOUT = "Each line needs an id and then its numbers, like 0.5, parted by spaces or tabs."


class _Lines(NamedTuple):
    text: pa.Array  # Trimmed, and none empty.
    numbers: HostArray

    def error(self, index: int, problem: str) -> TextError:
        line = excerpt(self.text[index].as_py())
        return TextError(f"line {self.numbers[index]:,} ({line}) {problem}")


def read(request: TableRequest, files: list[File], advance: Advance) -> Iterator[VectorBlock]:
    if request.id_column is not None or request.vector_columns is not None:
        raise ValueError("Text has no named columns; leave out id_column and vector_columns.")
    (file,) = files
    text = TextFile(file, request.encoding)
    with text.named_in_errors():
        if re.search(r"\.bin(\.\w+)?$", file.path):
            raise TextError("binary models are not supported. Export the vectors as text.")
        blocks = text.blocks(BLOCK_BYTES, lambda size: advance(size / max(file.size, 1)))
        yield from _blocks(lines for lines in map(_split, blocks) if len(lines.text))


def typed_ids(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Integers if every id is one and reads back the same, so that "007" stays text."""
    for kind in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            integers = ids.cast(kind)
            if integers.cast(ids.type).equals(ids):
                return integers
    return ids


def _split(block: Block) -> _Lines:
    lines = pc.ascii_trim(split_lines(block.data), " \t\x1a")  # Other kinds of space are words.
    kept = np.flatnonzero(pc.binary_length(lines).to_numpy())
    return _Lines(lines.take(kept), kept + block.first_line)


def _blocks(blocks: Iterator[_Lines]) -> Iterator[VectorBlock]:
    if (first := next(blocks, None)) is None:
        return
    promised, dim = _count_and_size(first)
    if promised is not None:
        first = _Lines(first.text[1:], first.numbers[1:])
    found = 0
    for lines in itertools.chain([first], blocks):
        found += len(lines.text)
        if len(lines.text):
            yield _parse(lines, dim)
    if promised not in (None, found):
        raise TextError(
            f"its first line promises {promised:,} vectors, but it has {found:,}. If it was cut "
            "on purpose, correct or remove that line."
        )


def _count_and_size(lines: _Lines) -> tuple[int | None, int]:
    """The number of vectors, if a header gives it, and their size."""
    sample = pc.ascii_split_whitespace(lines.text[:9]).to_pylist()
    first, *rest = sample
    if len(first) == 2 and all(
        field.isascii() and field.isdigit() and len(field) < 10 for field in first
    ):
        count, dim = map(int, first)
        if dim == 1 or (dim and (not rest or len(rest[0]) != 2)):  # Else it is a 1-D vector.
            return count, dim
    starts = [fields[0] for fields in sample]
    if all(map(is_number, starts)) and any("." in start for start in starts):
        problem = "and the next ones begin with fractions, not ids. For vectors without ids, use "
        raise lines.error(0, problem + "EmbeddingOperator(np.loadtxt(path, np.float32)).")
    if all(map(_JOINED.fullmatch, starts)) and any("." in start for start in starts):
        raise lines.error(
            0,
            "and the next ones seem to join the id to its first number. Part them with a space. "
            "If the ids do look so, begin with a line of the vectors' count and size.",
        )
    # By a vote, so that a fault in the first line is not blamed on the second.
    sizes = (len(list(itertools.takewhile(is_number, fields[:0:-1]))) for fields in sample)
    if not (dim := statistics.mode(sizes)):
        raise lines.error(0, f"does not end in numbers. {_LAYOUT}")
    return None, dim


def _parse(lines: _Lines, dim: int) -> VectorBlock:
    # From the right, because a few of GloVe's words have spaces in them.
    fields = pc.ascii_split_whitespace(lines.text, max_splits=dim, reverse=True)
    counts = pc.list_value_length(fields).to_numpy() - 1
    if (wrong := counts != dim).any():
        at = int(wrong.argmax())
        raise lines.error(at, f"has {counts[at]} numbers after its id, not {dim}. {_LAYOUT}")
    ids = pc.list_element(fields, 0)
    if (at := _first(pc.match_substring_regex(ids, _SWALLOWED))) >= 0:
        raise lines.error(at, f"has more than {dim} numbers, or a miswritten one. {_LAYOUT}")
    cells = fields.flatten().filter(np.tile(np.arange(dim + 1) > 0, len(ids)))
    try:
        values = cells.cast(pa.float32()).to_numpy()
    except pa.ArrowInvalid:
        at = _first(pc.invert(pc.match_substring_regex(cells, f"^{_NUMBER}$")))
        cell = excerpt(cells[at].as_py())
        problem = f"has {cell} in place of one of its {dim} numbers. {_LAYOUT}"
        raise lines.error(at // dim, problem) from None
    if not (finite := np.isfinite(values)).all():
        at = int(finite.argmin())
        raise lines.error(at // dim, f"has {cells[at]}, which is not a finite float32. Correct it.")
    return VectorBlock(values.reshape(-1, dim), ids)


def _first(matches: pa.Array) -> int:
    return int(pc.index(matches, True).as_py())
