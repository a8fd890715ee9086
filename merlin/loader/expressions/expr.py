"""How users write expressions. It is spelt as in Polars, and only builds a `Term`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.expressions.literals import literal
from merlin.loader.expressions.terms import Term, from_json, joined, to_json
from merlin.loader.schema.column_schema import value_dtype


def _infix(function: str) -> Callable[["Expr", Any], "Expr"]:
    return lambda left, right: _call(function, left, right)


def _reflected(function: str) -> Callable[["Expr", Any], "Expr"]:
    return lambda right, left: _call(function, left, right)


def _comparison(function: str) -> Callable[["Expr", Any], Any]:
    def compare(left: "Expr", right: Any) -> "Expr":
        if right is None:
            raise TypeError(
                f"{left} {function} None is null for every row. Use is_null() or is_not_null()."
            )
        return _call(function, left, right)

    return compare


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A computation on columns, which starts from `col`, `lit`, `when` or `count`.

    It has the operators `+ - * / // %`, the comparisons, and `& | ~` for conditions. A result is
    null where an operand is.

    Args:
        term: the tree of the computation. Those four functions make it for you.

    Examples:
        >>> from merlin.loader import col
        >>> (col("clicks") / (col("views") + 1)).clip(0, 1)
        (col('clicks') / (col('views') + 1)).clip(0, 1)
    """

    term: Term

    __array_ufunc__ = None  # So that a NumPy number on the left leaves the work to us.
    __add__, __radd__ = _infix("+"), _reflected("+")
    __sub__, __rsub__ = _infix("-"), _reflected("-")
    __mul__, __rmul__ = _infix("*"), _reflected("*")
    __truediv__, __rtruediv__ = _infix("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _infix("//"), _reflected("//")
    __mod__, __rmod__ = _infix("%"), _reflected("%")
    __and__, __rand__ = _infix("&"), _reflected("&")
    __or__, __ror__ = _infix("|"), _reflected("|")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def __neg__(self) -> "Expr":
        return _call("negate", self)

    def __invert__(self) -> "Expr":
        return _call("not", self)

    def __abs__(self) -> "Expr":
        return self.abs()

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self} has a value for each row, so it is neither true nor false. Write &, | and ~ "
            "for and, or and not, with each comparison in brackets: (col('a') > 1) & "
            "(col('a') < 5). For `in`, write is_in()."
        )

    def __repr__(self) -> str:
        return repr(self.term)

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (to_json(self.term),)

    def abs(self) -> "Expr":
        """The value without its sign."""
        return _call("abs", self)

    def log1p(self) -> "Expr":
        """`log(1 + x)`, which is NaN below -1."""
        return _call("log1p", self)

    def exp(self) -> "Expr":
        """`e` to the power of the value."""
        return _call("exp", self)

    def sqrt(self) -> "Expr":
        """The square root, which is NaN below 0."""
        return _call("sqrt", self)

    def floor(self) -> "Expr":
        """The value rounded down, in the type that it had."""
        return _call("floor", self)

    def clip(self, lower_bound: Any = None, upper_bound: Any = None) -> "Expr":
        """The value held within bounds, in the type that it had. A null bound is no bound.

        Args:
            lower_bound: a constant, an expression or a column's name.
            upper_bound: likewise.
        """
        return _call("clip", self, _named(lower_bound), _named(upper_bound))

    def cast(self, dtype: DTypeLike) -> "Expr":
        """The value in another type, as `ops.Cast` gives it. One that does not fit is an error.

        Args:
            dtype: a type such as `"float32"`, `int`, `bool` or `str`, or one of Polars'.
        """
        return Expr(Term("cast", (self.term,), value_dtype(dtype).name))

    def fill_null(self, value: Any) -> "Expr":
        """Another value in place of nulls. A NaN is no null, and stays.

        Args:
            value: a constant or an expression.
        """
        return _call("fill_null", self, value)

    def fill_nan(self, value: Any) -> "Expr":
        """Another value in place of NaN, such as that of `0 / 0`.

        Args:
            value: a constant, an expression, or None for a null.
        """
        return _call("when", self.is_nan(), value, self)

    def is_null(self) -> "Expr":
        """Whether the value is null."""
        return _call("is_null", self)

    def is_not_null(self) -> "Expr":
        """Whether there is a value."""
        return ~self.is_null()

    def is_nan(self) -> "Expr":
        """Whether the value is NaN."""
        return _call("is_nan", self)

    def is_in(self, values: Iterable[Any]) -> "Expr":
        """Whether the value is one of some constants.

        Args:
            values: a list, a set or an array of them.
        """
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(
                f"is_in takes a list of constants, got {values!r}. To look among the lists of a "
                "column, write col('lists').list.contains(col('item'))."
            )
        members = dict.fromkeys(one for one in map(literal, values) if one is not None)
        # A set's order differs between processes, and the expression is a key of caches.
        ordered = sorted(members, key=lambda one: (type(one).__name__, one != one, one))
        return Expr(Term("is_in", (self.term,), tuple(ordered)))

    def is_between(self, lower_bound: Any, upper_bound: Any, closed: str = "both") -> "Expr":
        """Whether the value lies within bounds.

        Args:
            lower_bound: a constant, an expression or a column's name.
            upper_bound: likewise.
            closed: the ends that belong to it: `"both"`, `"left"`, `"right"` or `"none"`.
        """
        if closed not in ("both", "left", "right", "none"):
            raise ValueError(f"closed is 'both', 'left', 'right' or 'none', got {closed!r}.")
        above = _call(">=" if closed in ("both", "left") else ">", self, _named(lower_bound))
        below = _call("<=" if closed in ("both", "right") else "<", self, _named(upper_bound))
        return above & below

    @property
    def list(self) -> "Lists":
        """Has `len()`, `sum()`, `mean()`, `diff()` and `contains(item)`, for each row's list."""
        return Lists(self)

    def sum(self) -> "Expr":
        """The sum over a window of events."""
        return _call("sum", self)

    def mean(self) -> "Expr":
        """The mean over a window of events."""
        return _call("mean", self)

    def min(self) -> "Expr":
        """The least value in a window of events."""
        return _call("min", self)

    def max(self) -> "Expr":
        """The greatest value in a window of events."""
        return _call("max", self)

    def last(self) -> "Expr":
        """The latest value in a window of events that is not null."""
        return _call("last", self)

    def count(self) -> "Expr":
        """How many values in a window of events are not null."""
        return _call("count", self)


@dataclass(frozen=True, eq=False)
class Lists:
    """The functions of each row's list. A null list is an empty one."""

    _lists: Expr

    def len(self) -> Expr:
        """How many items it has, nulls included."""
        return _call("list.len", self._lists)

    def sum(self) -> Expr:
        """The sum of the items that are not null, or 0."""
        return _call("list.sum", self._lists)

    def mean(self) -> Expr:
        """The mean of the items that are not null, or a null."""
        return _call("list.mean", self._lists)

    def diff(self) -> Expr:
        """Each item less the one before it. The first is null."""
        return _call("list.diff", self._lists)

    def contains(self, item: Any) -> Expr:
        """Whether it holds `item`, which is a constant or an expression."""
        return _call("list.contains", self._lists, item)


_Cases = tuple[tuple[Expr, Any], ...]


@dataclass(frozen=True, eq=False)
class When:
    """A condition that waits for its `then`."""

    _earlier: _Cases
    _condition: Expr

    def then(self, value: Any) -> "Then":
        cases = (*self._earlier, (self._condition, _named(value)))
        return Then(_chosen(cases, None).term, cases)


@dataclass(frozen=True, eq=False, repr=False)
class Then(Expr):
    """Without `otherwise`, it is null where no condition holds."""

    _cases: _Cases

    def when(self, condition: Expr | str) -> When:
        return When(self._cases, _named(condition))

    def otherwise(self, value: Any) -> Expr:
        return _chosen(self._cases, _named(value))


def col(name: str) -> Expr:
    """A column, as the start of an expression.

    Args:
        name: its name.

    Examples:
        >>> from merlin.loader import col
        >>> (col("price") > 5) & col("city").is_in(["Lima", "Oslo"])
        (col('price') > 5) & col('city').is_in(['Lima', 'Oslo'])
    """
    if not isinstance(name, str):
        raise TypeError(f"col takes the name of one column, got {name!r}.")
    return Expr(Term("col", value=str(name)))


def lit(value: Any) -> Expr:
    """A constant. It takes the type of the column that it meets, if that can hold it.

    Args:
        value: a number, a boolean, a string, bytes, a date, a time, a `timedelta` or None.

    Examples:
        >>> from merlin.loader import col, lit, when
        >>> when(col("age") < 18).then(lit("minor")).otherwise(lit("adult"))
        when(col('age') < 18).then(lit('minor')).otherwise(lit('adult'))
    """
    return Expr(Term("lit", value=literal(value)))


def when(condition: Expr | str) -> When:
    """Starts `when(a).then(x).when(b).then(y).otherwise(z)`: the first case that holds.

    A null condition does not hold. A string is a column's name here, so text needs `lit`.

    Args:
        condition: an expression that gives booleans.

    Examples:
        >>> from merlin.loader import col, when
        >>> when(col("views") > 0).then(col("clicks") / col("views")).otherwise(0)
        when(col('views') > 0).then(col('clicks') / col('views')).otherwise(0)
    """
    return When((), _named(condition))


def count() -> Expr:
    """The number of events in a window.

    Examples:
        >>> from merlin.loader import col, count
        >>> col("click").sum() / (count() + 1)
        col('click').sum() / (count() + 1)
    """
    return Expr(Term("count"))


def restored(stored: list[Any]) -> Expr:
    """The expression that a saved workflow or a pickle holds. Users' pickles name this function."""
    return Expr(from_json(stored))


def term_of(expression: object, name: str) -> Term:
    """The tree of the argument `name`, which must be an expression."""
    if isinstance(expression, Expr):
        return expression.term
    if isinstance(expression, When):
        raise TypeError(f"{name} has a when() without its then().")
    library = type(expression).__module__.partition(".")[0]
    got = f"one of {library}" if library in ("polars", "pyarrow") else repr(expression)
    raise TypeError(
        f"{name} must be an expression such as col('a') > 0, with col, lit, when and count from "
        f"merlin.loader; got {got}."
    )


def _call(function: str, *operands: Any) -> Expr:
    terms = tuple(
        term_of(each, "An operand") if isinstance(each, Expr | When) else lit(each).term
        for each in operands
    )
    return Expr(joined(function, *terms) if function in ("&", "|") else Term(function, terms))


def _named(value: Any) -> Any:
    return col(value) if isinstance(value, str | np.str_) else value


def _chosen(cases: _Cases, otherwise: Any) -> Expr:
    for condition, value in reversed(cases):
        otherwise = _call("when", condition, value, otherwise)
    assert isinstance(otherwise, Expr)
    return otherwise
