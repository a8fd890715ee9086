"""Scans of text that Arrow has no function for. Arrow still does the parsing."""

import numpy as np
import pyarrow as pa

from merlin.loader.kernels.compiler import inline, kernel, stand_in
from merlin.loader.kernels.hashing import hash_strings
from merlin.loader.kernels.machine import load8, load64, store8, store64, trailing_zeros
from merlin.loader.kernels.memory import HostArray, address, empty, items_at

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_EACH, _ALL = np.uint64(0x0101010101010101), np.uint64(2**64 - 1)
_FORM_BITS, _PLACE_BITS = 14, 18
_TAB, _LINE_FEED, _RETURN, _SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON = b'\t\n\r "\\,:'
_BRACE, _END_BRACE, _BRACKET, _END_BRACKET, _ZERO, _N = b"{}[]0n"
_MINUS, _PLUS, _POINT, _E = b"-+.e"
_WORDS = tuple(map(int.from_bytes, [b"true", b"false", b"null", b"NaN"]))
_INFINITIES = tuple(map(int.from_bytes, [b"Inf", b"Infinity"]))
_ENDS_LITERAL = np.isin(np.arange(256), list(b'\t\n\r ",:{}[]'))

# What `JsonScan` records of each place, such as "the key `id` in the items of `events`". The items
# of a list have no key. Shapes hold the position of their first value plus one, or else 0.
PARENT, KEY_START, KEY_STOP, SCALAR, LIST, OBJECT, LITERALS, AS_TEXT, _HASH = range(9)
_MAX_PLACES = 2 ** (_PLACE_BITS - 1)
# Why it stopped.
DONE, INVALID, TOO_DEEP, TOO_WIDE = range(4)


def number_forms(cells: pa.StringArray) -> tuple[HostArray, HostArray, HostArray]:
    """Number the cells by form. Return each cell's number, and each number's first cell and hash.

    Cells of one form differ only in their digits, and each run of those begins with 0, with 9 or
    with another in all of them. A form may get several numbers. A null is an empty cell.
    """
    _, offsets, data = cells.buffers()
    numbers, firsts, hashes = empty((3, len(cells)), np.int64)
    edges = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    count = _number_forms(data.address, edges, numbers, firsts, hashes)
    return numbers, firsts[:count], hashes[:count]


@kernel
def _number_forms(
    source: int, edges: HostArray, numbers: HostArray, firsts: HostArray, hashes: HostArray
) -> int:
    recent, count, end = np.full(2**_FORM_BITS, -1, np.int32), 0, source + edges[-1]
    for cell in range(len(numbers)):
        start, stop = source + edges[cell], source + edges[cell + 1]
        form, digits = np.uint64(stop - start) * _MULTIPLIER, np.uint64(0)
        for at in range(start, stop, 8):
            word = _word(at, end) & _ALL >> np.uint64(8 * max(0, 8 - (stop - at)))
            before, digits = digits >> np.uint64(56), _digits(word)
            leading = digits & ~(digits << np.uint64(8) | before)
            values = word & digits * np.uint64(15)
            above_0, above_8 = values + _EACH * np.uint64(15), values + _EACH * np.uint64(7)
            word += (above_0 >> np.uint64(4) & leading) + (above_8 >> np.uint64(4) & leading)
            form = _mix(form, word - values)
        slot = form >> np.uint64(64 - _FORM_BITS)
        if recent[slot] < 0 or hashes[recent[slot]] != np.int64(form):
            recent[slot], firsts[count], hashes[count] = count, cell, np.int64(form)
            count += 1
        numbers[cell] = recent[slot]
    return count


@stand_in(_number_forms)
def _number_forms_in_numpy(
    source: int, edges: HostArray, numbers: HostArray, firsts: HostArray, hashes: HostArray
) -> int:
    offsets = (edges - edges[0]).astype(np.int64)
    text = items_at(source + int(edges[0]), offsets[-1], 1).view(np.uint8)
    values = text - np.uint8(_ZERO)
    is_digit = values < 10
    leads = np.append(True, ~is_digit)
    leads[offsets] = True
    forms = text - is_digit * (values - leads[:-1] * ((values > 0).view(np.uint8) + (values > 8)))
    found = pa.array(hash_strings(forms, offsets).view(np.int64)).dictionary_encode()
    numbers[:], count = found.indices, len(found.dictionary)
    firsts[:count] = np.maximum.accumulate(numbers).searchsorted(np.arange(count))
    hashes[:count] = found.dictionary
    return count


class JsonScan:
    """Rewrites JSON Lines so that every scalar is a string, and records what each place holds.

    Strings and structure are left for a parser to check, apart from what could crash one: deep
    nesting, and lines that are not objects. `data` must end with a line end.
    """

    def __init__(self, data: bytes, max_depth: int) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._slots = np.zeros(2**_PLACE_BITS, np.int32)
        self._places = empty((min(_MAX_PLACES, len(data) + 1), _HASH + 1), np.int64)
        self._places[0] = 0
        self._stack = np.zeros((max_depth + 1, 2), np.int64)
        self._count = 1

    @property
    def places(self) -> HostArray:
        """A row for each place, parents first. Row 0 stands for the lines themselves."""
        return self._places[: self._count]

    def run(self) -> tuple[int, int, pa.Buffer]:
        """Return why and where the scan stopped, and the text so far.

        The lists and objects of places that are marked `AS_TEXT` become strings of their JSON.
        """
        out = pa.allocate_buffer(3 * len(self._data) + 8)  # Each `1,` can become `"1",`.
        self.places[:, SCALAR:AS_TEXT] = 0
        source, tables = address(self._data), (self._slots, self._places, self._count, self._stack)
        status, at, to, self._count = _scan_json(source, len(self._data), out.address, *tables)
        return status, at - source, out[: to - out.address]


@kernel
def _scan_json(
    source: int,
    size: int,
    to: int,
    slots: HostArray,
    places: HostArray,
    count: int,
    stack: HostArray,
) -> tuple[int, int, int, int]:
    """Read at address `at` and write at `to`. `stack` holds (place, is an object) by depth."""
    at, end = source, source + size
    depth = place = 0
    text_depth = -1  # The depth of the list or object that is being written as a string.
    expects_key = False
    while at < end:
        byte, start = load8(at), at
        at += 1
        shape, is_key, key = -1, False, np.uint64(place + 1) * _MULTIPLIER
        if byte == _QUOTE:
            is_key, shape, key = expects_key, SCALAR, np.uint64(stack[depth, 0] + 1) * _MULTIPLIER
            at, to, key = _copy_string(at, end, to, key, text_depth >= 0)
            if not at:
                return INVALID, start, to, count
        elif not _ENDS_LITERAL[byte]:
            at = _past_literal(start, end)
            if at == start or expects_key or not depth or not _ENDS_LITERAL[load8(at)]:
                return INVALID, start, to, count
            is_quoted = byte != _N and text_depth < 0  # null can stand for a list or an object too.
            store8(to, _QUOTE)
            to += is_quoted
            for done in range(0, at - start, 8):
                store64(to + done, int(_word(start + done, end)))
            to += at - start
            if is_quoted:
                to, shape = _put(to, _QUOTE, False), SCALAR
                places[place, LITERALS] += 1
        elif byte in (_BRACE, _BRACKET):
            if depth + 1 == len(stack):
                return TOO_DEEP, start, to, count
            if text_depth < 0 and places[place, AS_TEXT]:
                to, text_depth = _put(to, _QUOTE, False), depth
            to, depth = _put(to, byte, False), depth + 1
            shape, expects_key = OBJECT if byte == _BRACE else LIST, byte == _BRACE
            stack[depth, 0], stack[depth, 1] = place, expects_key
        elif byte in (_END_BRACE, _END_BRACKET):
            if not depth or stack[depth, 1] != (byte == _END_BRACE):
                return INVALID, start, to, count
            to, place, depth = _put(to, byte, False), stack[depth, 0], depth - 1
            expects_key = False
            if depth == text_depth:
                to, text_depth = _put(to, _QUOTE, False), -1
        elif depth and byte in (_LINE_FEED, _RETURN):
            return INVALID, start, to, count
        else:
            to = _put(to, _SPACE if byte == _TAB else byte, False)
            if byte in (_COMMA, _COLON):
                expects_key = byte == _COMMA and stack[depth, 1] != 0

        if shape < 0 or text_depth >= 0:
            continue
        if place == 0 and shape != OBJECT and not is_key:
            return INVALID, start, to, count
        if not is_key and not places[place, shape]:
            places[place, shape] = start - source + 1
        if is_key or shape == LIST:
            slot = np.int64(key >> np.uint64(64 - _PLACE_BITS))
            while slots[slot] and places[slots[slot], _HASH] != np.int64(key):
                slot = (slot + 1) % len(slots)
            if not slots[slot]:
                if count == len(places):
                    return TOO_WIDE, start, to, count
                for field in range(_HASH):
                    places[count, field] = 0
                places[count, PARENT], places[count, _HASH] = stack[depth, 0], np.int64(key)
                if is_key:
                    places[count, KEY_START], places[count, KEY_STOP] = start - source, at - source
                slots[slot] = count
                count += 1
            place = slots[slot]
        # These save turns of the loop.
        if is_key and load8(at) == _COLON:
            at, to, expects_key = at + 1, _put(to, _COLON, False), False
        elif shape == SCALAR and load8(at) == _COMMA:
            at, to, expects_key = at + 1, _put(to, _COMMA, False), stack[depth, 1] != 0
    return DONE, at, to, count


@inline
def _copy_string(
    start: int, end: int, target: int, key: np.uint64, is_within_string: bool
) -> tuple[int, int, np.uint64]:
    """Copy the string whose text is at `start`, and mix it into `key`.

    Return the addresses after it and after the copy. The first is 0 if the line ends before it.
    """
    at, to = start, _put(target, _QUOTE, is_within_string)
    while True:
        word = _word(at, end)
        length = _ordinary_bytes(word)
        store64(to, int(word))
        at, to = at + length, to + length
        key = _mix(key, word & _ALL >> np.uint64(8 * max(0, 7 - length)))
        if length < 8:
            to = _put(to, load8(at), is_within_string)
            if load8(at) == _QUOTE:
                return at + 1, to, key
            if load8(at) < _SPACE or load8(at + 1) < _SPACE:
                return 0, to, key
            to, key = _put(to, load8(at + 1), is_within_string), _mix(key, np.uint64(load8(at + 1)))
            at += 2


@inline
def _word(start: int, end: int) -> np.uint64:
    """The eight bytes from `start` on, with zeros for any from `end` on."""
    if start + 8 <= end:
        return np.uint64(load64(start))
    word = np.uint64(0)
    for at in range(end - start):
        word |= np.uint64(load8(start + at)) << np.uint64(8 * at)
    return word


@inline
def _mix(state: np.uint64, word: np.uint64) -> np.uint64:
    product = (state ^ word) * _MULTIPLIER
    return product ^ product >> np.uint64(29)


@inline
def _digits(word: np.uint64) -> np.uint64:
    """A 1 in each byte that is a digit, and a 0 in the others."""
    values = word ^ _EACH * np.uint64(_ZERO)
    above_9 = (values & _EACH * np.uint64(127)) + _EACH * np.uint64(128 - 10) | values
    return ~above_9 >> np.uint64(7) & _EACH


@inline
def _ordinary_bytes(word: np.uint64) -> int:
    """How many of eight bytes come before the first quote, backslash or control character."""
    quotes, backslashes = word ^ _EACH * np.uint64(_QUOTE), word ^ _EACH * np.uint64(_BACKSLASH)
    # Only a byte that is less than what is taken from it gains the top bit.
    below = (quotes - _EACH) | (backslashes - _EACH) | word - _EACH * np.uint64(_SPACE)
    return trailing_zeros(int(below & ~word & _EACH << np.uint64(7))) >> 3


@inline
def _put(to: int, byte: int, is_within_string: bool) -> int:
    store8(to, _BACKSLASH)
    to += is_within_string and byte in (_QUOTE, _BACKSLASH)
    store8(to, byte)
    return to + 1


@inline
def _past_literal(start: int, end: int) -> int:
    """The address after the number or word of JSON that is at `start`, or `start` if none is."""
    first = start + (load8(start) == _MINUS)
    at = _past_digits(first, end)
    if at == first:
        word = 0
        while at < first + 8 and not _ENDS_LITERAL[load8(at)]:
            word, at = word << 8 | load8(at), at + 1
        return at if word in _INFINITIES or (first == start and word in _WORDS) else start
    if load8(first) == _ZERO and at > first + 1:
        return start
    if load8(at) == _POINT:
        first, at = at + 1, _past_digits(at + 1, end)
    if at > first and load8(at) | 0x20 == _E:
        first = at + 1 + (load8(at + 1) in (_MINUS, _PLUS))
        at = _past_digits(first, end)
    return at if at > first else start


@inline
def _past_digits(start: int, end: int) -> int:
    for at in range(start, end, 8):
        others = _digits(_word(at, end)) ^ _EACH
        if others:
            return at + (trailing_zeros(int(others)) >> 3)
    return end
