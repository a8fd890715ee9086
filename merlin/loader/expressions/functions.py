"""What each function of single values takes and gives, and the steps that compute it."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from merlin.loader.columns.convert import holds, integer_range
from merlin.loader.expressions import times
from merlin.loader.expressions.operands import Operand, Writer
from merlin.loader.expressions.types import BOOL, FLOAT64, INT64, NULL, Time, Type, promoted
from merlin.loader.program import calculation, logic, numbers

MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_EXACT = {"+": calculation.Plus, "-": calculation.Minus, "*": calculation.Times}
_OF_FLOATS = {
    "log1p": calculation.Logarithm,
    "exp": calculation.Exponential,
    "sqrt": calculation.Root,
}
_NUMBERS = "nbiuf"


def alike(write: Writer, *operands: Operand) -> list[Operand]:
    """The operands in the one type in which they meet."""
    typed = [each for each in operands if not each.type.is_null]
    kinds = {each.type.kind for each in typed}
    if "t" in kinds:
        return times.alike(write, operands)
    if kinds == {"O"}:
        kind = max((each.type for each in typed), key=lambda each: each.is_binary)
    elif "O" in kinds:
        raise refusal(write, typed, "Convert one of them with cast().")
    else:
        firm = [each.type.dtype for each in typed if not each.choices]
        kind = Type(promoted(firm, (one for each in typed for one in each.choices)))
    return [write.to(each, kind if typed else NULL) for each in operands]


def refusal(write: Writer, operands: Sequence[Operand], remedy: str) -> TypeError:
    found = " and ".join(str(each.type) for each in operands)
    return TypeError(f"{write.text} cannot be computed for {found}. {remedy}")


def taking(write: Writer, kinds: str, *operands: Operand) -> None:
    if any(each.type.kind not in kinds for each in operands):
        wanted = "numbers" if "f" in kinds else "booleans, such as comparisons in brackets"
        raise refusal(write, operands, f"It takes {wanted}. Convert with cast().")


def calculate(write: Writer, symbol: str, x: Operand, y: Operand) -> Operand:
    if "t" in (x.type.kind, y.type.kind):
        x, y, kind = times.calculated(write, symbol, x, y)
        return replace(result := calculate(write, symbol, x, y), type=kind or result.type)
    taking(write, _NUMBERS, x, y)
    if is_written := all(each.choices and each.value is None for each in (x, y)):
        x = write.to(x, Type(promoted([INT64.dtype], x.choices)))
    x, y = alike(write, x, y)
    if (kind := x.type).kind in "nb" or (symbol == "/" and kind.kind != "f"):
        kind = INT64 if kind.kind == "b" and symbol != "/" else FLOAT64
        x, y = write.to(x, kind), write.to(y, kind)
    if symbol in _EXACT:
        x, y = (y, x) if x.value is None and symbol != "-" else (x, y)
        result = write.checked(_EXACT[symbol], kind, x, y)
    else:
        result = _divided(write, symbol, x, y)
    return Operand.written(result.constant) if is_written and symbol != "/" else result


def _divided(write: Writer, symbol: str, x: Operand, y: Operand) -> Operand:
    if (kind := x.type).kind != "f":
        if not y.constant:
            y = write.where(write(logic.Compare("!="), BOOL, y, Operand(kind, constant=0)), y)
        if symbol == "%":
            return write(calculation.Remainder(), kind, x, y)
        return write.checked(calculation.FloorQuotient, kind, x, y)
    quotient = write(calculation.Quotient(), kind, x, y)
    if symbol == "/":
        return quotient
    whole = write(calculation.Floor(), kind, quotient)
    if symbol == "//":
        return whole
    return write(calculation.Minus(), kind, x, write(calculation.Times(), kind, whole, y))


def transform(write: Writer, function: str, x: Operand) -> Operand:
    """A function of one number. A duration is the number of its units."""
    if x.type.time is None:
        taking(write, _NUMBERS, x)
    elif x.type.time is not Time.SPAN:
        raise refusal(write, [x], "Subtract another time first.")
    if function in _OF_FLOATS or x.type.is_null:
        x = write.to(x, x.type if x.type.kind == "f" else FLOAT64)
    else:
        x = write.to(x, INT64 if x.type.kind == "b" else x.type)
    kind = x.type
    if function in _OF_FLOATS:
        return write(_OF_FLOATS[function](), kind, x)
    if function == "floor":
        return write(calculation.Floor(), kind, x) if kind.kind == "f" else x
    if function == "abs":
        return x if kind.kind == "u" else write.checked(calculation.Absolute, kind, x)
    if kind.kind == "u":
        raise refusal(write, [x], "Cast it to a signed type first.")
    return write.checked(calculation.Times, kind, x, Operand(kind, constant=-1))


def compare(write: Writer, symbol: str, x: Operand, y: Operand) -> Operand:
    if x.value is None and y.value is not None:
        return compare(write, MIRRORED[symbol], y, x)
    if x.value is not None and y.value is None and y.choices and x.type.kind in "biut":
        x, (constant,) = _as_integers(write, x, y.choices)
        return _compare_exactly(write, symbol, x, constant)
    if {x.type.kind, y.type.kind} == {"i", "u"} and np.uint64 in (x.type.dtype, y.type.dtype):
        if x.type.kind == "i":
            return compare(write, MIRRORED[symbol], y, x)
        # No type holds both. Every negative number compares with an unsigned one as -1 does.
        is_negative = compare(write, "<", y, zero := Operand.written(0))
        y = write.to(choose(write, is_negative, zero, y), x.type)
        below = _compare_exactly(write, symbol, x, -1)
        return choose(write, is_negative, below, compare(write, symbol, x, y))
    x, y = alike(write, x, y)
    if x.type.kind in "nb":  # The array API does not order booleans.
        x, y = write.to(x, INT64), write.to(y, INT64)
    return write(logic.Compare(symbol), BOOL, x, y)


def _as_integers(write: Writer, x: Operand, constants: Sequence[Any]) -> tuple[Operand, list[Any]]:
    """Booleans, integers or times as integers, and constants as the exact numbers to compare."""
    if x.type.time:
        return x, [times.count(write, x, constant) for constant in constants]
    if others := [each for each in constants if not isinstance(each, int | float)]:
        raise refusal(write, [x, Operand.written(others[0])], "Convert one of them with cast().")
    return write.to(x, INT64) if x.type.kind == "b" else x, list(constants)


def _compare_exactly(write: Writer, symbol: str, x: Operand, number: float | Fraction) -> Operand:
    """No common type is needed, in which large ids would round."""
    least, most = integer_range(x.type.dtype)
    if symbol not in ("==", "!=") and least <= number <= most:
        number = math.ceil(number) if symbol in ("<", ">=") else math.floor(number)
    if least <= number <= most and number == int(number):
        return write(logic.Compare(symbol), BOOL, x, Operand(x.type, constant=int(number)))
    names = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
    is_met = getattr(operator, names[symbol])(least, number)  # Then it is so for every value.
    return write(logic.Compare(">=" if is_met else "<"), BOOL, x, Operand(x.type, constant=least))


def is_in(write: Writer, x: Operand, members: Sequence[Any]) -> Operand:
    x = write.to(x, INT64 if x.type.is_null else x.type) if not members or x.value is None else x
    if x.type.is_null:
        return write.to(x, BOOL)
    if x.type.kind in "biut":
        x, exact = _as_integers(write, x, members)
        least, most = integer_range(x.type.dtype)
        held = [int(each) for each in exact if least <= each <= most and each == int(each)]
    else:
        for member in {type(each): each for each in members}.values():
            alike(write, x, Operand.written(member))
        held = [each for each in members if each == each]
    if x.type.kind == "O":
        array = np.array(held, object)
    else:
        with np.errstate(over="ignore"):
            array = np.unique(np.array(held, x.type.dtype))
    if len(array):
        found = write(logic.IsIn(array), BOOL, x)
    else:
        found = write.where(negation(write, is_null(write, x)), Operand.written(False))
    if x.type.kind == "f" and len(held) < len(members):
        return combine(write, "|", found, is_nan(write, x))
    return found


def is_null(write: Writer, x: Operand) -> Operand:
    return write(logic.IsNull(), BOOL, x)


def is_nan(write: Writer, x: Operand) -> Operand:
    taking(write, _NUMBERS, x)
    return compare(write, "!=", x, x)


def combine(write: Writer, symbol: str, x: Operand, y: Operand) -> Operand:
    if {x.type.kind, y.type.kind} & set("iu") and {x.type.kind, y.type.kind} <= set("niu"):
        x, y = alike(write, x, y)
        return write(logic.Bitwise(symbol), x.type, x, y)
    x, y = conditions(write, x, y)
    return write(logic.And() if symbol == "&" else logic.Or(), BOOL, x, y)


def negation(write: Writer, x: Operand) -> Operand:
    (x,) = alike(write, x) if x.type.kind in "iu" else conditions(write, x)
    return write(logic.Not(), x.type, x)


def conditions(write: Writer, *operands: Operand) -> list[Operand]:
    taking(write, "nb", *operands)
    return [write.to(each, BOOL) for each in operands]


def choose(write: Writer, holds: Operand, x: Operand, y: Operand) -> Operand:
    first, second = alike(write, x, y)
    result = write(logic.Choose(), first.type, first, second, holds)
    typed = [each for each in (x, y) if not each.type.is_null]
    if result.value is None or not all(each.choices and each.type.kind in "iuf" for each in typed):
        return result
    return replace(result, choices=x.choices + y.choices)


def fill_null(write: Writer, x: Operand, y: Operand) -> Operand:
    x, y = alike(write, x, y)
    return write(logic.Coalesce(), x.type, x, y)


def clip(write: Writer, x: Operand, low: Operand, high: Operand) -> Operand:
    if x.type.kind == "n":
        return x
    taking(write, "niuft", x, low, high)
    if x.type.kind in "iu":
        low, high = (_whole_bound(write, x, bound) for bound in (low, high))
    kind, (x, low, high) = x.type, alike(write, x, low, high)
    if low.value is None and high.value is None:
        ends = (-math.inf, math.inf) if x.type.kind == "f" else integer_range(x.type.dtype)
        bounds = [
            Operand(x.type, constant=end) if bound.constant is None else bound
            for bound, end in zip((low, high), ends, strict=True)
        ]
        result = write(numbers.Clamp(), x.type, x, *bounds)
    else:
        result = choose(write, compare(write, ">", x, high), high, x)
        result = choose(write, compare(write, "<", x, low), low, result)
    return result if kind.time else write.to(result, kind)


def _whole_bound(write: Writer, x: Operand, bound: Operand) -> Operand:
    """The result keeps its type, so a fraction would be lost."""
    if bound.type.kind != "f":
        return bound
    if bound.value is None and holds(INT64.dtype, bound.constant):
        return Operand.written(int(bound.constant))
    raise refusal(write, [x, bound], "Give whole bounds, or cast('float64') first.")


def cast(write: Writer, x: Operand, name: str) -> Operand:
    if (dtype := np.dtype(name)).kind not in "biufO" or dtype.itemsize > 8:
        raise TypeError(f"{write.text} needs a type of numbers such as 'float32', or str.")
    if x.type.time and dtype.kind == "O":
        raise refusal(write, [x], "For the number that a time holds, cast to 'int64' first.")
    kind = x.type if x.type.kind == dtype.kind == "O" else Type(dtype)
    helpers = "when()" if x.type.kind == "O" else "clip() or fill_nan()"
    remedy = f"Choose another type, or first replace such values with {helpers}."
    return write.to(write.to(x, x.type), kind, remedy)
