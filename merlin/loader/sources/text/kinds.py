"""Sort a column's cells by what they look like, and choose a type that loses none."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.kernels.text import number_forms
from merlin.loader.sources.text.cells import CellRules, first_invalid
from merlin.loader.storage.text import excerpt

_FEW_CELLS = 256  # Not worth loading a kernel for.
_FIRST_CELLS = 1536  # Enough to see that a column is plainly text.
_KEPT_FORMS = 512

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = _DATE + r"[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?"
_DIGIT = r"[\d\x{ff10}-\x{ff19}]"  # Full-width digits too.
_AMOUNT = rf"{_DIGIT}+([.,\x{{ff0e}}]{_DIGIT}+)?"

# A cell is of the first kind that it matches.
_PATTERNS = {
    "integer": r"[-+]?(0|[1-9]\d{0,19})",
    "long": r"[-+]?([1-9]\d{20,}|[1-9]\d{16,}\.0*)",
    "real": r"[-+]?(((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d{1,3})?|(0|[1-9]\d*)[eE][-+]\d{1,3}"
    r"|\d[eE]\d{1,2}|(?i:nan|inf|infinity))",
    "real or code": r"-?[1-9]\d+[eE]\d{1,2}",
    "code": r"[-+]?0\d+|[0-9a-fA-F]{6,}",
    "boolean": r"(?i:true|false)",
    "date": _DATE,
    "time": _TIME,
    "zoned time": _TIME + r"(Z|[-+]\d\d(:?\d\d)?)",
    "local date": r"(\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d{4}[/.]\d\d?[/.]\d\d?|[A-Za-z]{3,9} \d\d?, \d{4})([T ,]+\d\d?:.*)?",
    "list": r"\[[-+.,\deE\s]*\]",
    "separated": r"[-+]?\d+([,'\p{Zs}]\d+|(\.\d{3})+,\d+|(\.\d{3}){2}"
    r"|([,'\p{Zs}]\d{3})+([.,]\d+)?)",
    "amount": rf"[-+(\x{{2212}}]?\p{{Sc}}? ?{_AMOUNT}([-)%]|\p{{Sc}}|\p{{Zs}}[A-Za-z]{{1,3}})?",
    "other": "(?s).*",
}
_NUMBERS = {"integer", "real", "real or code"}
_TIMES = {"date", "time", "zoned time"}
# The forms whose digits decide the type: dates, and numbers near 2**53, 2**63, 2**64 or infinity.
_NEAR_A_LIMIT = {
    "integer": r"^[-+]?(9\d{15}|9\d{18}|\d{20})$",
    "real": r"[eE]\+?\d{3}|\d{17}[.eE]",
    **dict.fromkeys(_TIMES, ""),
}
_ADVICE = {
    "long": "has more digits than a 64-bit number holds",
    "local date": "is no ISO date, so the order of day and month is unknown (pass time_format=)",
    "separated": 'could have a decimal comma (pass decimal=","), separate its thousands (pass '
    'decimal=".") or be a list (pass list_sep=)',
    "list": "looks like a list (pass list_sep=)",
    "amount": "is not a plain number (give dtypes= a float type to drop a currency sign)",
    "other": "is unlike the other values (pass null_values= if it stands for no value)",
}


class _Form(NamedTuple):
    """What holds for all the cells that differ from one only in their digits."""

    kind: str
    is_plain: bool
    needs_check: bool


@dataclass
class Kinds:
    """What has been seen of one column: how many cells of each kind, and the first of each.

    `lowest` and `highest` are among its integers, and are the extremes where that matters.
    """

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    lowest: int = 0
    highest: int = 0
    has_nanoseconds: bool = False
    forms: dict[object, _Form | None] = field(default_factory=dict)

    def add(self, cells: pa.Array, rules: CellRules, path: str) -> None:
        """Count `cells`. The patterns are tried on one cell of each form, such as 9.99."""
        if not self.counts and len(cells) > 2 * _FIRST_CELLS:
            self.add(cells[:_FIRST_CELLS], rules, path)
            cells = cells[_FIRST_CELLS:]
        words = self.counts["other"] + self.counts["code"]
        if words > 1000 and 2 * words > self.counts.total():
            self.counts["other"] += len(cells) - cells.null_count
            return  # Plainly text: nothing more can change the type.
        if len(cells) > _FEW_CELLS:
            numbers, firsts, hashes = number_forms(cells)
            keys = hashes.tolist()
        else:
            numbers = firsts = np.arange(len(cells))
            keys = cells.to_pylist()
        if new := [number for number, key in enumerate(keys) if key not in self.forms]:
            found = self._learn(cells.take(firsts[new]), rules, path)
            self.forms.update(zip((keys[number] for number in new), found, strict=True))
        forms, counts = [self.forms[key] for key in keys], np.bincount(numbers)
        if len(self.forms) > _KEPT_FORMS:
            self.forms.clear()
        for form in filter(None, dict.fromkeys(forms)):
            chosen = np.array([other == form for other in forms])
            self.counts[form.kind] += (count := int(counts[chosen].sum()))
            if form.needs_check:
                is_all = count == len(cells) - cells.null_count
                own = cells if is_all else cells.filter(chosen[numbers])
                self._check_range(form.kind, own if form.is_plain else rules.plain(own), path)

    def settle(self) -> tuple[pa.DataType, str]:
        """Return the type, and why it is text if that may be a surprise."""
        kinds = set(self.counts)
        if not kinds:
            return pa.null(), ""
        if kinds == {"integer"}:
            if self.lowest >= -(2**63) and self.highest < 2**63:
                return pa.int64(), ""
            if self.lowest >= 0 and self.highest < 2**64:
                return pa.uint64(), ""
            return pa.string(), f"no 64-bit type holds {self.lowest} to {self.highest}"
        if "real" in kinds and kinds <= _NUMBERS:
            widest = max(self.lowest, self.highest, key=abs)
            if abs(widest) <= 2**53:
                return pa.float64(), ""
            return pa.string(), f"a float would round {widest}, and {self.examples['real']} is one"
        if kinds == {"boolean"}:
            return pa.bool_(), ""
        if kinds == {"date"}:
            return pa.date32(), ""
        if kinds <= {"date", "time"} or kinds == {"zoned time"}:
            return self._timestamp("zoned time" in kinds), ""
        return pa.string(), self._surprise()

    def _surprise(self) -> str:
        if 2 * (self.counts["other"] + self.counts["code"]) > self.counts.total():
            return ""
        if "code" in self.counts and "real" not in self.counts:
            return ""  # Ids, of which some happen to look like numbers.
        for kind, advice in _ADVICE.items():
            if kind in self.counts:
                return f"{self.examples[kind]} {advice}"
        if self.counts.keys() <= _NUMBERS:
            return ""
        rarest = min(self.counts, key=self.counts.__getitem__)
        return f"{self.examples[rarest]} is unlike the other values"

    def _learn(self, cells: pa.Array, rules: CellRules, path: str) -> list[_Form | None]:
        """Return the form of each cell, or None for a missing value."""
        plain = rules.plain(cells)
        forms: list[_Form | None] = [None] * len(cells)
        is_plain = pc.equal(plain, cells).to_pylist()
        places, plain = np.flatnonzero(plain.is_valid()), plain.drop_null()
        for kind, pattern in _PATTERNS.items():
            if not len(plain):
                break
            matches = pc.match_substring_regex(plain, f"^(?:{pattern})$")
            if not matches.true_count:
                continue
            found, own = matches.to_numpy(zero_copy_only=False), plain.filter(matches)
            self.examples.setdefault(kind, _example(own, path))
            if kind in _TIMES and pc.match_substring_regex(own, r"\.\d{7}").true_count:
                self.has_nanoseconds = True
            if kind == "integer":
                self._widen(own)
            checks = pc.match_substring_regex(own, _NEAR_A_LIMIT.get(kind, "^$")).to_pylist()
            for place, needs_check in zip(places[found].tolist(), checks, strict=True):
                forms[place] = _Form(kind, is_plain[place], needs_check)
            places, plain = places[~found], plain.filter(~found)
        return forms

    def _check_range(self, kind: str, cells: pa.Array, path: str) -> None:
        """Check of cells of one kind what a pattern cannot."""
        if kind == "integer":
            self._widen(cells)
        elif kind == "real":
            is_huge = pc.is_inf(pc.ascii_ltrim(cells, "+").cast(pa.float64()))
            is_whole = pc.match_substring_regex(cells, f"^(?:{_PATTERNS['long']})$")
            self._count("long", cells.filter(pc.or_(is_huge, is_whole)), path)
        elif kind in _TIMES and (
            invalid := first_invalid(cells, self._timestamp(kind == "zoned time"))
        ):
            self._count("other", pa.array([invalid]), path)

    def _timestamp(self, is_zoned: bool) -> pa.DataType:
        return pa.timestamp("ns" if self.has_nanoseconds else "us", "UTC" if is_zoned else None)

    def _count(self, kind: str, cells: pa.Array, path: str) -> None:
        if len(cells):
            self.counts[kind] += len(cells)
            self.examples.setdefault(kind, _example(cells, path))

    def _widen(self, integers: pa.Array) -> None:
        try:
            values = integers.cast(pa.int64())
        except pa.ArrowInvalid:
            values = integers.cast(pa.decimal128(38, 0))
        extremes = pc.min_max(values).as_py()
        self.lowest = min(self.lowest, int(extremes["min"]))
        self.highest = max(self.highest, int(extremes["max"]))


def _example(cells: pa.Array, path: str) -> str:
    return f"{excerpt(cells[0].as_py())} in {path}"
