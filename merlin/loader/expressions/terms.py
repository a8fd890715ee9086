"""An expression as a plain tree, with its form in JSON and as text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from merlin.loader.expressions import literals

AGGREGATES = ("sum", "mean", "min", "max", "last", "count")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
ARITHMETIC = ("+", "-", "*", "/", "//", "%")
_INFIX = (*ARITHMETIC, *COMPARISONS, "&", "|")
_PREFIX = {"negate": "-", "not": "~"}
_OPERANDS = {
    **dict.fromkeys(["col", "lit"], (0,)),
    **dict.fromkeys([*_PREFIX, *AGGREGATES, "abs", "log1p", "exp", "sqrt", "floor"], (1,)),
    **dict.fromkeys(["cast", "is_null", "is_nan", "is_in"], (1,)),
    **dict.fromkeys(["list.len", "list.sum", "list.mean", "list.diff"], (1,)),
    **dict.fromkeys([*_INFIX, "fill_null", "list.contains"], (2,)),
    **dict.fromkeys(["clip", "when"], (3,)),
    "count": (0, 1),
}
"""How many each function takes. Saved workflows hold these names."""
_DEEPEST = 128
"""A tree is read by recursion, and Python's stack is small."""
_LARGEST = 50_000
"""One that reads its own result twice in a loop would double without end."""
_LONGEST_RUN = 16


@dataclass(frozen=True, repr=False)
class Term:
    """`function` of `operands`. Terms are equal if they are written alike, so 1 is not 1.0.

    `value` is the name for "col", the constant for "lit", NumPy's name of a type for "cast", and a
    tuple of constants for "is_in".
    """

    function: str
    operands: tuple["Term", ...] = ()
    value: Any = field(default=None, compare=False)
    depth: int = field(init=False, compare=False)
    _size: int = field(init=False, compare=False)
    _written: str = field(init=False)

    def __post_init__(self) -> None:
        depth = 1 + max((each.depth for each in self.operands), default=0)
        size = 1 + sum(each._size for each in self.operands)
        if depth > _DEEPEST or size > _LARGEST:
            raise ValueError(
                f"An expression can be {_DEEPEST} operations deep, and have {_LARGEST:,} terms "
                "when written out. Compute a part of it as a column first. To add up many "
                "columns, use Stack and list.sum(); for many cases, use a side table."
            )
        vars(self).update(depth=depth, _size=size, _written=repr(self.value))

    def __repr__(self) -> str:
        return _text(self)


def joined(function: str, left: Term, right: Term) -> Term:
    """`left & right` or `left | right`. A long run of either is regrouped, to keep it shallow."""
    if left.function == function and left.depth > _LONGEST_RUN:
        first, second = left.operands
        if second.depth < first.depth:
            return Term(function, (first, joined(function, second, right)))
    return Term(function, (left, right))


def walk(term: Term) -> Iterator[Term]:
    """Every term in it, each before its operands."""
    waiting = [term]
    while waiting:
        yield (term := waiting.pop())
        waiting += reversed(term.operands)


def column_names(term: Term) -> list[str]:
    return list(dict.fromkeys(each.value for each in walk(term) if each.function == "col"))


def aggregates(term: Term) -> list[Term]:
    """Each distinct one, also those within another."""
    return list(dict.fromkeys(each for each in walk(term) if each.function in AGGREGATES))


def replaced(term: Term, changes: Mapping[Term, Term]) -> Term:
    if term in changes:
        return changes[term]
    return Term(term.function, tuple(replaced(each, changes) for each in term.operands), term.value)


def check_rowwise(term: Term, user: str) -> None:
    if found := aggregates(term):
        raise TypeError(
            f"{user} works on each row by itself, but {found[0]} sums up many rows. Make that a "
            "column first, with Dataset.with_aggregates. For the items of a list, use list.sum(), "
            "list.mean() or list.len()."
        )


def to_json(term: Term) -> list[Any]:
    """`[function, value, *operands]`."""
    return [term.function, literals.to_json(term.value), *map(to_json, term.operands)]


def from_json(stored: list[Any]) -> Term:
    function, value, *operands = stored
    if len(operands) not in _OPERANDS.get(function, ()):
        raise ValueError(
            f"The stored expression has {function!r} of {len(operands)} operands, which this "
            "release does not know. It is damaged, or needs a later release of merlin-loader."
        )
    return Term(function, tuple(map(from_json, operands)), literals.from_json(value))


def _text(term: Term) -> str:
    """As a user would write it."""
    function, operands = term.function, term.operands
    if not operands:
        return "count()" if function == "count" else f"{function}({term.value!r})"
    if function == "when":
        return "when({}).then({}).otherwise({})".format(*map(_argument, operands))
    if function in _PREFIX:
        return _PREFIX[function] + _enclosed(operands[0])
    if function in _INFIX:
        left, right = operands
        is_bare = left.function == "lit" != right.function
        first = repr(left.value) if is_bare else _enclosed(left)
        second = repr(right.value) if right.function == "lit" else _enclosed(right)
        return f"{first} {function} {second}"
    arguments = list(map(_argument, operands[1:]))
    if term.value is not None:
        arguments = [repr(list(term.value) if function == "is_in" else term.value)]
    return f"{_enclosed(operands[0])}.{function}({', '.join(arguments)})"


def _enclosed(term: Term) -> str:
    return f"({term})" if term.function in (*_INFIX, *_PREFIX) else repr(term)


def _argument(term: Term) -> str:
    is_bare = term.function == "lit" and not isinstance(term.value, str)
    return repr(term.value if is_bare else term)
