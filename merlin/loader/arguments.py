"""Checks of users' arguments, whose errors give the name, the value and what is allowed."""

import math
import operator
import re
from collections.abc import Collection
from numbers import Real
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
DEFAULT_BUFFER_SIZE = "256MB"


def check_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}.")
    return operator.index(value)


def check_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most):
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a number {allowed}, got {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def parse_bytes(name: str, value: int | str) -> int:
    """A number of bytes, or text such as "256MB" or "1.5GiB"."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value)):
            raise ValueError(f"{name} must be bytes or a size such as '256MB', got {value!r}.")
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        value = int(float(number) * (1024 if binary else 1000) ** power)
    return check_integer(name, value, 1)
