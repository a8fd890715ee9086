"""Rewrite JSON Lines so that Arrow reads every scalar as text.

Arrow would round large integers to floats and guess types from one block. So each scalar becomes
a string that begins with a mark: `{"a": 12, "b": "x"}` is `{"a": "#12", "b": "'x"}`.
"""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from merlin.loader.io.text.blocks import Block
from merlin.loader.io.text.options import MAX_COLUMNS, MAX_NESTING, TextError, too_many_columns

LITERAL_MARK, STRING_MARK = "#", "'"

_LITERAL = r"^(-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|true|false|null|NaN|-?Inf(inity)?)$"

# Every byte's role, as a table for `bytes.translate`.
_OTHER, _SPACE, _LINE_END, _COMMA, _COLON, _QUOTE, _OPEN, _CLOSE = range(8)
_MEMBERS = (b"", b" \t", b"\r\n", b",", b":", b'"', b"{[", b"}]")
_ROLES = bytes(
    next((role for role, members in enumerate(_MEMBERS) if byte in members), _OTHER)
    for byte in range(256)
)

_Positions = npt.NDArray[np.intp]


def mark_scalars(block: Block) -> tuple[memoryview, int]:
    """Return the rewritten lines and the number of different keys in them."""
    data = np.frombuffer(block.data, np.uint8)
    unescaped = block.data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    roles = np.frombuffer(unescaped.translate(_ROLES), np.uint8)
    is_quote = roles == _QUOTE
    outside = ~np.logical_xor.accumulate(is_quote)
    quotes = np.flatnonzero(is_quote)
    # A literal is a run of other bytes outside strings, so its edges come in pairs.
    edges = np.flatnonzero(np.diff(outside & (roles == _OTHER), prepend=False))
    _check_structure(block, roles, outside, np.concatenate([quotes, edges]))

    keys = np.searchsorted(quotes, np.flatnonzero(outside & (roles == _COLON))) // 2 - 1
    starts, stops = edges[::2], edges[1::2]
    literals = pc.match_substring_regex(_spans(block, edges), _LITERAL)
    if keys.min(initial=0) < 0 or literals.false_count:
        raise pa.ArrowInvalid("a word is not in quotes")
    key_count = pc.count_distinct(_spans(block, quotes).take(keys)).as_py()
    if key_count > 2 * MAX_COLUMNS:  # Parents have keys too; columns are counted exactly later.
        raise too_many_columns()

    is_kept = data[starts] != ord("n")  # null can stand for a list or an object too.
    starts, stops, strings = starts[is_kept], stops[is_kept], np.delete(quotes[::2], keys) + 1
    marks = np.frombuffer(f'"{LITERAL_MARK}"{STRING_MARK}'.encode(), np.uint8)
    places = [starts, starts, stops, strings]
    marked = np.insert(data, np.concatenate(places), marks.repeat([len(at) for at in places]))
    return marked.data, key_count


def _check_structure(
    block: Block, roles: npt.NDArray[np.uint8], outside: npt.NDArray[np.bool_], scalars: _Positions
) -> None:
    """Refuse what can crash Arrow: deep nesting, and lines that are not objects."""
    brackets = np.flatnonzero(outside & (roles >= _OPEN))
    depths = np.append(0, np.where(roles[brackets] == _OPEN, 1, -1).cumsum())
    line_ends = np.flatnonzero(roles == _LINE_END)
    if depths.max() > MAX_NESTING:
        line = block.line_at(int(brackets[np.argmax(depths > MAX_NESTING) - 1]))
        raise TextError(f"line {line:,} is nested deeper than the limit of {MAX_NESTING} levels.")
    if (
        not outside[line_ends].all()
        or depths[np.searchsorted(brackets, line_ends)].any()
        or (depths[np.searchsorted(brackets, scalars)] < 1).any()
        or (np.frombuffer(block.data, np.uint8)[brackets[depths[:-1] < 1]] != ord("{")).any()
    ):
        raise pa.ArrowInvalid("a line is not one object")


def _spans(block: Block, edges: _Positions) -> pa.Array:
    """Return the bytes between each pair of edges."""
    if not len(edges):
        return pa.array([], pa.large_binary())
    buffers = [None, pa.py_buffer(edges.astype(np.int64)), pa.py_buffer(block.data)]
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)[::2]
