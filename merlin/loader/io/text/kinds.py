"""Sort cells by what they look like, and choose the type that loses none of them."""

from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.io.text.options import excerpt

# These mean "no value" among numbers, dates and booleans. Among words they are words.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaT", "NULL", "null", "None", "\\N")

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
}
_NUMBERS = {"integer", "real", "real or code"}
_TIMES = {"date", "time", "zoned time"}
_ADVICE = {
    "long": "has more digits than a 64-bit number holds",
    "local date": "is not an ISO date like 2024-01-31, so the order of day and month is unknown",
    "separated": 'could have a decimal comma (pass decimal=","), separate its thousands (pass '
    'decimal=".") or be a list (pass list_sep=)',
    "list": "looks like a list (pass list_sep=)",
    "amount": "is not a plain number",
    "other": "is unlike the other values",
}


@dataclass
class Kinds:
    """What has been seen of one column: how many cells of each kind, and the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    lowest: int = 0
    highest: int = 0
    has_nanoseconds: bool = False

    def add(self, cells: pa.Array, path: str) -> None:
        """Count `cells`, which are trimmed and hold no nulls."""
        words = self.counts["other"] + self.counts["code"]
        if words > 1000 and 2 * words > self.counts.total():
            return  # Plainly text: nothing more can change the type.
        for kind, pattern in _PATTERNS.items():
            if not len(cells):
                return
            matches = pc.match_substring_regex(cells, f"^(?:{pattern})$")
            if matches.true_count:
                self._inspect(kind, cells.filter(matches) if matches.false_count else cells, path)
                cells = cells.filter(pc.invert(matches))
        self._count("other", cells, path)

    def settle(self) -> tuple[pa.DataType | None, str]:
        """Return the type, None without cells, and why it is text if that may be a surprise."""
        kinds = set(self.counts)
        if not kinds:
            return None, ""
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
        return f"{self.examples[rarest]} {_ADVICE['other']}"

    def _inspect(self, kind: str, cells: pa.Array, path: str) -> None:
        """Count cells of one kind, and check what a pattern cannot: that they are in range."""
        self._count(kind, cells, path)
        if kind == "integer":
            self._widen(cells)
        elif kind == "real":
            self._count("long", _with_huge_exponents(cells), path)
        elif kind in _TIMES:
            self.has_nanoseconds |= pc.match_substring_regex(cells, r"\.\d{7}").true_count > 0
            if invalid := first_invalid(cells, self._timestamp(kind == "zoned time")):
                self._count("other", pa.array([invalid]), path)

    def _timestamp(self, is_zoned: bool) -> pa.DataType:
        return pa.timestamp("ns" if self.has_nanoseconds else "us", "UTC" if is_zoned else None)

    def _count(self, kind: str, cells: pa.Array, path: str) -> None:
        if len(cells):
            self.counts[kind] += len(cells)
            self.examples.setdefault(kind, f"{excerpt(cells[0].as_py())} in {path}")

    def _widen(self, integers: pa.Array) -> None:
        try:
            values = integers.cast(pa.int64())
        except pa.ArrowInvalid:
            values = integers.cast(pa.decimal128(38, 0))
        extremes = pc.min_max(values).as_py()
        self.lowest = min(self.lowest, int(extremes["min"]))
        self.highest = max(self.highest, int(extremes["max"]))


def first_invalid(cells: pa.Array, type: pa.DataType) -> str | None:
    """Return the first cell that Arrow cannot read as `type`, found by halving."""
    try:
        cells.cast(type)
    except pa.ArrowInvalid:
        if len(cells) == 1:
            return str(cells[0].as_py())
        middle = len(cells) // 2
        return first_invalid(cells[:middle], type) or first_invalid(cells[middle:], type)
    return None


def _with_huge_exponents(reals: pa.Array) -> pa.Array:
    """Return the cells that a float would turn into infinity."""
    overflowed = reals.filter(pc.is_inf(pc.ascii_ltrim(reals, "+").cast(pa.float64())))
    return overflowed.filter(pc.invert(pc.match_substring(pc.ascii_lower(overflowed), "inf")))
