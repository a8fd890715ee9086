"""Check a delimited file's quotes, and keep quoted line breaks within one block."""

import re
from collections.abc import Iterable, Iterator

from merlin.loader.io.text.blocks import Block
from merlin.loader.io.text.dialect import Dialect
from merlin.loader.io.text.options import MAX_LINE_BYTES, TextError, TextOptions

_QUOTE_ADVICE = (
    'Pass quote="" if quotes are ordinary characters in this file, or escape="\\\\" if it writes '
    'them as \\", as Spark does.'
)


def unescaped(blocks: Iterable[Block], options: TextOptions) -> Iterator[Block]:
    """Rewrite quotes that follow the escape character as doubled quotes."""
    if options.escape is None:
        yield from blocks
        return
    escape, quote = options.escape.encode(), (options.quote or '"').encode()
    for block in blocks:
        # UTF-8 has no byte 0xff, so that can stand for an escaped escape meanwhile.
        data = block.data.replace(2 * escape, b"\xff").replace(escape + quote, 2 * quote)
        yield Block(data.replace(b"\xff", escape), block.first_line)


def whole_rows(blocks: Iterable[Block], dialect: Dialect) -> Iterator[Block]:
    """Cut the blocks outside quotes, and refuse a stray quote, with which Arrow would eat rows."""
    sep, padding = re.escape(dialect.sep), dialect.padding
    bare = rb"[^%b\r\n]*+" % sep if len(dialect.sep) == 1 else rb"(?:(?!%b)[^\r\n])*" % sep
    opening = padding + dialect.quote
    cell = rb"(?>%b%b%b|(?!%b)%b)" % (padding, dialect.quoted, padding, opening, bare)
    rows = rb"(?:(?>(?:%b%b)*%b[\r\n]))*" % (cell, sep, cell)
    unfinished = rb"(?:%b%b)*%b(?>[^Q]*(?:QQ[^Q]*)*)\Z".replace(b"Q", dialect.quote or b'"')
    rest = Block(b"", 0)
    for block in blocks:
        if rest.data:
            block = Block(rest.data + block.data, rest.first_line)
        if not dialect.quote or dialect.quote not in block.data:
            yield block
            continue
        end = block.match_end(rows)
        rest = block.after(end)
        if rest.data and not re.match(unfinished % (cell, sep, opening), rest.data):
            raise TextError(f"{rest.describe(0)} has text after a closing quote. {_QUOTE_ADVICE}")
        if end:
            yield Block(block.data[:end], block.first_line)
        if len(rest.data) > MAX_LINE_BYTES:
            break
    if rest.data:
        raise TextError(
            f"{rest.describe(0)} opens a quote that does not close within the file or the limit "
            f"of {MAX_LINE_BYTES >> 20} MB a row. {_QUOTE_ADVICE}"
        )
