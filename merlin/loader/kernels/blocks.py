"""The fused kernel's loops over one block. None branches on a value, so each is vectorised.

That also needs each to write to other memory than it reads. Operands are addresses, which are
quicker to pass than arrays. A loop that gives a boolean says whether it failed.
"""

from typing import Any

import numpy as np

from merlin.loader.kernels import opcodes as op
from merlin.loader.kernels.compiler import array_at, inline, subroutine
from merlin.loader.kernels.hashing import hash_integer
from merlin.loader.kernels.logarithm import log1p_of
from merlin.loader.kernels.lookup import find_into, index_into
from merlin.loader.kernels.machine import high_product
from merlin.loader.kernels.memory import HostArray

_FEW_BOUNDARIES = 32
_MAGIC = 1.5 * 2.0**52
"""Its last bits are any integer below 2**51 that is added to it. Only AVX-512 converts int64."""
_MAGIC_BITS = int(np.float64(_MAGIC).view(np.int64))
_LEAST = -(2**63)


@inline
def flags_at(address: int, count: int) -> HostArray:
    flags: HostArray = array_at(address, (count,), np.uint8)
    return flags


@subroutine
def on_numbers(kind: Any, operation: Any, own: Any, others: int, out: int, count: int) -> bool:
    """The comparisons, and the operations on any number."""
    code, valid, flags = operation["code"], flags_at(own["valid"], count), flags_at(out, count)
    x, y = array_at(own["values"], (count,), kind), array_at(others, (count,), kind)
    same = array_at(out, (count,), kind)
    table = array_at(operation["first"], (operation["second"],), kind)
    failed = False
    if code in (op.GREATER, op.GREATER_EQUAL):
        x, y, code = y, x, code - op.GREATER + op.LESS
    if code == op.LESS:
        for i in range(count):
            flags[i] = x[i] < y[i]
    elif code == op.LESS_EQUAL:
        for i in range(count):
            flags[i] = x[i] <= y[i]
    elif code in (op.EQUAL, op.NOT_EQUAL):
        for i in range(count):
            flags[i] = (x[i] == y[i]) == (code == op.EQUAL)
    elif code == op.ABSOLUTE:
        for i in range(count):
            same[i] = abs(x[i])
    elif code == op.CLIP:
        low, high = table[0], table[1]
        for i in range(count):
            same[i] = low if x[i] < low else high if x[i] > high else x[i]
    elif code == op.IS_IN:
        for i in range(count):
            flags[i] = 0
        for member in table:
            for i in range(count):
                flags[i] |= x[i] == member
    else:
        for i in range(count):
            failed |= (x[i] != x[i]) & (valid[i] != 0)  # It would become a null.
        _bucket(x, table, array_at(out, (count,), np.int64))
    return failed


@subroutine
def on_floats(kind: Any, operation: Any, own: Any, others: int, out: int, count: int) -> bool:
    code, x = operation["code"], array_at(own["values"], (count,), kind)
    y, result = array_at(others, (count,), kind), array_at(out, (count,), kind)
    if code <= op.DIVIDE:
        if operation["second"]:
            _calculate(code, x, y, False, result)
        else:
            _calculate(code, x, y, True, result)
    elif code == op.FLOOR:
        for i in range(count):
            result[i] = np.floor(x[i])
    elif code == op.ROOT:
        for i in range(count):
            result[i] = np.sqrt(x[i])
    else:  # Its result is the new `valid`.
        valid, flags = flags_at(own["valid"], count), flags_at(out, count)
        for i in range(count):
            flags[i] = valid[i] & np.uint8(x[i] == x[i])
    failed, infinity = False, kind(np.inf)
    for i in range(count if operation["first"] else 0):
        failed |= (not abs(result[i]) < infinity) & (abs(x[i]) < infinity)
    return failed


@inline
def _calculate(code: int, x: HostArray, y: HostArray, is_pair: bool, out: HostArray) -> None:
    first = y[0]
    if code == op.ADD:
        for i in range(len(x)):
            out[i] = x[i] + (y[i] if is_pair else first)
    elif code == op.SUBTRACT:
        for i in range(len(x)):
            out[i] = x[i] - (y[i] if is_pair else first)
    elif code == op.MULTIPLY:
        for i in range(len(x)):
            out[i] = x[i] * (y[i] if is_pair else first)
    else:
        for i in range(len(x)):
            out[i] = x[i] / (y[i] if is_pair else first)


@subroutine
def from_floats(code: int, own: Any, out: int, count: int) -> bool:
    """The operations that take floats of one width."""
    values, valid, failed = own["values"], flags_at(own["valid"], count), False
    narrow, wide = array_at(values, (count,), np.float32), array_at(values, (count,), np.float64)
    singles, doubles = array_at(out, (count,), np.float32), array_at(out, (count,), np.float64)
    if code == op.LOG:
        for i in range(count):
            singles[i] = log1p_of(np.float64(narrow[i]))
        for i in range(count):
            failed |= (narrow[i] <= np.float32(-1)) & (valid[i] != 0)
    elif code == op.WIDEN:
        for i in range(count):
            doubles[i] = narrow[i]
    elif code == op.ROUND:
        for i in range(count):
            singles[i] = rounded = np.float32(wide[i])
            failed |= abs(rounded) == np.float32(np.inf)
    else:
        integers = array_at(out, (count,), np.int64)
        for i in range(count):
            fits = abs(wide[i]) < 2.0**63
            failed |= (not fits) & (valid[i] != 0)
            integers[i] = np.int64(wide[i] if fits else 0)
    return failed


@subroutine
def on_integers(operation: Any, own: Any, out: int, count: int) -> bool:
    """A check writes nothing."""
    code, first, second = operation["code"], operation["first"], operation["second"]
    x, valid = array_at(own["values"], (count,), np.int64), flags_at(own["valid"], count)
    result, failed = array_at(out, (count,), np.int64), False
    if code in (op.CHECK_RANGE, op.CHECK_VALID):
        for i in range(count):
            failed |= (x[i] < first) | (x[i] > second)
        if failed and code == op.CHECK_VALID:
            failed = False
            for i in range(count):
                failed |= ((x[i] < first) | (x[i] > second)) & (valid[i] != 0)
    elif code == op.TO_FLOAT32:
        _to_floats(x, array_at(out, (count,), np.float32))
    elif code == op.TO_FLOAT64:
        _to_floats(x, array_at(out, (count,), np.float64))
    elif code == op.HASH:
        _hash(x, first, result)
    elif code == op.FIND:
        find_into(array_at(first, (second, 2), np.int64), x, result)
    elif code == op.INDEX:
        index_into(array_at(first, (second,), np.int32), x, result)
    else:
        for i in range(count):
            result[i] = x[i] + first if x[i] >= 0 else second
    return failed


@subroutine
def on_pairs(code: int, own: Any, others: int, into: int, count: int) -> bool:
    """The arithmetic of integers. Only large ones can overflow, or be too large for floats."""
    x, y = array_at(own["values"], (count,), np.int64), array_at(others, (count,), np.int64)
    out, valid = array_at(into, (count,), np.int64), flags_at(own["valid"], count)
    limit = np.uint64(1 << (31 if code == op.MULTIPLY else 51 if code >= op.DIVIDE else 62))
    seen, failed = np.uint64(0), False
    if code == op.MULTIPLY:
        for i in range(count):
            seen |= np.uint64(x[i]) + limit | np.uint64(y[i]) + limit
            out[i] = np.int64(np.int32(x[i])) * np.int32(y[i])
    elif code <= op.SUBTRACT:
        for i in range(count):
            seen |= np.uint64(x[i]) + limit | np.uint64(y[i]) + limit
            out[i] = x[i] + y[i] if code == op.ADD else x[i] - y[i]
    else:
        for i in range(count):
            seen |= np.uint64(x[i]) + limit | np.uint64(y[i]) + limit
            a, b = _small_float(x[i]), _small_float(y[i] | (y[i] == 0))
            whole = np.floor(a / b)
            result = whole if code == op.DIVIDE else a - whole * b
            out[i] = np.float64(result + _MAGIC).view(np.int64) - _MAGIC_BITS
    for i in range(0 if seen < limit + limit else count):
        if code >= op.DIVIDE:
            divisor = y[i] if y[i] and x[i] != _LEAST else 1
            out[i] = x[i] // divisor if code == op.DIVIDE else x[i] % divisor
            failed |= x[i] == _LEAST
            continue
        a, b = np.float64(x[i]), np.float64(y[i])
        near = a + b if code == op.ADD else a - b if code == op.SUBTRACT else a * b
        failed |= (abs(near) > 2.0**63 - 2.0**13) & (valid[i] != 0)
        if code == op.MULTIPLY:
            out[i] = np.uint64(x[i]) * np.uint64(y[i])
    return failed


@subroutine
def select(kind: Any, flags: int, values: int, others: int, out: int, count: int) -> None:
    x, y = array_at(values, (count,), kind), array_at(others, (count,), kind)
    chosen, result = flags_at(flags, count), array_at(out, (count,), kind)
    for i in range(count):
        a, b = x[i], y[i]
        result[i] = a if chosen[i] else b


@inline
def _small_float(n: Any) -> Any:
    return np.uint64(np.uint64(n) + np.uint64(_MAGIC_BITS)).view(np.float64) - _MAGIC


@inline
def _to_floats(x: HostArray, out: HostArray) -> None:
    seen = np.uint64(0)
    for i in range(len(x)):
        seen |= np.uint64(x[i]) + np.uint64(1 << 51)
        out[i] = _small_float(x[i])
    for i in range(len(x) if seen >> np.uint64(52) else 0):
        out[i] = x[i]


@subroutine
def _hash(x: HostArray, buckets: int, out: HostArray) -> None:
    """Multiplying by the inverse is quicker than dividing, and gives the quotient or one less."""
    count = np.uint64(buckets)
    inverse = np.uint64(2**64 - 1) // count
    for i in range(len(x)):
        out[i] = hash_integer(x[i])
    for i in range(len(x)):
        bits = np.uint64(out[i])
        rest = bits - high_product(bits, inverse) * count
        out[i] = min(rest, rest - count)


@inline
def _bucket(values: HostArray, boundaries: HostArray, out: HostArray) -> None:
    """Compares with each of a few boundaries. Among many, searches a level at a time."""
    count, left = len(values), len(boundaries)
    for i in range(count):
        out[i] = 0
    if left <= _FEW_BOUNDARIES:
        for boundary in boundaries:
            for i in range(count):
                out[i] += values[i] >= boundary
        return
    while left:
        half = (left + 1) // 2
        for i in range(count):
            reached = values[i] >= boundaries[np.uint64(out[i] + half - 1)]
            out[i] += half * reached
        left //= 2
