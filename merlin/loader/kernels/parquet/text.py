"""Decodes strings as a pool that has each once, and a pick for each item.

A string is stored as its size and its bytes, in the chunk's dictionary or, once a writer has given
that up, in the data page. Either way it gets an *entry*, numbered from 1, and a page is first
decoded as those numbers. A string joins the pool when a wanted row first has it. Its entry, which
held its address, then holds the negative of its pick. Entry 0 and pick 0 stand for a null.
"""

from merlin.loader.kernels.compiler import copy, inline, subroutine
from merlin.loader.kernels.machine import Record, load8, load32, load64, store32, store64

SIZE_BYTES = 4
_SHORT = 16
_NEVER = 2**62


@subroutine
def add_entries(at: int, end: int, count: int, known: int, numbers: int, work: Record) -> bool:
    """Put `count` strings after the `known` entries, and their numbers at `numbers`."""
    if known + count >= work["most_entries"]:
        return False
    entries = work["text_entries"]
    store64(entries, 0)
    for i in range(count):
        if at + SIZE_BYTES > end:
            return False
        store64(entries + 8 * (known + 1 + i), at)
        store32(numbers + 4 * i, known + 1 + i)
        at += SIZE_BYTES + load32(at)
    return at <= end


@subroutine
def pick_strings(items: int, rows: int, column: Record, work: Record) -> bool:
    """Turn the entries of a page's `items` into picks. The chunk ends with row `rows`."""
    start, entries, picks = column["items"], work["text_entries"], column["values"]
    first = max(start, _first_item(column["before"], column))
    stop = min(start + items, _first_item(rows - column["after"], column))
    pool, bounds, count = column["text"], column["bounds"], column["strings"]
    size = load64(bounds + 8 * count)
    for i in range(first, stop):
        place = entries + 8 * load32(picks + 4 * i)
        entry = load64(place)
        if entry > 0:
            length = load32(entry)
            if size + length > column["text_room"]:
                return False
            if length <= _SHORT:
                copy(pool + size, entry + SIZE_BYTES, _SHORT)
            else:
                copy(pool + size, entry + SIZE_BYTES, length)
            entry, size, count = -count, size + length, count + 1
            store64(place, entry)
            store64(bounds + 8 * count, size)
        store32(picks + 4 * i, -entry)
    column["strings"] = count
    return True


@inline
def _first_item(row: int, column: Record) -> int:
    if not column["item_level"]:
        return row
    return load64(column["offsets"] + 8 * row) if row < column["rows"] else _NEVER


@inline
def open_pool(column: Record) -> None:
    store64(column["bounds"], 0)
    store64(column["bounds"] + 8, 0)
    column["strings"] = 1


@subroutine
def close_pool(column: Record) -> None:
    pool, bits = column["text"], 0
    column["text_bytes"] = load64(column["bounds"] + 8 * column["strings"])
    for i in range(column["text_bytes"]):
        bits |= load8(pool + i)
    column["is_ascii"] = bits < 128
