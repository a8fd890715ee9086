"""Decodes a data page into values, their validity and the offsets of lists.

A data page holds repetition levels, which are 0 where a row starts; definition levels, which tell
a value from a null or an empty list; and then the values that exist. An *item* is a value or a
null: what takes a place in the result.
"""

from merlin.loader.kernels.compiler import copy, inline, subroutine, variable
from merlin.loader.kernels.machine import (
    Record,
    load8,
    load32,
    load64,
    set_bytes,
    store8,
    store64,
)
from merlin.loader.kernels.parquet import DECLINED
from merlin.loader.kernels.parquet.format import (
    BOOLEAN,
    DATA_PAGE_V2,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
    TEXT,
)
from merlin.loader.kernels.parquet.runs import decode_bytes, find_zeros, look_up, repeats, unpack
from merlin.loader.kernels.parquet.text import add_entries, pick_strings


@inline
def decode_page(
    body: int, at: int, end: int, page: Record, column: Record, rows: int, work: Record
) -> bool:
    """Append a data page to `column`. `at:end` is what was compressed of its `body`."""
    count, levels = page["levels"], work["levels"]
    value_level, item_level = column["value_level"], column["item_level"]
    if page["type"] == DATA_PAGE_V2:
        repetitions, definitions = body, body + page["repetition_bytes"]
        repetitions_end, definitions_end = definitions, definitions + page["definition_bytes"]
    else:
        if min(page["repetition_encoding"], page["definition_encoding"]) < 0:
            return False
        repetitions, at = section(at, end, item_level > 0, page["repetition_encoding"])
        repetitions_end = at
        definitions, at = section(at, end, value_level > 0, page["definition_encoding"])
        definitions_end = at
        if at > end:
            return False

    values = items = count
    # Most pages have no nulls. Their levels are needed only to go on with a column's validity.
    if value_level and (
        column["nulls"] or not repeats(definitions, definitions_end, value_level, count)
    ):
        if not decode_bytes(definitions, definitions_end, 1 + (value_level > 1), count, levels):
            return False
        values = count_from(levels, count, value_level)
        if values < count:
            items = count_from(levels, count, item_level)
        if value_level == 2 and count_from(levels, count, variable(3)):
            return False

    if item_level:
        if not _add_lists(repetitions, repetitions_end, count, items, column, rows, work):
            return False
    elif count <= rows - column["rows"]:
        column["rows"] += count
    else:
        return False

    out = column["values"] + column["items"] * column["width"]
    is_final = values == items and column["width"] == column["stored_width"]
    existing = out if is_final else work["existing"]
    if not _decode_values(at, end, page["encoding"], values, column, work, existing):
        return False
    if values < items and not column["can_fill"]:
        return False
    if values < items or column["nulls"]:
        _add_validity(levels, count, column)
    column["nulls"] += items - values
    if not is_final:
        _spread(existing, items, column, out)
    if column["type"] == TEXT and not pick_strings(items, rows, column, work):
        return False
    column["items"] += items
    return True


@inline
def section(at: int, end: int, is_present: bool, encoding: int) -> tuple[int, int]:
    """The start and end of runs that follow their size. They end past `end` if they are broken."""
    if not is_present:
        return at, at
    if encoding != RLE or at + 4 > end:
        return at, end + 1
    return at + 4, at + 4 + load32(at)


@subroutine
def count_from(levels: int, count: int, least: int) -> int:
    """How many levels are `least` or more, added up eight at a time in the bytes of a word."""
    ones = 0x0101010101010101
    raised, found = (4 - least) * ones, 0
    for first in range(0, count, 960):  # No byte of the sums reaches 128.
        sums = 0
        for eight in range(min(960, count - first) >> 3):
            sums += load64(levels + first + 8 * eight) + raised >> 2 & ones
        for byte in range(8):
            found += sums >> 8 * byte & 255
    for i in range(count & ~7, count):
        found += load8(levels + i) >= least
    return found


@inline
def _add_lists(
    at: int, end: int, count: int, items: int, column: Record, rows: int, work: Record
) -> bool:
    """Append the offsets of the lists that start in a page, from its repetition levels."""
    offsets, before = column["offsets"] + 8 * column["rows"], column["items"]
    found = find_zeros(at, end, count, offsets, rows - column["rows"])
    if found == DECLINED:
        return False
    continues = found == 0 or load64(offsets) > 0
    if continues and (column["rows"] == work["first_row"] or load64(offsets - 8) == before):
        return False  # Only a list that has items can go on in the next page.
    store64(offsets + 8 * found, count)
    empty = 0
    for row in range(found):
        level = load64(offsets + 8 * row)
        store64(offsets + 8 * row, before + level - empty)
        if items < count:
            is_empty = load8(work["levels"] + level) < column["item_level"]
            if is_empty & (load64(offsets + 8 * row + 8) != level + 1):
                return False
            empty += is_empty
    column["rows"] += found
    return empty == count - items


@inline
def close_lists(column: Record) -> bool:
    """End the offsets, and say whether all the lists have any length that they must."""
    offsets, length = column["offsets"], column["length"]
    if column["item_level"]:
        store64(offsets + 8 * column["rows"], column["items"])
    wrong = 0
    for row in range(column["rows"] + 1 if length else 0):
        wrong |= load64(offsets + 8 * row) ^ row * length
    return wrong == 0


@inline
def _decode_values(
    at: int, end: int, encoding: int, count: int, column: Record, work: Record, out: int
) -> bool:
    width = column["stored_width"]
    if encoding in (RLE_DICTIONARY, PLAIN_DICTIONARY):
        dictionary, entries = work["dictionary"], work["entries"]
        return dictionary != 0 and look_up(at, end, count, dictionary, entries, width, out)
    if column["type"] == TEXT:
        return encoding == PLAIN and add_entries(at, end, count, work["entries"], out, work)
    if column["type"] != BOOLEAN:
        if encoding != PLAIN or count * width > end - at:
            return False
        copy(out, at, count * width)
    elif encoding == PLAIN:
        if count > 8 * (end - at):
            return False
        unpack(at, variable(1), count, out)
    else:
        runs, stop = section(at, end, True, encoding)
        return stop <= end and decode_bytes(runs, stop, variable(1), count, out)
    return True


@inline
def _add_validity(levels: int, count: int, column: Record) -> None:
    """Append whether each item of a page exists."""
    value_level, item_level = column["value_level"], column["item_level"]
    out = column["valid"] + column["items"]
    if column["nulls"] == 0:
        set_bytes(column["valid"], 1, column["items"])
    if item_level == 0:  # The levels are 0 and 1.
        copy(out, levels, count)
        return
    for i in range(count):
        level = load8(levels + i)
        store8(out, level == value_level)
        out += level >= item_level


@inline
def _spread(existing: int, items: int, column: Record, out: int) -> None:
    """Put a page's values in their places at their final width, and the fill in the others."""
    width, stored_width, fill = column["width"], column["stored_width"], column["fill"]
    valid, has_nulls = column["valid"] + column["items"], column["nulls"] > 0
    for i in range(items):
        exists = -load8(valid + i) if has_nulls else -1  # A mask, as a branch would often miss.
        store64(out + i * width, load64(existing) & exists | fill & ~exists)
        existing += stored_width & exists
