"""The flags that every command has. Each is the argument of `Dataset` with the same name."""

import argparse
import csv
from typing import Any

from merlin.loader.dataset import Dataset

_ESCAPES = {r"\t": "\t", r"\x01": "\x01", r"\001": "\x01"}
SOURCE_FLAGS = (
    *("engine", "columns", "dtypes", "cache_dir", "sep", "names", "header", "skip_rows"),
    *("quote", "escape", "encoding", "decimal", "list_sep", "null_values"),
    *("time_format", "rest_in_last", "skip_empty_rows"),
)


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("any source").add_argument
    add("--engine", metavar="FORMAT", help="parquet, arrow, orc, csv or jsonl")
    add("--columns", type=_names, action="extend", metavar="A,B", help="read only these columns")
    add("--dtypes", type=_pairs, action="extend", metavar="A=TYPE,B=TYPE", help="change types")

    add = parser.add_argument_group("text files, where detection is not enough").add_argument
    add("--sep", type=_separator, metavar="TEXT", help=r"the text between cells; \t is a tab")
    add("--names", type=_names, metavar="A,B", help="column names for a file that has none")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row is names")
    add("--skip-rows", type=int, metavar="N", help="lines to leave out at the top")
    add("--quote", metavar="CHAR", help="the quote character, or '' for none")
    add("--escape", metavar="CHAR", help=r"a backslash, if the file writes a quote as \"")
    add("--encoding", metavar="NAME", help="such as gbk or latin-1")
    add("--decimal", metavar="MARK", help="a point or a comma")
    add("--list-sep", type=_pair, action="append", metavar="A=SEP", help="split a column's cells")
    add("--null-values", type=_names, action="extend", metavar="A,B", help="cells with no value")
    add(
        "--time-format", type=_pair, action="append", metavar="A=FORMAT", help="such as %%d/%%m/%%Y"
    )
    add("--rest-in-last", action="store_const", const=True, help="the last column ends the line")
    add("--skip-empty-rows", action=argparse.BooleanOptionalAction, help="or read them as nulls")
    add("--cache-dir", metavar="DIR", help="where converted text is kept")


def open_dataset(arguments: argparse.Namespace, **overrides: Any) -> Dataset:
    options = {name: getattr(arguments, name) for name in SOURCE_FLAGS}
    options["dtypes"] = dict(arguments.dtypes or ())
    options["list_sep"] = {name: _separator(sep) for name, sep in arguments.list_sep or ()}
    options["time_format"] = dict(arguments.time_format or ())
    return Dataset(arguments.source, **options | overrides)


def _names(text: str) -> list[str]:
    """Read as a line of CSV, so that a name with a comma can be quoted."""
    if not text:
        raise argparse.ArgumentTypeError("expected at least one name")
    return next(csv.reader([text], skipinitialspace=True))


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text[:-1].rpartition("=")  # The value may itself be "=".
    if not name:
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUE, got {text!r}")
    return name, value + text[-1]


def _pairs(text: str) -> list[tuple[str, str]]:
    return [_pair(item) for item in _names(text)]


def _separator(text: str) -> str:
    return _ESCAPES.get(text, text)
