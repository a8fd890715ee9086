"""Split cells into lists: items between separators, or a list as some program printed it."""

import codecs
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.errors import TextError
from merlin.loader.storage.text import excerpt

_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|nan|inf)"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*["]"""
_SCALAR = rf"{_NUMBER}|[bu]?(?:{_QUOTED})|True|False|None|null|NULL|<NA>"
_CALL = r"(?:array|tensor|set|frozenset|WrappedArray|ArraySeq|ArrayBuffer|List|Vector)\(|[\w.]+\(\["
_OBJECT = r"(?:range|SparseVector)\(.*\)|<tf\.Tensor.*>"
_BRACKETED = rf"(?s)^\s*(?:\[.*\]|(?:\[\d+:\d+\]=)?\{{.*\}}|(?:\(|{_CALL}).*\)|{_OBJECT})\s*$"
_KEYWORDS = r"(?s),\s*(?:dtype|shape|device|grad_fn|requires_grad|maxlen)=.*"

_VALUE = rf"(?:np|numpy)\.(?:\w+\((?:{_SCALAR})\)|True_|False_)|{_SCALAR}"
# Spark and PostgreSQL print words bare. One that begins like a call is an object of some kind.
_NO_WORD = r"""[\w.]+\(|<[^>,]* at 0x|['"]|\.\.\.\s*(?:,|$)"""
_WORD = rf"(?!{_NO_WORD})" + r"(?:[^][{}(),]|\([^][{}(),]*\)|(?<=\S)\))*+"
_ESCAPES = r"(?:\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|[bfnrt]))+|\\(.)"
_NULLS = ("", "None", "null", "NULL", "<NA>")


def split_cells(cells: pa.Array, sep: str, decimal: str | None, name: str) -> pa.ListArray:
    """Return a list for each cell, which is empty for a null."""
    if not any(pc.match_substring(cells, mark).true_count for mark in "[{("):
        return _split_at(cells, sep)
    # Arrow takes the commonest printed lists apart, and Python sees each other one once.
    is_numpy = pc.match_substring_regex(cells, rf"^\[(np\.\w+\({_NUMBER}\)(, |\]$))+$")
    if is_numpy.true_count:
        cells = pc.if_else(is_numpy, pc.replace_substring_regex(cells, r"np\.\w+\(|\)", ""), cells)
    is_simple = pc.and_not(
        pc.match_substring_regex(cells, _simple_list(sep, decimal)),
        pc.match_substring_regex(cells, "None|null|NULL"),
    )
    inner = pc.binary_replace_slice(pc.binary_replace_slice(cells, 0, 1, ""), -1, 2**30, "")
    inner = pc.replace_substring(pc.replace_substring(inner, "'", ""), '"', "")
    lists = _split_at(pc.if_else(is_simple, pc.ascii_trim(inner, " "), cells), sep)

    rest = pc.unique(cells.filter(pc.invert(is_simple)))
    printed = {}
    for cell in rest.filter(pc.match_substring_regex(rest, _BRACKETED)).to_pylist():
        try:
            if (items := _printed_items(cell.strip(), sep, decimal)) is not None:
                printed[cell] = items
        except ValueError as error:
            raise TextError(
                f"column {name!r} holds {excerpt(cell)}, which cannot be split safely: {error}. "
                "Save such lists as Parquet or JSON Lines."
            ) from None
    if not printed:
        return lists
    found = pc.add(pc.index_in(cells, pa.array(list(printed))), len(cells))
    both = pa.concat_arrays([lists, pa.array(printed.values(), lists.type)])
    return both.take(pc.coalesce(found, pa.array(np.arange(len(cells)))))


def _simple_list(sep: str, decimal: str | None) -> str:
    """The pattern of printed lists that need only lose their brackets and quotes to be split."""
    number, gap = _NUMBER.replace(r"\.", "[.,]" if decimal == "," else r"\."), re.escape(sep)
    word = rf"""[^'"\\\s{gap}](?:[^'"\\{gap}]*[^'"\\\s{gap}])?"""
    item = "|".join([number, f"'{word}'", f'"{word}"', *([r"\w[-\w]*"] if sep == "," else [])])
    gap = r"\s+" if sep == " " else f" *{gap} *"
    return rf"^[\[{{] *(?:(?:{item})(?:{gap}(?:{item}))* *)?[\]}}]$"


def _split_at(cells: pa.Array, sep: str) -> pa.ListArray:
    if sep == " ":
        cells = pc.ascii_trim_whitespace(cells)
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    lists = pc.ascii_split_whitespace(cells) if sep == " " else pc.split_pattern(cells, sep)
    return pa.ListArray.from_arrays(lists.offsets, pc.ascii_trim(lists.values, " "))


def _printed_items(cell: str, sep: str, decimal: str | None) -> list[str | None] | None:
    """Return the items of a cell that begins and ends with a bracket, or None if it is no list."""
    if re.match(_OBJECT, cell, re.S):
        raise ValueError("it is an object, and not a list")
    if re.match(_CALL, cell):
        inner = re.sub(_KEYWORDS, "", cell[cell.index("(") + 1 : -1])
        if inner.startswith("[") and not inner.endswith("]"):
            raise ValueError("it is an object, and not a list")
        cell = inner if inner.startswith(("[", "{")) else f"[{inner}]"
    cell = re.sub(r"^\[\d+:\d+\]=", "", cell)
    inner, has_escapes = cell[1:-1].strip(), cell[0] != "{" or "'" in cell[:2]
    if cell[0] == "(":  # A tuple, or else a remark such as "(no genres listed)".
        if re.match(r"(?:\d+,\s*)?[\[(]", inner):
            raise ValueError("it is nested, or a sparse vector")
        items = _scan(inner.removesuffix(","), _VALUE, r"\s*,\s*", has_escapes)
        if items is None and sep == "," and sep in inner and ")" not in inner:
            raise ValueError("it is in parentheses, but its items are not those of a tuple")
        return items if "," in inner or not inner else None
    value = rf"[-+]?\d+,\d+|{_VALUE}" if decimal == "," != sep else _VALUE
    for gap in rf"\s*{re.escape(sep)}\s*", r"\s*,\s*", r"\s+":
        if (items := _scan(inner, value, gap, has_escapes)) is not None:
            return items
    if re.match(r"""[^][{}'"]*[]}]""", inner):  # The first bracket closes early: "[Rec]|[Rec 2]".
        return None
    if re.search(r"(?:^|[\s,])\.\.\.[\s,]+[-'\d]", inner):
        raise ValueError("it was shortened when it was printed")
    if sep not in (",", " "):  # No program prints words with such a separator.
        if "," in inner or sep in inner or inner.startswith(("'", '"', "[")):
            raise ValueError(f"it is in brackets, and list_sep= is {sep!r}, not ','")
        return None
    if sep == " " and "," not in inner:
        inner = ",".join(inner.split())
    if (items := _scan(inner, f"{_VALUE}|{_WORD}", r"\s*,\s*", has_escapes)) is None:
        raise ValueError("its items are not all numbers or words")
    return items


def _scan(text: str, item: str, gap: str, has_escapes: bool) -> list[str | None] | None:
    """Return the items, if `text` is nothing but items with gaps between them."""
    pattern, items, at = re.compile(rf"({item})(?:\Z|({gap}))", re.S), [], 0
    while text:
        if not (match := pattern.match(text, at)):
            return None
        items.append(_value(match[1].strip(), has_escapes))
        if match[2] is None:
            break
        at = match.end()
    return items


def _value(item: str, has_escapes: bool) -> str | None:
    """Without `has_escapes`, as in PostgreSQL, a backslash only protects the next character."""
    if scalar := re.fullmatch(r"(?s)(?:np|numpy)\.(?:\w+\((.*)\)|(True|False)_)", item):
        item = scalar[1] or scalar[2]
    if not re.fullmatch(f"(?s)[bu]?(?:{_QUOTED})", item):
        return None if item in _NULLS else item
    text = item.lstrip("bu")[1:-1]
    if not has_escapes:
        return re.sub(r"(?s)\\(.)", r"\1", text)
    text = re.sub(_ESCAPES, lambda run: run[1] or codecs.decode(run[0], "unicode_escape"), text)
    if item[0] == "b":
        return text.encode("latin-1").decode()
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON writes pairs.
