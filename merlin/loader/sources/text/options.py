"""What a user can say about text files."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from merlin.loader.arrow.fields import MAX_COLUMNS
from merlin.loader.arrow.times import FORMATS, is_time_format
from merlin.loader.errors import TextError
from merlin.loader.sources.text.cells import CellRules


@dataclass(frozen=True)
class TextOptions:
    """How to read text files. Whatever is None is detected."""

    sep: str | None = None
    names: tuple[str, ...] | None = None
    list_sep: Mapping[str, str] = field(default_factory=dict)
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    encoding: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    quote: str | None = None
    escape: str | None = None
    null_values: tuple[str, ...] | Mapping[str, tuple[str, ...]] | None = None
    hex_columns: tuple[str, ...] = ()
    time_format: Mapping[str, str] = field(default_factory=dict)
    rest_in_last: bool | None = None
    skip_empty_rows: bool | None = None

    def __post_init__(self) -> None:
        if self.names is not None:
            self._require("names", _are_names(self.names), "a list of different, non-empty strings")
            object.__setattr__(self, "names", tuple(self.names))
        for name in ("list_sep", "dtypes", "time_format"):
            given = getattr(self, name) or {}
            self._require(name, isinstance(given, Mapping), "a dict by column name")
            object.__setattr__(self, name, dict(given))
        self._require("sep", self.sep is None or _is_separator(self.sep), 'text such as ","')
        self._require(
            "list_sep",
            all(isinstance(sep, str) and sep for sep in self.list_sep.values()),
            'like {"genres": "|"}',
        )
        self._require("decimal", self.decimal in (None, ".", ","), '"." or ","')
        for name in ("header", "rest_in_last", "skip_empty_rows"):
            self._require(name, isinstance(getattr(self, name), bool | None), "True or False")
        has_width = not self.rest_in_last or self.names is not None or self.header is not False
        self._require("names", has_width, "given with rest_in_last=True and header=False")
        self._require("time_format", all(map(is_time_format, self.time_format.values())), FORMATS)
        self._require("quote", self.quote in (None, "", '"', "'"), '\'"\', "\'" or "" for none')
        self._require("escape", self.escape in (None, "\\"), "a backslash")
        skipped = self.skip_rows or 0
        self._require("skip_rows", isinstance(skipped, int) and skipped >= 0, "a number of lines")
        self._require("encoding", _is_encoding(self.encoding or "utf-8"), 'a name such as "cp1252"')
        if isinstance(nulls := self.null_values, Mapping):
            object.__setattr__(self, "null_values", {key: _words(nulls[key]) for key in nulls})
        elif nulls is not None:
            object.__setattr__(self, "null_values", _words(nulls))

    @property
    def given(self) -> list[str]:
        """The arguments that were given and that only text has, as a user writes them."""
        names = [name for name, value in vars(self).items() if value not in (None, {}, ())]
        spelled = {"hex_columns": 'The type "hex"'}
        return [spelled.get(name, f"{name}=") for name in names if name != "dtypes"]

    def rules(self, name: str) -> CellRules:
        """How the cells of column `name` are written."""
        nulls = self.null_values or ()
        own = nulls.get(name, ()) if isinstance(nulls, Mapping) else nulls
        is_hex, times = name in self.hex_columns, self.time_format.get(name)
        return CellRules(self.list_sep.get(name), own, self.decimal, is_hex, time_format=times)

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}.")


def too_many_columns() -> TextError:
    return TextError(
        f"it has more than {MAX_COLUMNS:,} columns, which is the limit. Store long vectors, and "
        "objects whose keys are ids, as lists."
    )


def _words(given: Any) -> tuple[str, ...]:
    words = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(word, str) for word in words):
        raise ValueError(
            'null_values must be text as the file has it, such as ["-", "-999"], or a dict of '
            f"that by column, not {given!r}."
        )
    return tuple(sorted(words))


def _are_names(names: Any) -> bool:
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
        return False
    return 0 < len(set(names)) == len(names)


def _is_separator(sep: object) -> bool:
    return isinstance(sep, str) and sep != "" and not set(sep) & set('"\r\n')


def _is_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # Also refuses codecs such as "hex".
    except LookupError:
        return False
    return True
